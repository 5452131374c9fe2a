// The gradient's norm and the AdamW update. Memory bandwidth bounds both.
#pragma once

#include <math.h>

#include "isa.h"
#include "ops.h"
#include "pool.h"
#include "vector.h"

enum { CHUNK = 4096, PREFETCH_DISTANCE = 1024 }; // floats

static Index norm_parts(const GlobalNorm *op) { return min(ceil_div((Index)op->count, CHUNK), MAX_PARTS); }

// Single precision within a chunk, double across chunks.
static void sum_squares(const void *context, int begin, int end) {
    const GlobalNorm *op = context;
    Index count = (Index)op->count, chunks = ceil_div(count, CHUNK), parts = norm_parts(op);
    for (Index part = begin; part < end; part++) {
        double total = 0;
        for (Index chunk = part * chunks / parts; chunk < (part + 1) * chunks / parts; chunk++) {
            Vec sum = {0};
            for (Index i = chunk * CHUNK; i < min((chunk + 1) * CHUNK, count); i += LANES) {
                prefetch(op->values, i + PREFETCH_DISTANCE);
                Vec x = load_up_to(op->values + i, count - i);
                sum += x * x;
            }
            total += sum_lanes(sum);
        }
        ((double *)shared_scratch())[part] = total;
    }
}

static void global_norm(const GlobalNorm *op) {
    parallel_for((int)norm_parts(op), sum_squares, op);
    double total = 0;
    for (Index part = 0; part < norm_parts(op); part++) total += ((const double *)shared_scratch())[part];
    *op->norm = (float)sqrt(total);
}

static void adamw_chunks(const void *context, int begin, int end) {
    const AdamW op = *(const AdamW *)context; // a copy, which the stores cannot alias
    float clip = *op.norm > op.max_norm ? op.max_norm / *op.norm : 1;
    float m_scale = 1 / op.correction1, v_scale = 1 / op.correction2;
    Index stop = min((Index)end * CHUNK, (Index)op.count);
    for (Index i = (Index)begin * CHUNK; i < stop; i += LANES) {
        Index left = stop - i;
        Vec g = load_up_to(op.grads + i, left) * clip, weight = load_up_to(op.master + i, left);
        Vec m = op.beta1 * load_up_to(op.m + i, left) + (1 - op.beta1) * g;
        Vec v = op.beta2 * load_up_to(op.v + i, left) + (1 - op.beta2) * (g * g);
        Vec step = m * m_scale / (square_root(v * v_scale) + op.epsilon) + op.weight_decay * weight;
        store_up_to(op.m + i, m, left);
        store_up_to(op.v + i, v, left);
        store_up_to(op.master + i, weight - op.learning_rate * step, left);
    }
}

static void adamw(const AdamW *op) {
    if (isfinite(*op->norm)) parallel_for((int)ceil_div((Index)op->count, CHUNK), adamw_chunks, op);
}
