// Softmax, loss and gradient in one kernel. A block takes one row of logits and holds it in registers, so
// that GPT-2's row is read once and written once.
#include "launch.h"

namespace gpu {

constexpr int THREADS = MOST_THREADS;

template <class Real, bool ALIGNED>
KERNEL(THREADS)
cross_entropy_kernel(CrossEntropy op) {
    constexpr int HELD = ALIGNED ? 26 / sizeof(Real) : 1; // Runs in a thread: 13 of bf16 cover 53,248 logits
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

    // Calls body(col, run) on the thread's share of the row. What does not fit in registers is read again.
    auto for_each_run = [&](auto body) INLINE {
        auto visit = [&](int col, Pack<Real, RUN> packed) INLINE {
            Run run = unpack(packed);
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
    for_each_run([&](int, Run run) INLINE {
        UNROLLED(i, RUN) largest = larger(largest, run[i]);
    });
    largest = reduce_block(largest, THREADS, Largest());
    for_each_run([&](int, Run run) INLINE {
        UNROLLED(i, RUN) sum += fast_exp2((run[i] - largest) * LOG2_E);
    });
    sum = reduce_block(sum, THREADS, Sum());

    if (owns_target) {
        float loss = largest - target_logit + fast_log2(sum) * LN_2;
        op.losses[block_index()] = op.accumulate ? op.losses[block_index()] + loss : loss;
    }
    if (op.dloss == 0) return;
    float factor = op.dloss / sum;
    for_each_run([&](int col, Run run) INLINE {
        UNROLLED(i, RUN)
            run[i] = fast_exp2((run[i] - largest) * LOG2_E) * factor - (col + i == target ? op.dloss : 0);
        store_pack<ALIGNED>(logits + col, op.Vp - col, pack<Real>(run));
    });
}

void cross_entropy(const CrossEntropy *op) {
    specialize(is_aligned(op->Vp, op->logits), [&](auto real, auto ALIGNED) {
        launch("cross_entropy", cross_entropy_kernel<decltype(real), ALIGNED>, op->N, THREADS, *op);
    });
}

} // namespace gpu
