// What the kernels of attention's backward pass share. attention_backward.hip has the formulas.
#pragma once

#include "attention_mask.h"

namespace gpu {

// From S and dO V^T - delta to P and dS. lse(n, m, i) goes with scores[n][m][i].
template <class H, class Lse>
DEVICE void softmax_backward(typename H::Scores &scores, typename H::Scores &dscores, const H &head,
                             bool capped, const Mask<H> &mask, int token, Lse lse) {
    if (capped)
        UNROLLED(n, H::N)
            UNROLLED(m, H::M)
                UNROLLED(i, RUN) {
                    scores[n][m][i] = head.cap(scores[n][m][i]);
                    dscores[n][m][i] *= head.cap.slope(scores[n][m][i]); // a factor of the gradient, like P
                }
    mask.hide_others(scores, token);
    UNROLLED(n, H::N)
        UNROLLED(m, H::M)
            UNROLLED(i, RUN) {
                scores[n][m][i] = fast_exp2(scores[n][m][i] * head.to_exponent - lse(n, m, i));
                dscores[n][m][i] *= scores[n][m][i];
            }
}

// The statistics of the lane's resident queries. It also stores delta, for the kernels that stream queries.
template <class H>
DEVICE void prepare_queries(const AttentionBackward &op, const H &head, int first_query, float (&lse)[H::M],
                            float (&delta)[H::M]) {
    UNROLLED(m, H::M) {
        float dot = 0;
#pragma unroll 1
        for (int k = H::Core::col(); k < head.size; k += H::Core::COLS) {
            auto out = head.in(op.out, first_query).template load<Edge::Repeat, RUN>(H::row(m), k);
            auto dout = head.in(op.dout, first_query).template load<Edge::Repeat, RUN>(H::row(m), k);
            UNROLLED(i, RUN) dot += out[i] * dout[i];
        }
        int query = first_query + H::row(m);
        lse[m] = op.lse[head.queries + min(query, op.T - 1)];
        delta[m] = -H::reduce_row(dot, Sum());
        if (head.records(query)) op.delta[head.queries + query] = delta[m];
    }
}

// Goes through the audience of each query head that shares the resident keys.
template <class H>
DEVICE void next_step(int &query, int &heads_left, H &head, const Audience<H> &audience) {
    if ((query += H::STEP) < audience.end) return;
    query = audience.begin;
    if (--heads_left > 0) head.advance();
}

inline void launch_gradient(const char *name, void (*kernel)(AttentionBackward), Pass pass, int D,
                            const AttentionBackward *op) {
    unsigned tiles = op->B * ceil_div(op->T, USUAL_ROWS),
             heads = pass == Pass::QueryGradient ? op->NH : op->NKV;
    launch(name, kernel, tiles * heads * most_blocks(pass, D, op->D), THREADS, *op);
}

void attention_backward_wide(const AttentionBackward *op);

} // namespace gpu
