// The scan for one token, as when generating: the recurrence as ops.h writes it, in place on the state.
#pragma once

#include <math.h>

#include "ops.h"
#include "vector.h"

static float logistic(float x) { return 1 / (1 + expf(-x)); }
static float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

enum { STRIP_VECTORS = 4, STRIP_VALUES = STRIP_VECTORS * LANES }; // of a head, which stay in registers

// For `count` of a head's values from j on.
INLINE void scan_strip(const ScanForward *op, Index head, float step, float decay, Index j, Index count) {
    const Scan *s = &op->scan;
    Index K = s->K, V = s->V, qk = head / (s->H / s->G) * K;
    float *S = op->state + head * K * V + j;
    Vec v[STRIP_VECTORS], u[STRIP_VECTORS], recalled[STRIP_VECTORS] = {0}, out[STRIP_VECTORS] = {0};
    for (Index i = 0; i < K && s->beta; i++) {
        UNROLL for (Index n = 0; n < STRIP_VECTORS; n++) recalled[n] +=
            get(s->k, qk + i) * load_up_to(S + i * V + n * LANES, count - n * LANES);
    }
    float factor = s->key_scale * (s->beta ? logistic(get(s->beta, head)) : step);
    UNROLL for (Index n = 0; n < STRIP_VECTORS; n++) {
        v[n] = load_up_to((const Real *)s->v + head * V + j + n * LANES, count - n * LANES);
        u[n] = factor * (v[n] - decay * s->key_scale * recalled[n]);
    }
    for (Index i = 0; i < K; i++) {
        float key = get(s->k, qk + i), query = get(s->q, qk + i);
        UNROLL for (Index n = 0; n < STRIP_VECTORS; n++) {
            Vec row = decay * load_up_to(S + i * V + n * LANES, count - n * LANES) + key * u[n];
            store_up_to(S + i * V + n * LANES, row, count - n * LANES);
            out[n] += query * row;
        }
    }
    UNROLL for (Index n = 0; n < STRIP_VECTORS; n++)
        store_up_to((Real *)op->out + head * V + j + n * LANES,
                    s->query_scale * out[n] + (s->skip ? get(s->skip, head) : 0) * v[n], count - n * LANES);
}

// An item is a head.
static void scan_token(const void *context, int begin, int end) {
    const ScanForward op = *(const ScanForward *)context; // a copy, which the stores cannot alias
    const Scan *s = &op.scan;
    Index size = (Index)s->K * s->V;
    if (!*s->positions) memset(op.state + begin * size, 0, sizeof(float) * (size_t)((end - begin) * size));
    for (Index head = begin; head < end; head++) {
        float step = softplus(get(s->dt, head) + get(s->step_bias, head));
        float decay = expf(-expf(get(s->log_rate, head)) * step);
        Index j = 0;
        for (; j + STRIP_VALUES <= s->V; j += STRIP_VALUES)
            scan_strip(&op, head, step, decay, j, STRIP_VALUES);
        if (j < s->V) scan_strip(&op, head, step, decay, j, s->V - j);
    }
}
