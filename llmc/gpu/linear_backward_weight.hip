// A layer's third GEMM: dout^T @ inp, in fp32. Also the bias's gradient, the sum of dout's rows.
#include "gemm.h"

namespace gpu {

template <class Element>
struct WeightGradientProduct : LinearBackwardWeight {
    using Real = Element;
    static constexpr bool A_TRANSPOSED = true, B_TRANSPOSED = true, ADAPTED = false;

    DEVICE Inputs<float, 1> inputs() const { return {{{accumulate ? dweight : nullptr}}}; }
    unsigned epilogue() const { return accumulate; }

    template <bool ALIGNED>
    DEVICE void finish(Place<ALIGNED> place, int, int, Run run, const Pack<float, RUN> *earlier) const {
        if (accumulate) run += unpack(*earlier);
        place.template store<float>(dweight, run);
    }
};

// A block is TEAMS teams, each reading WIDTH columns of every TEAMS-th row of one strip.
constexpr int TEAMS = 8, TEAM = THREADS / TEAMS, WIDTH = TEAM * RUN;

template <class Real, bool ALIGNED>
KERNEL(THREADS)
bias_gradient_kernel(LinearBackwardWeight op, float *partials, int strip_rows) {
    auto &per_team = shared<float[TEAMS][WIDTH]>();
    int blocks_across = ceil_div(op.OC, WIDTH), strip = block_index() / blocks_across;
    int first_col = block_index() % blocks_across * WIDTH, team = thread_index() / TEAM;
    int own = thread_index() % TEAM * RUN, end = min(op.N, (strip + 1) * strip_rows);

    Run sum = {};
    if (first_col + own < op.OC)
#pragma unroll 4
        for (int row = strip * strip_rows + team; row < end; row += TEAMS)
            sum += Place<ALIGNED>(row, first_col + own, op.OC).template load<Real>(op.dout);
    UNROLLED(i, RUN) per_team[team][own + i] = sum[i];
    barrier();

    float total = 0;
    UNROLLED(other, TEAMS) total += per_team[other][thread_index()];
    int col = first_col + thread_index();
    if (col < op.OC) memory_store(partials + size_t(strip) * op.OC + col, total);
}

constexpr int CLEARING_BLOCKS = 16; // for each expert

KERNEL(THREADS)
clear_idle_experts_kernel(float *gradients, size_t count, Groups groups) {
    int expert = block_index() / CLEARING_BLOCKS;
    if (groups.starts[expert] < groups.starts[expert + 1]) return;
    for (size_t i = block_index() % CLEARING_BLOCKS * THREADS + thread_index(); i < count;
         i += CLEARING_BLOCKS * THREADS)
        memory_store(gradients + expert * count + i, 0.0f);
}

void clear_idle_experts(float *gradients, size_t count, Groups groups) {
    if (groups.starts)
        launch("clear_idle_experts", clear_idle_experts_kernel, size_t(groups.E) * CLEARING_BLOCKS, THREADS,
               gradients, count, groups);
}

void linear_backward_weight(const LinearBackwardWeight *op) {
    bool aligned = is_aligned(op->OC, op->dout) && is_aligned(op->C, op->inp, op->dweight);
    specialize(aligned, [&](auto real, auto ALIGNED) {
        using Real = decltype(real);
        using Product = WeightGradientProduct<Real>;
        auto multiply =
            op->OC <= SMALL_TILE ? launch_thin_gemm<ALIGNED, Product> : launch_gemm<ALIGNED, Product>;
        multiply("linear_backward_weight", {op->dout, op->inp, op->OC, op->C, op->N, op->groups},
                 Product{*op});
        if (!op->accumulate) clear_idle_experts(op->dweight, size_t(op->OC) * op->C, op->groups);
        if (!op->dbias) return;
        int most_strips = int(min<size_t>(context.workspace_floats / op->OC, 512));
        int strip_rows = max(128, ceil_div(op->N, most_strips)), strips = ceil_div(op->N, strip_rows);
        launch("bias_gradient", bias_gradient_kernel<Real, ALIGNED>, strips * ceil_div(op->OC, WIDTH),
               THREADS, *op, context.workspace, strip_rows);
        sum_partials(op->dbias, context.workspace, strips, op->OC, op->OC, op->accumulate);
    });
}

} // namespace gpu
