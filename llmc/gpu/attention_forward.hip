// Flash attention, forward. Queries are resident, and the softmax is kept up to date as keys stream past.
#include "attention_mask.h"

namespace gpu {

// Where a row's running maximum starts. It is far above a masked score, which must weigh nothing even in a
// row that has seen no other yet.
constexpr float NOTHING_SEEN = -1e15f;

template <class Real, int D, bool ALIGNED>
KERNEL(THREADS)
attention_forward_kernel(AttentionForward op, unsigned blocks) {
    using H = Head<Real, D, ALIGNED>;
    constexpr int M = H::M, STEP = step_tokens<Real>(D <= 64 ? 64 : 32), N = STEP / H::Core::COLS;
    using Keys = Stage<Real, STEP, H::SLAB, false, ALIGNED>;
    using Values = Stage<Real, H::SLAB, STEP, true, ALIGNED>;
    struct Tiles {
        typename Keys::Target keys;
        typename Values::Target values;
    };
    Tiles &tiles = shared<Tiles>();

    H head(op, 1, blocks);
    int col = head.template first_channel<H::SLAB>();
    if (col >= head.size) return;
    Sight<H, STEP> sight(op, head);
    int first_query = sight.first_query;
    float to_exponent = head.to_exponent;
    typename H::Resident queries(head.in(op.qkv, Q, first_query));
    Run output[H::SLAB / H::Core::COLS][M] = {};
    float largest[M], sum[M] = {};
    UNROLLED(m, M) largest[m] = NOTHING_SEEN;

    Keys keys;
    Values values;
    keys.fetch(head.in(op.qkv, K, sight.begin));
#pragma unroll 1
    for (int key = sight.begin; key < sight.end; key += STEP) {
        keys.commit(tiles.keys);
        barrier();
        values.fetch(head.in(op.qkv, V, key).from_col(col));
        schedule_fence();
        Run scores[N][M] = {};
        queries.score(scores, keys, tiles.keys, head.in(op.qkv, K, key));
        if (op.soft_cap != 0)
            UNROLLED(n, N)
                UNROLLED(m, M)
                    UNROLLED(i, RUN) scores[n][m][i] = head.cap(scores[n][m][i]);
        sight.hide_others(scores, key);

        UNROLLED(m, M) {
            float top = LOWEST;
            UNROLLED(n, N)
                UNROLLED(i, RUN) top = larger(top, scores[n][m][i]);
            top = larger(largest[m], H::reduce_row(top, Largest()) * to_exponent);
            float shrink = fast_exp2(largest[m] - top);
            largest[m] = top;
            sum[m] *= shrink;
            UNROLLED(n, H::SLAB / H::Core::COLS) output[n][m] *= shrink;
            UNROLLED(n, N)
                UNROLLED(i, RUN) {
                    scores[n][m][i] = fast_exp2(scores[n][m][i] * to_exponent - top);
                    sum[m] += scores[n][m][i];
                }
        }

        values.commit(tiles.values);
        barrier();
        keys.fetch(head.in(op.qkv, K, min(key + STEP, sight.end - 1)));
        schedule_fence();
        H::mix(output, scores, tiles.values);
    }

    UNROLLED(m, M) {
        float total = H::reduce_row(sum[m], Sum());
        int query = first_query + H::row(m);
        if (query < op.first) continue;
        H::store(head.in(op.out, first_query).from_col(col), output, m, fast_reciprocal(total));
        // Negated, and in the units of a raw score: what the backward pass starts its accumulators from. The
        // padding gets one too, which lets that pass load whole Runs.
        if (col + H::Core::col() == 0)
            op.lse[head.queries + query] = -(largest[m] + fast_log2(total)) / to_exponent;
    }
}

void attention_forward(const AttentionForward *op) {
    unsigned blocks = op->B * op->NH * (ceil_div(op->T, RESIDENT) - op->first / RESIDENT);
    specialize_head(op->D, is_aligned(op->D, op->qkv, op->out), [&](auto real, auto D, auto ALIGNED) {
        launch("attention_forward", attention_forward_kernel<decltype(real), D, ALIGNED>,
               blocks * ceil_div(op->D, NARROW_SLAB), THREADS, *op, blocks);
    });
}

} // namespace gpu
