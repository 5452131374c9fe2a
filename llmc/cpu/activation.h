// The exponential and GELU, a vector at a time.
#pragma once

#include "vector.h"

static const float LOG2_E = 1.44269504f;

// 2^x for x up to 127, within 2e-7 of its value. Zero from -127 down; NaN for NaN.
INLINE Vec power_of_two(Vec x) {
    const float rounder = 0x1.8p23f + 127; // adding it leaves round(x) + 127 in the lowest bits
    x = maximum(broadcast(-127), x);
    Vec rounded = x + rounder;
    Vec f = x - (rounded - rounder);
    // The minimax polynomial for 2^f on [-1/2, 1/2].
    Vec p = 1 + f * (0.693146978f +
                     f * (0.240222421f + f * (0.0555073374f + f * (0.00967151281f + f * 0.00132647272f))));
    return p * (Vec)((Bits)rounded << 23);
}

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
