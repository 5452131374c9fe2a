// The three products of a linear layer.
#pragma once

#include "gemm.h"
#include "ops.h"

enum { FEW_ROWS = 4 };

// When sampling, the time goes into reading the weights, and packing them would only add to it. An item is
// LANES rows of weights, whose dot products make one vector of the output.
static void multiply_few_rows(const void *context, int begin, int end) {
    const Gemm *g = context;
    Index K = g->K;
    for (Index j = (Index)begin * LANES; j < (Index)end * LANES; j += LANES) {
        Index columns = min(g->N - j, LANES);
        for (Index i = 0; i < g->M; i++) {
            Vec sums[LANES] = {0};
            for (Index k = 0; k < K; k += LANES) {
                Vec x = load_up_to(g->a.data + i * K + k, K - k);
                UNROLL for (int c = 0; c < LANES; c++) {
                    const float *weights = g->b.data + (j + min(c, columns - 1)) * K + k;
                    sums[c] += x * load_up_to(weights, K - k);
                }
            }
            transpose(sums);
            Tile out;
            out[0][0] = sums[0];
            UNROLL for (int c = 1; c < LANES; c++) out[0][0] += sums[c];
            finish_tile(g, out, i, j, 1, columns);
        }
    }
}

static void linear_forward(const LinearForward *op) {
    Gemm g = {
        .out = op->out,
        .a = by_rows(op->inp, op->C),
        .b = by_columns(op->weight, op->C),
        .M = op->N,
        .N = op->OC,
        .K = op->C,
        .bias = op->bias,
        .addend = op->residual,
        .gelu = op->gelu,
    };
    if (op->N <= FEW_ROWS)
        parallel_for((int)ceil_div(op->OC, LANES), multiply_few_rows, &g);
    else
        gemm(&g);
}

static void linear_backward_input(const LinearBackwardInput *op) {
    gemm(&(Gemm){
        .out = op->dinp,
        .a = by_rows(op->dout, op->OC),
        .b = by_rows(op->weight, op->C),
        .M = op->N,
        .N = op->C,
        .K = op->OC,
        .pre_gelu = op->pre_gelu,
        .gelu = op->gelu,
    });
}

static void linear_backward_weight(const LinearBackwardWeight *op) {
    gemm(&(Gemm){
        .out = op->dweight,
        .a = by_columns(op->dout, op->OC),
        .b = by_rows(op->inp, op->C),
        .M = op->OC,
        .N = op->C,
        .K = op->N,
        .addend = op->accumulate ? op->dweight : NULL,
        .row_sums = op->dbias,
    });
}
