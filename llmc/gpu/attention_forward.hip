// Flash attention, forward. Queries are resident, and the softmax is kept up to date as keys stream past.
#include "attention_mask.h"

namespace gpu {

// Where a row's running maximum starts. It is far above a masked score, which must weigh nothing even in a
// row that has seen no other yet.
constexpr float NOTHING_SEEN = -1e15f;

// Turns scores into weights against each row's `largest` exponent so far, and rescales what came before.
template <class H>
DEVICE void update_softmax(typename H::Scores &scores, typename H::Output &output, float (&largest)[H::M],
                           float (&sum)[H::M], float to_exponent) {
    UNROLLED(m, H::M) {
        float top = LOWEST;
        UNROLLED(n, H::N)
            UNROLLED(i, RUN) top = larger(top, scores[n][m][i]);
        top = larger(largest[m], H::reduce_row(top, Largest()) * to_exponent);
        float shrink = fast_exp2(largest[m] - top);
        largest[m] = top;
        sum[m] *= shrink;
        UNROLLED(n, H::OUT) output[n][m] *= shrink;
        UNROLLED(n, H::N)
            UNROLLED(i, RUN) {
                scores[n][m][i] = fast_exp2(scores[n][m][i] * to_exponent - top);
                sum[m] += scores[n][m][i];
            }
    }
}

template <class Real, int D, bool ALIGNED>
KERNEL(THREADS)
attention_forward_kernel(AttentionForward op) {
    using H = Head<Pass::Forward, Real, D, ALIGNED>;
    auto &tiles = shared<typename H::Tiles>();
    H head(op, 1);
    if (head.is_spare()) return;
    Sight<H> sight(op, head);
    int first_query = sight.first_query;
    if (first_query + H::ROWS <= op.first) return;
    typename H::Resident queries(head.in(op.qkv, Q, first_query));
    typename H::Output output = {};
    float largest[H::M], sum[H::M] = {};
    UNROLLED(m, H::M) largest[m] = NOTHING_SEEN;

    typename H::Plain keys;
    typename H::Turned values;
    keys.fetch(head.in(op.qkv, K, sight.begin));
#pragma unroll 1
    for (int key = sight.begin; key < sight.end; key += H::STEP) {
        keys.commit(tiles.plain[0]);
        barrier();
        values.fetch(head.in(op.qkv, V, key).from_col(head.col));
        schedule_fence();
        bool needs = sight.wave_needs(key);
        typename H::Weights weights = {};
        if (needs || H::MEETS) {
            typename H::Scores scored[1] = {}, &scores = scored[0];
            queries.score(needs, scores, FromZero(), keys, tiles.plain[0], head.in(op.qkv, K, key));
            H::add_slices(needs, scored, tiles);
            if (needs) {
                if (op.soft_cap != 0)
                    UNROLLED(n, H::N)
                        UNROLLED(m, H::M)
                            UNROLLED(i, RUN) scores[n][m][i] = head.cap(scores[n][m][i]);
                sight.hide_others(scores, key);
                update_softmax<H>(scores, output, largest, sum, head.to_exponent);
            }
            H::round(weights, scores);
        }

        values.commit(tiles.turned[0]);
        barrier();
        keys.fetch(head.in(op.qkv, K, min(key + H::STEP, sight.end - 1)));
        schedule_fence();
        if (needs) H::mix(output, weights, tiles.turned[0]);
        H::end_step();
    }

    UNROLLED(m, H::M) {
        float total = H::reduce_row(sum[m], Sum());
        int query = first_query + H::row(m);
        if (query < op.first) continue;
        H::store(head.in(op.out, first_query).from_col(head.col), output, m, fast_reciprocal(total));
        // As a power of 2. The padding gets one too, which lets the backward pass load whole Runs.
        if (head.records(query))
            op.lse[head.queries + query] = query < op.T ? largest[m] + fast_log2(total) : 0;
    }
}

void attention_forward(const AttentionForward *op) {
    bool aligned = is_aligned(op->D, op->out) && is_aligned(op->W, op->qkv);
    unsigned tiles = op->B * (ceil_div(op->T, USUAL_ROWS) - op->first / USUAL_ROWS);
    specialize_head(op->D, aligned, [&](auto real, auto D, auto ALIGNED) {
        launch("attention_forward", attention_forward_kernel<decltype(real), D, ALIGNED>,
               tiles * op->NH * most_blocks(Pass::Forward, D, op->D), THREADS, *op);
    });
}

} // namespace gpu
