// AdamW on fp32 master weights, with clipping and the rounding to bf16 in the same pass.
#include "launch.h"

namespace gpu {

constexpr int THREADS = 256, MOST_BLOCKS = 1 << 16;

template <class Real, bool ALIGNED>
KERNEL(THREADS)
adamw_kernel(AdamW op, int blocks) {
    float norm = *op.norm;
    if (!(norm < __builtin_huge_valf())) return;
    float clip = norm > op.max_norm ? op.max_norm / norm : 1;
    float unbias1 = 1 / op.correction1, unbias2 = 1 / op.correction2;

    size_t first = (size_t(block_index()) * THREADS + thread_index()) * RUN,
           stride = size_t(blocks) * THREADS * RUN;
    for (size_t index = first; index < op.count; index += stride) {
        auto place = flat_place<ALIGNED>(index, op.count);
        Run grads = place.template load<float>(op.grads), master = place.template load<float>(op.master);
        Run m = place.template load<float>(op.m), v = place.template load<float>(op.v);
        UNROLLED(i, RUN) {
            float g = grads[i] * clip;
            m[i] = op.beta1 * m[i] + (1 - op.beta1) * g;
            v[i] = op.beta2 * v[i] + (1 - op.beta2) * g * g;
            float direction = m[i] * unbias1 * fast_reciprocal(fast_sqrt(v[i] * unbias2) + op.epsilon);
            master[i] -= op.learning_rate * (direction + op.weight_decay * master[i]);
        }
        place.template store<float>(op.m, m);
        place.template store<float>(op.v, v);
        place.template store<float>(op.master, master);
        if constexpr (!std::is_same_v<Real, float>) place.template store<Real>(op.params, master);
    }
}

void adamw(const AdamW *op) {
    int blocks = int(min<size_t>(ceil_div(op->count, THREADS * RUN), MOST_BLOCKS));
    specialize(is_aligned(op->count, op->params, op->master, op->m, op->v, op->grads),
               [&](auto real, auto ALIGNED) {
                   launch("adamw", adamw_kernel<decltype(real), ALIGNED>, blocks, THREADS, *op, blocks);
               });
}

} // namespace gpu
