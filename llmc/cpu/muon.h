// The element-wise parts of Muon. It uses the ordinary GEMM too, and llmc/optim/muon.c puts them together.
#pragma once

#include "matrix.h"
#include "optimizer.h"

static void momentum_chunks(const void *context, int begin, int end) {
    const Momentum op = *(const Momentum *)context;
    float share = (1 - op.beta) * clip_factor(*op.norm, op.max_norm);
    Index stop = min((Index)end * CHUNK, (Index)op.count);
    for (Index i = (Index)begin * CHUNK; i < stop; i += LANES) {
        Vec fresh = share * load_up_to(op.grads + i, stop - i);
        Vec m = op.beta * load_up_to(op.m + i, stop - i) + fresh;
        store_up_to(op.m + i, m, stop - i);
        store_up_to(op.grads + i, op.beta * m + fresh, stop - i);
    }
}

static void momentum(const Momentum *op) {
    if (isfinite(*op->norm)) parallel_for((int)ceil_div((Index)op->count, CHUNK), momentum_chunks, op);
}

static void rescale_rows(const void *context, int begin, int end) {
    const Rescale op = *(const Rescale *)context;
    float factor = op.divisor ? op.factor / fmaxf(*op.divisor, 1e-7f) : op.factor;
    if (op.scalar) factor *= get(op.scalar, 0);
    Matrix inp = op.inp ? rows_of(op.inp, op.cols) : by_rows(op.inp_fp32, op.cols);
    for (Index row = begin; row < end; row++) {
        Real *to = (Real *)op.out + row * op.cols;
        const Real *addend = op.addend ? (const Real *)op.addend + row * op.cols : NULL;
        for (Index i = 0; i < op.cols; i += LANES) {
            Vec x = factor * load_from(inp, row, i, op.cols - i);
            if (addend) x += load_up_to(addend + i, op.cols - i);
            if (op.diagonal != 0 && row / LANES == i / LANES) x += only_lane(row % LANES, op.diagonal);
            store_up_to(to + i, x, op.cols - i);
        }
    }
}

static void rescale(const Rescale *op) { parallel_for(op->rows, rescale_rows, op); }

static void descend_chunks(const void *context, int begin, int end) {
    const Descend op = *(const Descend *)context;
    Index stop = min((Index)end * CHUNK, (Index)op.count);
    for (Index i = (Index)begin * CHUNK; i < stop; i += LANES) {
        Vec weight = load_up_to(op.master + i, stop - i);
        Vec direction = load_up_to((const Real *)op.direction + i, stop - i);
        store_weights(op.params, op.master, i, weight - (op.step_size * direction + op.decay * weight),
                      stop - i);
    }
}

static void descend(const Descend *op) {
    if (isfinite(*op->norm)) parallel_for((int)ceil_div((Index)op->count, CHUNK), descend_chunks, op);
}
