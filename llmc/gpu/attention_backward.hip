// Flash attention, backward. With P = softmax(S) recomputed from lse, and delta = the row sums of dO * O:
//
//   dS = P * (dO V^T - delta)      dQ = dS K      dK = dS^T Q      dV = P^T dO
//
// One kernel keeps queries resident for dQ, and another keeps keys for dK and dV. That computes the scores
// twice, but every output has a single owner, so there are no atomics and the result never varies.
// The accumulators start from -lse and -delta, which is how both are stored, so neither costs a subtraction.
// Where query heads share their keys, the block that owns those keys takes each of the heads in turn.
#include "attention_mask.h"

namespace gpu {

// From S - lse and dO V^T - delta to P and dS.
template <int N, int M>
DEVICE void softmax_backward(Run (&scores)[N][M], Run (&dscores)[N][M], float to_exponent) {
    UNROLLED(n, N)
        UNROLLED(m, M)
            UNROLLED(i, RUN) {
                scores[n][m][i] = fast_exp2(scores[n][m][i] * to_exponent);
                dscores[n][m][i] *= scores[n][m][i];
            }
}

// Caps a Run of S - lse. The cap's slope goes into the gradient, of which it is a factor like P.
DEVICE void cap_backward(SoftCap cap, Run &scores, Run &dscores, Run lse) {
    UNROLLED(i, RUN) {
        float capped = cap(scores[i] - lse[i]);
        scores[i] = capped + lse[i];
        dscores[i] *= cap.slope(capped);
    }
}

DEVICE Run repeated(float value) {
    Run run;
    UNROLLED(i, RUN) run[i] = value;
    return run;
}

template <class Real, int D, bool ALIGNED>
KERNEL(THREADS)
attention_query_gradient_kernel(AttentionBackward op, unsigned blocks) {
    using H = Head<Real, D, ALIGNED>;
    constexpr int M = H::M, STEP = step_tokens<Real>(32), N = STEP / H::Core::COLS;
    using Plain = Stage<Real, STEP, H::SLAB, false, ALIGNED>;
    using Turned = Stage<Real, H::SLAB, STEP, true, ALIGNED>;
    struct Tiles {
        typename Plain::Target keys, values;
        typename Turned::Target turned_keys;
    };
    Tiles &tiles = shared<Tiles>();

    H head(op, 1, blocks);
    int col = head.template first_channel<H::SLAB>();
    if (col >= head.size) return;
    Sight<H, STEP> sight(op, head);
    int first_query = sight.first_query;
    float lse[M], delta[M];
    UNROLLED(m, M) {
        float dot = 0;
#pragma unroll 1
        for (int k = H::Core::col(); k < head.size; k += H::Core::COLS) {
            auto out = head.in(op.out, first_query).template load<Edge::Repeat, RUN>(H::row(m), k);
            auto dout = head.in(op.dout, first_query).template load<Edge::Repeat, RUN>(H::row(m), k);
            UNROLLED(i, RUN) dot += out[i] * dout[i];
        }
        size_t query = head.queries + first_query + H::row(m);
        lse[m] = op.lse[query];
        delta[m] = -H::reduce_row(dot, Sum());
        if (col + H::Core::col() == 0) op.delta[query] = delta[m];
    }

    typename H::Resident queries(head.in(op.qkv, Q, first_query)), douts(head.in(op.dout, first_query));
    Run dqueries[H::SLAB / H::Core::COLS][M] = {};
    Plain keys, values;
    Turned turned_keys;
    keys.fetch(head.in(op.qkv, K, sight.begin));
    values.fetch(head.in(op.qkv, V, sight.begin));
#pragma unroll 1
    for (int key = sight.begin; key < sight.end; key += STEP) {
        keys.commit(tiles.keys);
        values.commit(tiles.values);
        barrier();
        turned_keys.fetch(head.in(op.qkv, K, key).from_col(col));
        schedule_fence();
        Run scores[N][M], dscores[N][M];
        UNROLLED(n, N)
            UNROLLED(m, M) scores[n][m] = repeated(lse[m]), dscores[n][m] = repeated(delta[m]);
        queries.score(scores, keys, tiles.keys, head.in(op.qkv, K, key));
        douts.score(dscores, values, tiles.values, head.in(op.qkv, V, key));
        if (op.soft_cap != 0)
            UNROLLED(n, N)
                UNROLLED(m, M) cap_backward(head.cap, scores[n][m], dscores[n][m], repeated(lse[m]));
        sight.hide_others(scores, key);
        softmax_backward(scores, dscores, head.to_exponent);

        turned_keys.commit(tiles.turned_keys);
        barrier();
        keys.fetch(head.in(op.qkv, K, min(key + STEP, sight.end - 1)));
        values.fetch(head.in(op.qkv, V, min(key + STEP, sight.end - 1)));
        schedule_fence();
        H::mix(dqueries, dscores, tiles.turned_keys);
    }
    UNROLLED(m, M) H::store(head.in(op.dqkv, Q, first_query).from_col(col), dqueries, m, op.scale);
}

// The channels of dK and dV in a block. Two outputs of 128 take half of the registers, and outside the fast
// form the rest would spill.
constexpr int key_value_width(int D, bool fast) { return D < 128 ? D : fast ? 128 : 64; }

template <class Real, int D, bool ALIGNED>
KERNEL(THREADS)
attention_key_value_gradient_kernel(AttentionBackward op, unsigned blocks) {
    using H = Head<Real, D, ALIGNED>;
    constexpr int WIDTH = key_value_width(D, H::FAST);
    constexpr int M = H::M, STEP = step_tokens<Real>(32), N = STEP / H::Core::COLS;
    using Plain = Stage<Real, STEP, H::SLAB, false, ALIGNED>;
    using Turned = Stage<Real, WIDTH, STEP, true, ALIGNED>;
    struct Tiles {
        typename Plain::Target queries, douts;
        typename Turned::Target turned_queries, turned_douts;
    };
    Tiles &tiles = shared<Tiles>();

    H head(op, op.NH / op.NKV, blocks);
    int col = head.template first_channel<WIDTH>();
    if (col >= head.size) return;
    Audience<H, STEP> audience(op, head);
    int first_key = audience.first_key;
    typename H::Resident keys(head.in(op.qkv, K, first_key)), values(head.in(op.qkv, V, first_key));
    Run dkeys[WIDTH / H::Core::COLS][M] = {}, dvalues[WIDTH / H::Core::COLS][M] = {};
    Plain queries, douts;
    Turned turned_queries, turned_douts;
    auto statistics = [&](const float *tensor, int query) INLINE {
        return unpack(load_pack<ALIGNED>(tensor + (head.queries + query) + H::Core::col(), RUN));
    };
    queries.fetch(head.in(op.qkv, Q, first_key));
    douts.fetch(head.in(op.dout, first_key));
#pragma unroll 1
    for (int query = first_key, heads_left = op.NH / op.NKV; heads_left > 0;) {
        Run scores[N][M], dscores[N][M]; // transposed: a row is a key
        UNROLLED(n, N) {
            Run lse = statistics(op.lse, query + n * H::Core::COLS);
            Run delta = statistics(op.delta, query + n * H::Core::COLS);
            UNROLLED(m, M) scores[n][m] = lse, dscores[n][m] = delta;
        }
        queries.commit(tiles.queries);
        douts.commit(tiles.douts);
        barrier();
        turned_queries.fetch(head.in(op.qkv, Q, query).from_col(col));
        turned_douts.fetch(head.in(op.dout, query).from_col(col));
        schedule_fence();
        keys.score(scores, queries, tiles.queries, head.in(op.qkv, Q, query));
        values.score(dscores, douts, tiles.douts, head.in(op.dout, query));
        if (op.soft_cap != 0)
            UNROLLED(n, N) {
                Run lse = statistics(op.lse, anchored(query) + n * H::Core::COLS); // anew, to spare registers
                UNROLLED(m, M) cap_backward(head.cap, scores[n][m], dscores[n][m], lse);
            }
        audience.hide_others(scores, query);
        softmax_backward(scores, dscores, head.to_exponent);

        turned_queries.commit(tiles.turned_queries);
        turned_douts.commit(tiles.turned_douts);
        barrier();
        if ((query += STEP) >= audience.end) { // on to the next head
            query = first_key;
            if (--heads_left > 0) head.advance();
        }
        queries.fetch(head.in(op.qkv, Q, query));
        douts.fetch(head.in(op.dout, query));
        schedule_fence();
        H::mix(dvalues, scores, tiles.turned_douts);
        H::mix(dkeys, dscores, tiles.turned_queries);
    }
    UNROLLED(m, M) {
        H::store(head.in(op.dqkv, K, first_key).from_col(col), dkeys, m, op.scale);
        H::store(head.in(op.dqkv, V, first_key).from_col(col), dvalues, m, 1);
    }
}

void attention_backward(const AttentionBackward *op) {
    unsigned tiles = op->B * ceil_div(op->T, RESIDENT);
    unsigned query_blocks = tiles * op->NH, key_blocks = tiles * op->NKV;
    bool aligned = is_aligned(op->D, op->qkv, op->out, op->dout, op->dqkv, op->lse, op->delta);
    specialize_head(op->D, aligned, [&](auto real, auto D, auto ALIGNED) {
        using Real = decltype(real);
        launch("attention_query_gradient", attention_query_gradient_kernel<Real, D, ALIGNED>,
               query_blocks * ceil_div(op->D, NARROW_SLAB), THREADS, *op, query_blocks);
        launch("attention_key_value_gradient", attention_key_value_gradient_kernel<Real, D, ALIGNED>,
               key_blocks * ceil_div(op->D, key_value_width(D, false)), THREADS, *op, key_blocks);
    });
}

} // namespace gpu
