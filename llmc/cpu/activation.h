// Activations, gates and their gradients, as a pass of their own. In a GEMM's epilogue they would walk
// down the columns of several tensors, which costs more than reading the output again in order.
#pragma once

#include "exponential.h"
#include "ops.h"
#include "pool.h"

// An activation is x sigmoid(linear x + cubic x^3), since (1 + tanh(u)) / 2 = sigmoid(2 u). Exact GELU has a
// longer polynomial.
typedef struct {
    float exponent[2], slope[2]; // in x^2: that argument over x, in base 2, and its derivative
    bool is_exact_gelu;
} Curve;

#define CURVE(linear, cubic)                                                                                 \
    {                                                                                                        \
        .exponent = {LOG2_E * (linear), LOG2_E * (cubic)}, .slope = { linear, 3 * (cubic) }                  \
    }

static Curve curve_of(int activation) {
    const float gelu = 1.59576912f; // 2 sqrt(2 / pi)
    if (activation == ACTIVATION_EXACT_GELU) return (Curve){.is_exact_gelu = true};
    return activation == ACTIVATION_SILU ? (Curve)CURVE(1, 0) : (Curve)CURVE(gelu, gelu * 0.044715f);
}

INLINE Vec exact_gelu_exponent(Vec square) {
    const float terms[] = EXACT_GELU_TERMS;
    enum { LAST = sizeof terms / sizeof *terms - 1 };
    Vec sum = broadcast(LOG2_E * terms[LAST]);
    UNROLL for (int i = LAST - 1; i >= 0; i--) sum = sum * square + LOG2_E * terms[i];
    return sum;
}

INLINE Vec sigmoid_at(Curve f, Vec x) {
    Vec exponent =
        x * (f.is_exact_gelu ? exact_gelu_exponent(x * x) : f.exponent[0] + f.exponent[1] * (x * x));
    return 1 / (1 + power_of_two(-maximum(broadcast(-127), exponent)));
}

// The derivative of x * sigmoid_at(x).
INLINE Vec slope_at(Curve f, Vec x, Vec sigmoid) {
    const float peak = 0.398942280f; // of the normal density
    if (f.is_exact_gelu) return sigmoid + peak * x * power_of_two(-LOG2_E / 2 * x * x);
    return sigmoid + sigmoid * (1 - sigmoid) * x * (f.slope[0] + f.slope[1] * (x * x));
}

typedef struct {
    Curve f;
    const Real *pre, *gate; // the gate may be NULL
    Real *out;              // set to f(pre), or f(gate) * pre; or NULL
    Real *gradient;         // of out, which becomes that of pre; or NULL
    Real *dgate;            // if there are a gate and a gradient
    Index count;
} ActivationPass;

enum { ACTIVATION_CHUNK = 4096, ACTIVATION_AHEAD = 1024 }; // elements

INLINE Vec load_ahead(const Real *tensor, Index i, Index end) {
    prefetch(tensor, i + ACTIVATION_AHEAD);
    return load_up_to(tensor + i, end - i);
}

INLINE void store_ahead(Real *tensor, Index i, Index end, Vec x) {
    prefetch(tensor, i + ACTIVATION_AHEAD);
    store_up_to(tensor + i, x, end - i);
}

INLINE void activate_plain(ActivationPass op, Index i, Index end) {
    Vec x = load_ahead(op.pre, i, end), sigmoid = sigmoid_at(op.f, x);
    if (op.out) store_ahead(op.out, i, end, x * sigmoid);
    if (op.gradient)
        store_ahead(op.gradient, i, end, load_up_to(op.gradient + i, end - i) * slope_at(op.f, x, sigmoid));
}

INLINE void activate_gated(ActivationPass op, Index i, Index end) {
    Vec pre = load_ahead(op.pre, i, end), gate = load_ahead(op.gate, i, end);
    Vec sigmoid = sigmoid_at(op.f, gate), opening = gate * sigmoid;
    if (op.out) store_ahead(op.out, i, end, opening * pre);
    if (!op.gradient) return;
    Vec d = load_up_to(op.gradient + i, end - i);
    store_ahead(op.gradient, i, end, d * opening);
    store_ahead(op.dgate, i, end, d * pre * slope_at(op.f, gate, sigmoid));
}

static void activate_chunks(const void *context, int begin, int end) {
    const ActivationPass op = *(const ActivationPass *)context; // a copy, which the stores cannot alias
    Index first = (Index)begin * ACTIVATION_CHUNK, stop = min((Index)end * ACTIVATION_CHUNK, op.count);
    if (op.gate)
        for (Index i = first; i < stop; i += LANES) activate_gated(op, i, stop);
    else
        for (Index i = first; i < stop; i += LANES) activate_plain(op, i, stop);
}

static void run_activation(const ActivationPass *op) {
    parallel_for((int)ceil_div(op->count, ACTIVATION_CHUNK), activate_chunks, op);
}
