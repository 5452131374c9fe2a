// Flash attention, forward. Queries are resident, and the softmax is kept up to date as keys stream past.
#include "attention.h"

namespace gpu {

template <class Real, int D, bool ALIGNED>
KERNEL(THREADS)
attention_forward_kernel(AttentionForward op) {
    using H = Head<Real, D, ALIGNED>;
    constexpr int M = H::M, STEP = step_tokens<Real>(D <= 64 ? 64 : 32), N = STEP / H::Core::COLS;
    using Keys = Stage<Real, STEP, D, false, ALIGNED>;
    using Values = Stage<Real, D, STEP, true, ALIGNED>;
    struct Tiles {
        typename Keys::Target keys;
        typename Values::Target values;
    };
    Tiles &tiles = shared<Tiles>();

    H head(op);
    int first_query = (head.tiles - 1 - head.rank) * RESIDENT; // the longest work starts first
    int end = min(op.T, first_query + RESIDENT);               // later keys are all masked
    float to_exponent = head.scale * LOG2_E;
    typename H::Resident queries(head.in(op.qkv, Q, first_query));
    typename H::Output output = {};
    float largest[M], sum[M] = {};
    UNROLLED(m, M) largest[m] = LOWEST;

    Keys keys;
    Values values;
    keys.fetch(head.in(op.qkv, K, 0));
#pragma unroll 1
    for (int key = 0; key < end; key += STEP) {
        keys.commit(tiles.keys);
        barrier();
        values.fetch(head.in(op.qkv, V, key));
        schedule_fence();
        Run scores[N][M] = {};
        queries.score(scores, tiles.keys);
        if (key + STEP > first_query)
            H::mask(scores, [&](int row, int col) { return key + col > first_query + row; });

        UNROLLED(m, M) {
            float top = LOWEST;
            UNROLLED(n, N)
                UNROLLED(i, RUN) top = larger(top, scores[n][m][i]);
            top = larger(largest[m], H::reduce_row(top, Largest()) * to_exponent);
            float shrink = fast_exp2(largest[m] - top);
            largest[m] = top;
            sum[m] *= shrink;
            UNROLLED(n, D / H::Core::COLS) output[n][m] *= shrink;
            UNROLLED(n, N)
                UNROLLED(i, RUN) {
                    scores[n][m][i] = fast_exp2(scores[n][m][i] * to_exponent - top);
                    sum[m] += scores[n][m][i];
                }
        }

        values.commit(tiles.values);
        barrier();
        keys.fetch(head.in(op.qkv, K, min(key + STEP, end - 1)));
        schedule_fence();
        H::mix(output, scores, tiles.values);
    }

    UNROLLED(m, M) {
        float total = H::reduce_row(sum[m], Sum());
        int query = first_query + H::row(m);
        if (query < op.first) continue;
        H::store(head.in(op.out, first_query), output, m, fast_reciprocal(total));
        // Negated, and in the units of a raw score: what the backward pass starts its accumulators from. The
        // padding gets one too, which lets that pass load whole Runs.
        if (H::Core::col() == 0)
            op.lse[head.queries + query] = -(largest[m] + fast_log2(total)) / to_exponent;
    }
}

void attention_forward(const AttentionForward *op) {
    int head_size = op->C / op->NH, tiles = ceil_div(op->T, RESIDENT) - op->first / RESIDENT;
    specialize_head(head_size, is_aligned(head_size, op->qkv, op->out), [&](auto real, auto D, auto ALIGNED) {
        launch("attention_forward", attention_forward_kernel<decltype(real), D, ALIGNED>,
               size_t(op->B) * op->NH * tiles, THREADS, *op);
    });
}

} // namespace gpu
