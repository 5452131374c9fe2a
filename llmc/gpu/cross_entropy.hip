// Softmax, loss and gradient in one kernel. A block takes one row of logits and holds it in registers, so
// that GPT-2's row is read once and written once.
#include "launch.h"
#include "soft_cap.h"

namespace gpu {

constexpr int THREADS = MOST_THREADS;

template <class Real, bool CAPPED, bool ALIGNED>
KERNEL(THREADS)
cross_entropy_kernel(CrossEntropy op) {
    // Runs in a thread: 13 of bf16 cover 53,248 logits. Vocabularies that come with a cap are far too long.
    constexpr int HELD = ALIGNED && !CAPPED ? 26 / sizeof(Real) : 1;
    constexpr int STRIDE = THREADS * RUN;
    Real *logits = static_cast<Real *>(op.logits) + size_t(block_index()) * op.Vp;
    int own = thread_index() * RUN, target = op.targets[block_index()];
    if (target == NO_TARGET) { // for the whole block
        if (own == 0 && !op.accumulate) op.losses[block_index()] = 0;
        for (int col = own; col < op.Vp && op.dloss != 0; col += STRIDE)
            store_pack<ALIGNED>(logits + col, op.Vp - col, Pack<Real, RUN>{});
        return;
    }

    Pack<Real, RUN> held[HELD];
    UNROLLED(j, HELD) {
        int col = own + j * STRIDE;
        held[j] = col < op.Vp ? load_pack<ALIGNED>(logits + col, op.Vp - col) : Pack<Real, RUN>{};
    }
    // Read by the thread that will overwrite it, so that the order of the two is certain.
    bool owns_target = target % STRIDE / RUN == int(thread_index());
    float target_logit = owns_target ? float(logits[target]) : 0;

    SoftCap cap(op.soft_cap);
    auto capped = [&](float logit) INLINE { return CAPPED ? cap(logit) : logit; };

    // Calls body(col, run) on the thread's share of the row. What does not fit in registers is read again.
    auto for_each_run = [&](bool after_cap, auto body) INLINE {
        auto visit = [&](int col, Pack<Real, RUN> packed) INLINE {
            Run run = unpack(packed);
            if (after_cap)
                UNROLLED(i, RUN) run[i] = capped(run[i]);
            if (col + RUN > op.V)
                UNROLLED(i, RUN) run[i] = col + i < op.V ? run[i] : LOWEST;
            body(col, run);
        };
        UNROLLED(j, HELD)
            if (own + j * STRIDE < op.Vp) visit(own + j * STRIDE, held[j]);
        for (int col = own + HELD * STRIDE; col < op.Vp; col += STRIDE)
            visit(col, load_pack<ALIGNED>(logits + col, op.Vp - col));
    };

    float largest = LOWEST, sum = 0;
    for_each_run(false, [&](int, Run run) INLINE {
        UNROLLED(i, RUN) largest = larger(largest, run[i]);
    });
    largest = capped(reduce_block(largest, THREADS, Largest()));
    for_each_run(true, [&](int, Run run) INLINE {
        UNROLLED(i, RUN) sum += fast_exp2((run[i] - largest) * LOG2_E);
    });
    sum = reduce_block(sum, THREADS, Sum());

    if (owns_target) {
        float loss = largest - capped(target_logit) + fast_log2(sum) * LN_2;
        op.losses[block_index()] = op.accumulate ? op.losses[block_index()] + loss : loss;
    }
    if (op.dloss == 0) return;
    float dloss = op.weights ? op.dloss * op.weights[block_index()] : op.dloss, factor = dloss / sum;
    for_each_run(true, [&](int col, Run run) INLINE {
        UNROLLED(i, RUN) {
            float gradient =
                fast_exp2((run[i] - largest) * LOG2_E) * factor - (col + i == target ? dloss : 0);
            run[i] = CAPPED && col + i < op.V ? gradient * cap.slope(run[i]) : gradient;
        }
        store_pack<ALIGNED>(logits + col, op.Vp - col, pack<Real>(run));
    });
}

void cross_entropy(const CrossEntropy *op) {
    specialize(is_aligned(op->Vp, op->logits), [&](auto real, auto ALIGNED) {
        using Real = decltype(real);
        auto kernel = op->soft_cap != 0 ? cross_entropy_kernel<Real, true, ALIGNED>
                                        : cross_entropy_kernel<Real, false, ALIGNED>;
        launch("cross_entropy", kernel, op->N, THREADS, *op);
    });
}

} // namespace gpu
