// Flash attention, backward. With P = softmax(S) recomputed from lse, and delta = the row sums of dO * O:
//
//   dS = P * (dO V^T - delta)      dQ = dS K      dK = dS^T Q      dV = P^T dO
//
// One kernel keeps queries resident for dQ, and another keeps keys for dK and dV. That computes the scores
// twice, but every output has a single owner, so there are no atomics and the result never varies.
#include "attention.h"

namespace gpu {

template <class Real, int D, bool ALIGNED>
KERNEL(THREADS)
attention_query_gradient_kernel(AttentionBackward op) {
    using H = Head<Real, D, ALIGNED>;
    constexpr int M = H::M, STEP = step_tokens<Real>(32), N = STEP / H::Core::COLS;
    using Plain = Stage<Real, STEP, D, false>;
    using Turned = Stage<Real, D, STEP, true>;
    struct Tiles {
        typename Plain::Target keys, values;
        typename Turned::Target turned_keys;
    };
    Tiles &tiles = shared<Tiles>();

    H head(op);
    int first_query = (head.tiles - 1 - head.rank) * RESIDENT, end = min(op.T, first_query + RESIDENT);
    float to_exponent = head.scale * LOG2_E, lse[M], delta[M];
    UNROLL for (int m = 0; m < M; m++) {
        float dot = 0;
        ROLLED for (int col = H::Core::col(); col < head.size; col += H::Core::COLS) {
            auto out = head.in(op.out, first_query).template load<Edge::Repeat, RUN>(H::row(m), col);
            auto dout = head.in(op.dout, first_query).template load<Edge::Repeat, RUN>(H::row(m), col);
            UNROLL for (int i = 0; i < RUN; i++) dot += out[i] * dout[i];
        }
        size_t query = head.queries + first_query + H::row(m);
        lse[m] = op.lse[query];
        delta[m] = H::reduce_row(dot, Sum());
        if (H::Core::col() == 0) op.delta[query] = delta[m];
    }

    typename H::Resident queries(head.in(op.qkv, Q, first_query)), douts(head.in(op.dout, first_query));
    typename H::Output dqueries = {};
    Plain keys, values;
    Turned turned_keys;
    keys.fetch(head.in(op.qkv, K, 0));
    values.fetch(head.in(op.qkv, V, 0));
    ROLLED for (int key = 0; key < end; key += STEP) {
        keys.commit(tiles.keys);
        values.commit(tiles.values);
        turned_keys.fetch(head.in(op.qkv, K, key));
        barrier();
        Run scores[N][M] = {}, dscores[N][M] = {};
        queries.score(scores, tiles.keys);
        douts.score(dscores, tiles.values);
        if (key + STEP > first_query)
            H::mask(scores, [&](int row, int col) { return key + col > first_query + row; });
        UNROLL for (int n = 0; n < N; n++) UNROLL for (int m = 0; m < M; m++)
            UNROLL for (int i = 0; i < RUN; i++) dscores[n][m][i] =
                fast_exp2(scores[n][m][i] * to_exponent - lse[m]) * (dscores[n][m][i] - delta[m]);

        turned_keys.commit(tiles.turned_keys);
        keys.fetch(head.in(op.qkv, K, min(key + STEP, end - 1)));
        values.fetch(head.in(op.qkv, V, min(key + STEP, end - 1)));
        barrier();
        H::mix(dqueries, dscores, tiles.turned_keys);
    }
    UNROLL for (int m = 0; m < M; m++) head.store(head.in(op.dqkv, Q, first_query), dqueries, m, head.scale);
}

template <class Real, int D, bool ALIGNED>
KERNEL(THREADS)
attention_key_value_gradient_kernel(AttentionBackward op) {
    using H = Head<Real, D, ALIGNED>;
    constexpr int M = H::M, STEP = step_tokens<Real>(32), N = STEP / H::Core::COLS;
    using Plain = Stage<Real, STEP, D, false>;
    using Turned = Stage<Real, D, STEP, true>;
    struct Tiles {
        typename Plain::Target queries, douts;
        typename Turned::Target turned_queries, turned_douts;
    };
    Tiles &tiles = shared<Tiles>();

    H head(op);
    int first_key = head.rank * RESIDENT; // earlier queries are all masked
    float to_exponent = head.scale * LOG2_E;
    typename H::Resident keys(head.in(op.qkv, K, first_key)), values(head.in(op.qkv, V, first_key));
    typename H::Output dkeys = {}, dvalues = {};
    Plain queries, douts;
    Turned turned_queries, turned_douts;
    queries.fetch(head.in(op.qkv, Q, first_key));
    douts.fetch(head.in(op.dout, first_key));
    ROLLED for (int query = first_key; query < op.T; query += STEP) {
        queries.commit(tiles.queries);
        douts.commit(tiles.douts);
        turned_queries.fetch(head.in(op.qkv, Q, query));
        turned_douts.fetch(head.in(op.dout, query));
        barrier();
        Run scores[N][M] = {}, dscores[N][M] = {}; // transposed: a row is a key
        keys.score(scores, tiles.queries);
        values.score(dscores, tiles.douts);
        if (query < first_key + RESIDENT || query + STEP > op.T)
            H::mask(scores,
                    [&](int row, int col) { return first_key + row > query + col || query + col >= op.T; });
        UNROLL for (int n = 0; n < N; n++) {
            size_t own = head.queries + query + n * H::Core::COLS + H::Core::col();
            auto lse = load_pack<ALIGNED>(op.lse + own, RUN), delta = load_pack<ALIGNED>(op.delta + own, RUN);
            UNROLL for (int m = 0; m < M; m++) UNROLL for (int i = 0; i < RUN; i++) {
                scores[n][m][i] = fast_exp2(scores[n][m][i] * to_exponent - lse[i]);
                dscores[n][m][i] = scores[n][m][i] * (dscores[n][m][i] - delta[i]);
            }
        }

        turned_queries.commit(tiles.turned_queries);
        turned_douts.commit(tiles.turned_douts);
        queries.fetch(head.in(op.qkv, Q, min(query + STEP, op.T - 1)));
        douts.fetch(head.in(op.dout, min(query + STEP, op.T - 1)));
        barrier();
        H::mix(dvalues, scores, tiles.turned_douts);
        H::mix(dkeys, dscores, tiles.turned_queries);
    }
    UNROLL for (int m = 0; m < M; m++) {
        head.store(head.in(op.dqkv, K, first_key), dkeys, m, head.scale);
        head.store(head.in(op.dqkv, V, first_key), dvalues, m, 1);
    }
}

void attention_backward(const AttentionBackward *op) {
    int head_size = op->C / op->NH;
    size_t blocks = size_t(op->B) * op->NH * ceil_div(op->T, RESIDENT);
    bool aligned = is_aligned(head_size, op->qkv, op->out, op->dout, op->dqkv, op->lse, op->delta);
    specialize_head(head_size, aligned, [&](auto real, auto D, auto ALIGNED) {
        using Real = decltype(real);
        launch("attention_query_gradient", attention_query_gradient_kernel<Real, D, ALIGNED>, blocks, THREADS,
               *op);
        launch("attention_key_value_gradient", attention_key_value_gradient_kernel<Real, D, ALIGNED>, blocks,
               THREADS, *op);
    });
}

} // namespace gpu
