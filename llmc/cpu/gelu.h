// GELU and its gradient, as a pass of their own. In a product's epilogue they would walk down the columns of
// three tensors, which costs more than reading the output again in order.
#pragma once

#include "exponential.h"
#include "pool.h"

// GELU(x) = x (1 + tanh(u)) / 2 = x sigmoid(2 u), where 2 u = GELU_LINEAR x + GELU_CUBIC x^3.
static const float GELU_LINEAR = 1.59576912f; // 2 sqrt(2 / pi)
static const float GELU_CUBIC = 1.59576912f * 0.044715f;

INLINE Vec gelu_gate(Vec x) {
    Vec exponent = x * (LOG2_E * GELU_LINEAR + LOG2_E * GELU_CUBIC * (x * x));
    return 1 / (1 + power_of_two(-maximum(broadcast(-127), exponent)));
}

// The derivative of x * gelu_gate(x).
INLINE Vec gelu_slope(Vec x, Vec gate) {
    return gate + gate * (1 - gate) * x * (GELU_LINEAR + 3 * GELU_CUBIC * (x * x));
}

typedef struct {
    const float *inp;
    float *out;      // set to GELU(inp); or NULL
    float *gradient; // multiplied by the slope of GELU at inp; or NULL
    Index count;
} Gelu;

enum { GELU_CHUNK = 4096, GELU_AHEAD = 1024 }; // floats

static void gelu_chunks(const void *context, int begin, int end) {
    const Gelu op = *(const Gelu *)context; // a copy, which the stores cannot alias
    Index stop = min((Index)end * GELU_CHUNK, op.count);
    for (Index i = (Index)begin * GELU_CHUNK; i < stop; i += LANES) {
        Index left = stop - i;
        prefetch(op.inp, i + GELU_AHEAD);
        Vec x = load_up_to(op.inp + i, left), gate = gelu_gate(x);
        if (op.out) {
            prefetch(op.out, i + GELU_AHEAD);
            store_up_to(op.out + i, x * gate, left);
        }
        if (op.gradient) {
            prefetch(op.gradient, i + GELU_AHEAD);
            store_up_to(op.gradient + i, load_up_to(op.gradient + i, left) * gelu_slope(x, gate), left);
        }
    }
}

static void gelu(const Gelu *op) { parallel_for((int)ceil_div(op->count, GELU_CHUNK), gelu_chunks, op); }
