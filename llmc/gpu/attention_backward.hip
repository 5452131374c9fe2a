// Flash attention, backward. With P = softmax(S) recomputed from lse, and delta = the row sums of dO * O:
//
//   dS = P * (dO V^T - delta)      dQ = dS K      dK = dS^T Q      dV = P^T dO
//
// One kernel keeps queries resident for dQ, and another keeps keys for dK and dV. That computes the scores
// twice, but every output has a single owner, so there are no atomics and the result never varies.
// The sums of dO V^T start from -delta, which is how it is stored, so that costs no subtraction.
// Where query heads share their keys, the block that owns those keys takes each of the heads in turn.
#include "attention_backward.h"

namespace gpu {

template <class Real, int D, bool ALIGNED>
KERNEL(THREADS)
attention_query_gradient_kernel(AttentionBackward op) {
    using H = Head<Pass::QueryGradient, Real, D, ALIGNED>;
    auto &tiles = shared<typename H::Tiles>();
    H head(op, 1);
    if (head.is_spare()) return;
    Sight<H> sight(op, head);
    int first_query = sight.first_query;
    float lse[H::M], delta[H::M];
    prepare_queries(op, head, first_query, lse, delta);

    typename H::Resident queries(head.in(op.qkv, Q, first_query)), douts(head.in(op.dout, first_query));
    typename H::Output dqueries = {};
    typename H::Plain keys, values;
    typename H::Turned turned_keys;
    keys.fetch(head.in(op.qkv, K, sight.begin));
    values.fetch(head.in(op.qkv, V, sight.begin));
#pragma unroll 1
    for (int key = sight.begin; key < sight.end; key += H::STEP) {
        keys.commit(tiles.plain[0]);
        values.commit(tiles.plain[1]);
        barrier();
        turned_keys.fetch(head.in(op.qkv, K, key).from_col(head.col));
        schedule_fence();
        bool needs = sight.wave_needs(key);
        typename H::Weights dweights = {};
        if (needs || H::MEETS) {
            typename H::Scores scored[2] = {}, &scores = scored[0], &dscores = scored[1];
            queries.score(needs, scores, FromZero(), keys, tiles.plain[0], head.in(op.qkv, K, key));
            douts.score(
                needs, dscores, [&](int, int m, int) INLINE { return anchored(delta[m]); }, values,
                tiles.plain[1], head.in(op.qkv, V, key));
            H::add_slices(needs, scored, tiles);
            if (needs)
                softmax_backward(scores, dscores, head, op.soft_cap != 0, sight, key,
                                 [&](int, int m, int) INLINE { return lse[m]; });
            H::round(dweights, dscores);
        }

        turned_keys.commit(tiles.turned[0]);
        barrier();
        keys.fetch(head.in(op.qkv, K, min(key + H::STEP, sight.end - 1)));
        values.fetch(head.in(op.qkv, V, min(key + H::STEP, sight.end - 1)));
        schedule_fence();
        if (needs) H::mix(dqueries, dweights, tiles.turned[0]);
        H::end_step();
    }
    UNROLLED(m, H::M) H::store(head.in(op.dqkv, Q, first_query).from_col(head.col), dqueries, m, op.scale);
}

template <class Real, int D, bool ALIGNED>
KERNEL(THREADS)
attention_key_value_gradient_kernel(AttentionBackward op) {
    using H = Head<Pass::KeyValueGradient, Real, D, ALIGNED>;
    auto &tiles = shared<typename H::Tiles>();
    H head(op, op.NH / op.NKV);
    if (head.is_spare()) return;
    Audience<H> audience(op, head);
    int first_key = audience.first_key;
    typename H::Resident keys(head.in(op.qkv, K, first_key)), values(head.in(op.qkv, V, first_key));
    typename H::Output dkeys = {}, dvalues = {};
    typename H::Plain queries, douts;
    typename H::Turned turned_queries, turned_douts;
    Pack<float, RUN> lse[H::N], delta[H::N];
    auto fetch = [&](Pack<float, RUN>(&statistics)[H::N], const float *tensor, int query) INLINE {
        UNROLLED(n, H::N)
            statistics[n] = load_pack<ALIGNED>(
                displaced(tensor + head.queries + query, H::Core::col()) + n * H::Core::COLS, RUN);
    };
    queries.fetch(head.in(op.qkv, Q, audience.begin));
    douts.fetch(head.in(op.dout, audience.begin));
    fetch(delta, op.delta, audience.begin);
#pragma unroll 1
    for (int query = audience.begin, heads_left = op.NH / op.NKV; heads_left > 0;) {
        queries.commit(tiles.plain[0]);
        douts.commit(tiles.plain[1]);
        barrier();
        fetch(lse, op.lse, query);
        turned_queries.fetch(head.in(op.qkv, Q, query).from_col(head.col));
        turned_douts.fetch(head.in(op.dout, query).from_col(head.col));
        schedule_fence();
        bool needs = audience.wave_needs(query);
        typename H::Weights weights = {}, dweights = {};
        if (needs || H::MEETS) {
            typename H::Scores scored[2] = {}, &scores = scored[0], &dscores = scored[1]; // a row is a key
            keys.score(needs, scores, FromZero(), queries, tiles.plain[0], head.in(op.qkv, Q, query));
            values.score(
                needs, dscores, [&](int n, int, int i) INLINE { return delta[n][i]; }, douts, tiles.plain[1],
                head.in(op.dout, query));
            H::add_slices(needs, scored, tiles);
            if (needs)
                softmax_backward(scores, dscores, head, op.soft_cap != 0, audience, query,
                                 [&](int n, int, int i) INLINE { return lse[n][i]; });
            H::round(weights, scores), H::round(dweights, dscores);
        }

        turned_queries.commit(tiles.turned[0]);
        turned_douts.commit(tiles.turned[1]);
        barrier();
        next_step(query, heads_left, head, audience);
        queries.fetch(head.in(op.qkv, Q, query));
        douts.fetch(head.in(op.dout, query));
        fetch(delta, op.delta, query);
        schedule_fence();
        if (needs) {
            H::mix(dvalues, weights, tiles.turned[1]);
            H::mix(dkeys, dweights, tiles.turned[0]);
        }
        H::end_step();
    }
    UNROLLED(m, H::M) {
        H::store(head.in(op.dqkv, K, first_key).from_col(head.col), dkeys, m, op.scale);
        H::store(head.in(op.dqkv, V, first_key).from_col(head.col), dvalues, m, 1);
    }
}

void attention_backward(const AttentionBackward *op) {
    bool aligned =
        is_aligned(op->D, op->out, op->dout, op->lse, op->delta) && is_aligned(op->W, op->qkv, op->dqkv);
    specialize_head(op->D, aligned, [&](auto real, auto D, auto ALIGNED) {
        using Real = decltype(real);
        if constexpr (takes_wide_kernels<Real>(D, ALIGNED)) {
            attention_backward_wide(op);
        } else {
            launch_gradient("attention_query_gradient", attention_query_gradient_kernel<Real, D, ALIGNED>,
                            Pass::QueryGradient, D, op);
            launch_gradient("attention_key_value_gradient",
                            attention_key_value_gradient_kernel<Real, D, ALIGNED>, Pass::KeyValueGradient, D,
                            op);
        }
    });
}

} // namespace gpu
