// The thin GEMMs of a LoRA adapter.
#pragma once

#include "linear.h"

static void adapter_forward(const AdapterForward *op) {
    Gemm low = {rows_of(op->low, op->R), op->N, op->R, .scale = &op->scale,
                .main = {rows_of(op->inp, op->C), transposed(rows_of(op->down, op->C)), .K = op->C}};
    multiply_rows_by_groups(&low, op->groups, multiply_by_weights);
}

static void adapter_backward(const AdapterBackward *op) {
    Index R = op->R, rank = op->rank;
    Gemm dlow = {rows_of(op->dlow, R), op->N, R, .scale = &op->scale,
                 .main = {rows_of(op->dout, op->OC), rows_of(op->up, R), .K = op->OC}};
    multiply_rows_by_groups(&dlow, op->groups, gemm);
    linear_backward_weight(&(LinearBackwardWeight){.dweight = op->dup,
                                                   .dout = op->dout,
                                                   .inp = op->low,
                                                   .N = op->N,
                                                   .C = op->R,
                                                   .OC = op->OC,
                                                   .accumulate = op->accumulate,
                                                   .groups = op->groups});
    for (Index row = 0; row < max(op->groups.E, 1) * op->OC && rank < R; row++) {
        Index first = op->groups.starts ? 0 : rank * ((row >= op->second) + (row >= op->third));
        memset(op->dup + row * R, 0, (size_t)first * sizeof(float));
        memset(op->dup + row * R + first + rank, 0, (size_t)(R - first - rank) * sizeof(float));
    }
}
