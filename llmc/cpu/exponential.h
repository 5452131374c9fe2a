// The exponential, a vector at a time.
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
