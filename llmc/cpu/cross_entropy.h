// Softmax, its loss and its gradient, in place, while a row is in the cache.
#pragma once

#include <math.h>

#include "exponential.h"
#include "ops.h"
#include "pool.h"

static void cross_entropy_rows(const void *context, int begin, int end) {
    const CrossEntropy *op = context;
    Index V = op->V, Vp = op->Vp;
    bool backward = op->dloss != 0;
    for (Index n = begin; n < end; n++) {
        float *logits = (float *)op->logits + n * Vp;
        if (op->targets[n] == NO_TARGET) {
            if (!op->accumulate) op->losses[n] = 0;
            if (backward) memset(logits, 0, sizeof(float) * (size_t)Vp);
            continue;
        }
        float target_logit = logits[op->targets[n]];

        Vec peaks = broadcast(-INFINITY), sums = {0};
        for (Index i = 0; i < V; i += LANES)
            peaks = maximum(peaks, load_padded(logits + i, V - i, -INFINITY));
        float peak = max_lane(peaks);
        double total = 0; // one long fp32 sum would drop the smallest terms
        for (Index i = 0; i < V; i += LANES) {
            prefetch(logits, Vp + i); // the next row arrives during the arithmetic
            Vec e = power_of_two((load_padded(logits + i, V - i, -INFINITY) - peak) * LOG2_E);
            sums += e;
            if (i / LANES % 16 == 0) total += sum_lanes(sums), sums = (Vec){0};
            if (backward) store_up_to(logits + i, e, V - i);
        }
        float sum = (float)(total + sum_lanes(sums)), loss = logf(sum) + (peak - target_logit);
        op->losses[n] = op->accumulate ? op->losses[n] + loss : loss;
        if (!backward) continue;

        float scale = op->dloss / sum;
        for (Index i = 0; i < V; i += LANES)
            store_up_to(logits + i, load_up_to(logits + i, V - i) * scale, V - i);
        logits[op->targets[n]] -= op->dloss;
        memset(logits + V, 0, sizeof(float) * (size_t)(Vp - V));
    }
}

static void cross_entropy(const CrossEntropy *op) { parallel_for(op->N, cross_entropy_rows, op); }
