// A gated activation whose input is not a GEMM's output, and so cannot be part of an epilogue.
#include "activation.h"
#include "elementwise.h"

namespace gpu {

struct ActivateWith : Activate {
    Activator f;
};

template <class Real, bool ALIGNED>
KERNEL(ELEMENTWISE_THREADS)
activate_kernel(ActivateWith op, int blocks) {
    for_each_place<ALIGNED>(size_t(op.N) * op.C, blocks, [&](Place<ALIGNED> place) INLINE {
        Run x = place.template load<Real>(op.gate), inp = place.template load<Real>(op.inp);
        op.f.apply(x);
        x *= inp;
        place.template store<Real>(op.out, x);
    });
}

void activate(const Activate *op) {
    size_t count = size_t(op->N) * op->C;
    specialize(is_aligned(count, op->out, op->gate, op->inp), [&](auto real, auto ALIGNED) {
        launch_elementwise("activate", activate_kernel<decltype(real), ALIGNED>, count,
                           ActivateWith{*op, activator_of(op->activation)});
    });
}

} // namespace gpu
