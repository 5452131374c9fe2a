// GELU in its tanh form, as x * sigmoid(2u) with u = sqrt(2 / pi) * (x + 0.044715 x^3): one exp2, no tanh.
#pragma once

#include "kernel.h"

namespace gpu {

constexpr float GELU_LINEAR = 2 * 0.797884561f, GELU_CUBIC = GELU_LINEAR * 0.044715f;

DEVICE float gelu_gate(float x) {
    return fast_reciprocal(1 + fast_exp2(x * (-LOG2_E * GELU_LINEAR - LOG2_E * GELU_CUBIC * x * x)));
}

DEVICE float gelu_slope(float x, float gate) {
    return gate + x * gate * (1 - gate) * (GELU_LINEAR + 3 * GELU_CUBIC * x * x);
}

} // namespace gpu
