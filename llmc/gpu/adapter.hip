// The thin GEMMs of a LoRA adapter. Reading the layer's input or its gradient bounds them.
#include "matrix_vector.h"

namespace gpu {

template <class Element, bool TRANSPOSED>
struct LowProduct {
    using Real = Element;
    static constexpr bool A_TRANSPOSED = false, B_TRANSPOSED = TRANSPOSED, ADAPTED = false;
    void *low;
    float scale;

    DEVICE Inputs<Real, 1> inputs() const { return {}; }

    template <bool ALIGNED>
    DEVICE void finish(Place<ALIGNED> place, int, int, Run run, const Pack<Real, RUN> *) const {
        run *= scale;
        place.template store<Real>(low, run);
    }
};

template <class Element>
struct UpGradientProduct : AdapterBackward {
    using Real = Element;
    static constexpr bool A_TRANSPOSED = true, B_TRANSPOSED = true, ADAPTED = false;

    DEVICE Inputs<float, 1> inputs() const { return {{{accumulate ? dup : nullptr}}}; }

    template <bool ALIGNED>
    DEVICE void finish(Place<ALIGNED> place, int row, int col, Run run,
                       const Pack<float, RUN> *earlier) const {
        if (accumulate) run += unpack(*earlier);
        int within = groups.starts ? col : col - rank * ((row >= second) + (row >= third));
        UNROLLED(i, RUN) run[i] = within + i >= 0 && within + i < rank ? run[i] : 0;
        place.template store<float>(dup, run);
    }
};

void adapter_forward(const AdapterForward *op) {
    bool aligned = is_aligned(op->C, op->inp, op->down, op->low);
    Gemm gemm = {op->inp, op->down, op->N, op->R, op->C, op->groups};
    specialize(aligned, [&](auto real, auto ALIGNED) {
        using Product = LowProduct<decltype(real), false>;
        auto multiply = aligned && is_matrix_vector(gemm) ? launch_matrix_vector<Product>
                                                          : launch_thin_gemm<ALIGNED, Product>;
        multiply("adapter_forward", gemm, Product{op->low, op->scale});
    });
}

void adapter_backward(const AdapterBackward *op) {
    specialize(is_aligned(op->OC, op->dout, op->up, op->low, op->dlow, op->dup),
               [&](auto real, auto ALIGNED) {
                   launch_thin_gemm<ALIGNED>("adapter_low_gradient",
                                             {op->dout, op->up, op->N, op->R, op->OC, op->groups},
                                             LowProduct<decltype(real), true>{op->dlow, op->scale});
                   launch_thin_gemm<ALIGNED>("adapter_up_gradient",
                                             {op->dout, op->low, op->OC, op->R, op->N, op->groups},
                                             UpGradientProduct<decltype(real)>{*op});
               });
    if (!op->accumulate) clear_idle_experts(op->dup, size_t(op->OC) * op->R, op->groups);
}

} // namespace gpu
