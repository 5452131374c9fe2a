// A layer's second GEMM: dout @ weight, with an adapter and the way back through a gated activation fused.
#include "activation.h"
#include "gemm.h"

namespace gpu {

template <class Element>
struct InputGradientProduct : LinearBackwardInput {
    using Real = Element;
    static constexpr bool A_TRANSPOSED = false, B_TRANSPOSED = true, ADAPTED = true;
    Activator f;

    enum { ARGUMENT, OTHER }; // of f; and what f's result multiplied, or the addend
    DEVICE Inputs<Real, 2> inputs() const { return {{{gate ? gate : pre}, {gate ? pre : addend}}}; }
    unsigned epilogue() const { return which_exist(addend, pre, gate, activated); }

    template <bool ALIGNED>
    DEVICE void finish(Place<ALIGNED> place, int, int, Run run, const Pack<Real, RUN> *in) const {
        if (pre) {
            Run x = unpack(in[ARGUMENT]), dx = run;
            f.apply(x, dx);
            if (gate) {
                Run gated = unpack(in[OTHER]);
                run *= x, dx *= gated, x *= gated;
                place.template store<Real>(dgate, dx);
            } else {
                run = dx;
            }
            if (activated) place.template store<Real>(activated, x);
        } else if (addend) {
            run += unpack(in[OTHER]);
        }
        place.template store<Real>(dinp, run);
    }
};

void linear_backward_input(const LinearBackwardInput *op) {
    bool aligned = is_aligned(op->OC, op->dout) && is_aligned(op->R, op->dlow, op->down) &&
                   is_aligned(op->C, op->weight, op->unpacked) &&
                   is_aligned(op->C, op->dinp, op->dgate, op->activated, op->addend, op->pre, op->gate);
    Gemm gemm = {op->dout,   op->weight, op->N,    op->C,    op->OC,
                 op->groups, op->scales, op->dlow, op->down, op->R};
    gemm.unpacked = op->unpacked;
    specialize(aligned, [&](auto real, auto ALIGNED) {
        launch_gemm<ALIGNED>("linear_backward_input", gemm,
                             InputGradientProduct<decltype(real)>{*op, activator_of(op->activation)});
    });
}

} // namespace gpu
