// The soft cap on scores and logits: limit * tanh(x / limit).
#pragma once

#include "exponential.h"

// Most values are far below the limit, where the exponential form cancels. Cephes' polynomial takes those.
INLINE Vec hyperbolic_tangent(Vec x) {
    Vec z = x * x;
    Vec near =
        x + x * z *
                (-0.333332819f +
                 z * (0.133314422f + z * (-0.0537397156f + z * (0.0206390888f + z * -0.00570498873f))));
    Vec far = 2 / (1 + power_of_two(-maximum(broadcast(-127), 2 * LOG2_E * x))) - 1;
    return blend(z < 0.625f * 0.625f, near, far);
}

INLINE Vec cap(Vec x, float limit) { return limit * hyperbolic_tangent(x * (1 / limit)); }

// The cap's derivative, from its result. It is 0 where that has been masked to minus infinity.
INLINE Vec cap_slope(Vec capped, float limit) {
    Vec tangent = capped * (1 / limit);
    return maximum((Vec){0}, 1 - tangent * tangent);
}
