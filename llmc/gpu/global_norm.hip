// The norm of all gradients, left on the device for AdamW to clip by.
#include "elementwise.h"

namespace gpu {

constexpr int THREADS = ELEMENTWISE_THREADS, MOST_BLOCKS = 1024;

template <bool ALIGNED>
KERNEL(THREADS)
sum_squares_kernel(GlobalNorm op, int blocks, float *partials) {
    Run squares = {};
    for_each_place<ALIGNED>(op.count, blocks, [&](Place<ALIGNED> place) INLINE {
        Run run = place.template load<float>(op.values);
        UNROLLED(i, RUN) squares[i] += run[i] * run[i];
    });
    float sum = 0;
    UNROLLED(i, RUN) sum += squares[i];
    sum = reduce_block(sum, THREADS, Sum());
    if (thread_index() == 0) partials[block_index()] = sum;
}

KERNEL(THREADS) root_of_sum_kernel(float *norm, const float *partials, int count) {
    float sum = 0;
    for (int i = thread_index(); i < count; i += THREADS) sum += partials[i];
    sum = reduce_block(sum, THREADS, Sum());
    if (thread_index() == 0) *norm = fast_sqrt(sum);
}

void global_norm(const GlobalNorm *op) {
    int blocks = elementwise_blocks(op->count, MOST_BLOCKS);
    auto kernel = is_aligned(op->count, op->values) ? sum_squares_kernel<true> : sum_squares_kernel<false>;
    launch("sum_squares", kernel, blocks, THREADS, *op, blocks, context.workspace);
    launch("root_of_sum", root_of_sum_kernel, 1, THREADS, op->norm, context.workspace, blocks);
}

} // namespace gpu
