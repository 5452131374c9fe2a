// A layer's second product: dout @ weight, with the way back through a GELU fused.
#include "gelu.h"
#include "gemm.h"

namespace gpu {

template <class Element>
struct InputGradientProduct : LinearBackwardInput {
    using Real = Element;
    static constexpr bool A_TRANSPOSED = false, B_TRANSPOSED = true;

    template <bool ALIGNED>
    DEVICE void finish(Place<ALIGNED> place, int, Run run) const {
        if (pre_gelu) {
            Run x = place.template load<Real>(pre_gelu);
            UNROLLED(i, RUN) {
                float gate = gelu_gate(x[i]);
                run[i] *= gelu_slope(x[i], gate);
                x[i] *= gate;
            }
            if (gelu) place.template store<Real>(gelu, x);
        }
        place.template store<Real>(dinp, run);
    }
};

void linear_backward_input(const LinearBackwardInput *op) {
    bool aligned =
        is_aligned(op->OC, op->dout) && is_aligned(op->C, op->weight, op->dinp, op->gelu, op->pre_gelu);
    specialize(aligned, [&](auto real, auto ALIGNED) {
        launch_gemm<ALIGNED>("linear_backward_input", {op->dout, op->weight, op->N, op->C, op->OC},
                             InputGradientProduct<decltype(real)>{*op});
    });
}

} // namespace gpu
