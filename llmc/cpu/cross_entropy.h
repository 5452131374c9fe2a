// Softmax, its loss and its gradient, in place, while a row is in the cache.
#pragma once

#include <math.h>

#include "ops.h"
#include "pool.h"
#include "soft_cap.h"

// Logits after any cap. Lanes past the first `count` are minus infinity.
INLINE Vec load_logits(const Real *logits, Index count, float soft_cap) {
    if (soft_cap == 0) return load_padded(logits, count, -INFINITY);
    return blend(first_lanes(count), cap(load_up_to(logits, count), soft_cap), broadcast(-INFINITY));
}

static void cross_entropy_rows(const void *context, int begin, int end) {
    const CrossEntropy *op = context;
    Index V = op->V, Vp = op->Vp;
    float soft_cap = op->soft_cap;
    // The exponentials are kept for the gradient, unless that would round them, or needs the logits for the
    // cap's slope.
    bool backward = op->dloss != 0, keep = backward && soft_cap == 0 && sizeof(Real) == sizeof(float);
    for (Index n = begin; n < end; n++) {
        Real *logits = (Real *)op->logits + n * Vp;
        if (op->targets[n] == NO_TARGET) {
            if (!op->accumulate) op->losses[n] = 0;
            if (backward) memset(logits, 0, sizeof *logits * (size_t)Vp);
            continue;
        }
        Index target = op->targets[n];
        float target_logit = get(logits, target);
        if (soft_cap != 0) target_logit = cap(broadcast(target_logit), soft_cap)[0];

        Vec peaks = broadcast(-INFINITY), sums = {0};
        for (Index i = 0; i < V; i += LANES)
            peaks = maximum(peaks, load_padded(logits + i, V - i, -INFINITY));
        float peak = max_lane(soft_cap == 0 ? peaks : cap(peaks, soft_cap));
        double total = 0; // one long fp32 sum would drop the smallest terms
        for (Index i = 0; i < V; i += LANES) {
            prefetch(logits, Vp + i); // the next row arrives during the arithmetic
            Vec e = power_of_two((load_logits(logits + i, V - i, soft_cap) - peak) * LOG2_E);
            sums += e;
            if (i / LANES % 16 == 0) total += sum_lanes(sums), sums = (Vec){0};
            if (keep) store_up_to(logits + i, e, V - i);
        }
        float sum = (float)(total + sum_lanes(sums)), loss = logf(sum) + (peak - target_logit);
        op->losses[n] = op->accumulate ? op->losses[n] + loss : loss;
        if (!backward) continue;

        float dloss = op->weights ? op->dloss * op->weights[n] : op->dloss, scale = dloss / sum;
        for (Index i = 0; i < V; i += LANES) {
            Vec x = load_logits(logits + i, V - i, soft_cap);
            Vec d = (keep ? x : power_of_two((x - peak) * LOG2_E)) * scale;
            if (__builtin_expect((size_t)(target - i) < LANES, false)) d -= only_lane(target - i, dloss);
            store_up_to(logits + i, soft_cap == 0 ? d : d * cap_slope(x, soft_cap), V - i);
        }
        memset(logits + V, 0, sizeof *logits * (size_t)(Vp - V));
    }
}

static void cross_entropy(const CrossEntropy *op) { parallel_for(op->N, cross_entropy_rows, op); }
