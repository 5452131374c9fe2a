// A layer's first GEMM: inp @ weight^T, with adapter, bias, residual, activation and gate fused.
#include "activation.h"
#include "matrix_vector.h"

namespace gpu {

template <class Element>
struct ForwardProduct : LinearForward {
    using Real = Element;
    static constexpr bool A_TRANSPOSED = false, B_TRANSPOSED = false, ADAPTED = true;
    Activator f;

    enum { BIAS, RESIDUAL, GATE };
    DEVICE Inputs<Real, 3> inputs() const { return {{{bias, true}, {residual}, {gate}}}; }
    unsigned epilogue() const { return which_exist(bias, residual, gate, activated); }

    template <bool ALIGNED>
    DEVICE void finish(Place<ALIGNED> place, int, int, Run run, const Pack<Real, RUN> *in) const {
        if (bias) run += unpack(in[BIAS]);
        if (residual) run += unpack(in[RESIDUAL]);
        place.template store<Real>(out, run);
        if (!activated) return;
        run = unpack(pack<Real>(run)); // as stored, so that recomputing it gives the same bits
        Run x = gate ? unpack(in[GATE]) : run;
        f.apply(x);
        if (gate) x *= run;
        place.template store<Real>(activated, x);
    }
};

void linear_forward(const LinearForward *op) {
    bool aligned = is_aligned(op->C, op->inp, op->weight, op->unpacked) &&
                   is_aligned(op->R, op->low, op->up) &&
                   is_aligned(op->OC, op->out, op->activated, op->bias, op->residual, op->gate);
    Gemm gemm = {op->inp, op->weight, op->N, op->OC, op->C, op->groups, op->scales, op->low, op->up, op->R};
    gemm.unpacked = op->unpacked;
    specialize(aligned, [&](auto real, auto ALIGNED) {
        using Product = ForwardProduct<decltype(real)>;
        auto multiply =
            aligned && is_matrix_vector(gemm) ? launch_matrix_vector<Product> : launch_gemm<ALIGNED, Product>;
        multiply("linear_forward", gemm, Product{*op, activator_of(op->activation)});
    });
}

} // namespace gpu
