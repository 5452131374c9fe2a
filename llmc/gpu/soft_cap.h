// The soft cap on scores and logits: limit * tanh(x / limit).
#pragma once

#include "kernel.h"

namespace gpu {

// Most values are far below the limit, where the exponential form cancels. Cephes' polynomial takes those.
DEVICE float hyperbolic_tangent(float x) {
    float z = x * x;
    float series =
        -0.333332819f + z * (0.133314422f + z * (-0.0537397156f + z * (0.0206390888f + z * -0.00570498873f)));
    // Anchored, so that choosing one is a select and not a branch for each element.
    float near = anchored(x + x * z * series);
    float far = anchored(1 - 2 * fast_reciprocal(1 + fast_exp2(2 * LOG2_E * x)));
    return z < 0.625f * 0.625f ? near : far;
}

struct SoftCap {
    float limit, inverse;

    DEVICE explicit SoftCap(float limit) : limit(limit), inverse(fast_reciprocal(limit)) {}
    DEVICE float operator()(float x) const { return limit * hyperbolic_tangent(x * inverse); }

    // The derivative, from the result.
    DEVICE float slope(float capped) const { return 1 - (capped * inverse) * (capped * inverse); }
};

} // namespace gpu
