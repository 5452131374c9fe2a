// The activations, as x * sigmoid(a polynomial in x): one exp2, and no tanh or erf. For SiLU and GELU's tanh
// form that is linear x + cubic x^3, with no branch between them.
#pragma once

#include "../ops.h"
#include "kernel.h"

namespace gpu {

struct Curve {
    float exponent[2], derivative[2]; // in x^2: the argument over x, in base 2, and its derivative

    constexpr Curve(float linear, float cubic)
        : exponent{LOG2_E * linear, LOG2_E * cubic}, derivative{linear, 3 * cubic} {}

    DEVICE float sigmoid(float x) const {
        return fast_reciprocal(1 + fast_exp2(x * (-exponent[0] - exponent[1] * x * x)));
    }

    // Of x * sigmoid(x).
    DEVICE float slope(float x, float sigmoid) const {
        return sigmoid + x * sigmoid * (1 - sigmoid) * (derivative[0] + derivative[1] * x * x);
    }
};

constexpr Curve silu_curve() { return Curve(1, 0); }

// Any Activation, a Run at a time, so that exact GELU costs the others one uniform branch.
struct Activator {
    Curve curve;
    // Just one is set. An else would keep a Run's inputs beside its results, and spill.
    bool is_curve, is_exact_gelu;

    DEVICE static float normal_distribution(float x) {
        constexpr float TERMS[] = EXACT_GELU_TERMS;
        constexpr int LAST = sizeof TERMS / sizeof *TERMS - 1;
        float exponent = -LOG2_E * TERMS[LAST];
        UNROLLED(i, LAST) exponent = exponent * (x * x) - LOG2_E * TERMS[LAST - 1 - i];
        return fast_reciprocal(1 + fast_exp2(x * exponent));
    }

    // x becomes f(x), and dx is multiplied by the slope there.
    DEVICE void apply(Run &x, Run &dx) const {
        if (is_exact_gelu) {
            constexpr float PEAK = 0.398942280f; // of the normal density
            UNROLLED(i, RUN) {
                float sigmoid = normal_distribution(x[i]);
                dx[i] *= sigmoid + PEAK * x[i] * fast_exp2(-LOG2_E / 2 * (x[i] * x[i]));
                x[i] *= sigmoid;
            }
        }
        if (is_curve) {
            UNROLLED(i, RUN) {
                float sigmoid = curve.sigmoid(x[i]);
                dx[i] *= curve.slope(x[i], sigmoid);
                x[i] *= sigmoid;
            }
        }
    }

    DEVICE void apply(Run &x) const {
        Run unused = {};
        apply(x, unused);
    }
};

// GELU's (1 + tanh(u)) / 2 is sigmoid(2u), with u = sqrt(2 / pi) * (x + 0.044715 x^3).
inline Activator activator_of(int activation) {
    constexpr float GELU = 2 * 0.797884561f;
    return {activation == ACTIVATION_SILU ? silu_curve() : Curve(GELU, GELU * 0.044715f),
            activation != ACTIVATION_EXACT_GELU, activation == ACTIVATION_EXACT_GELU};
}

} // namespace gpu
