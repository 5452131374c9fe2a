// The element-wise parts of Muon. It uses the ordinary GEMM too, and llmc/optim/muon.c puts them together.
#include "elementwise.h"

namespace gpu {

template <bool ALIGNED>
KERNEL(ELEMENTWISE_THREADS)
momentum_kernel(Momentum op, int blocks) {
    if (!is_finite(*op.norm)) return;
    float clip = clip_factor(*op.norm, op.max_norm);
    for_each_place<ALIGNED>(op.count, blocks, [&](Place<ALIGNED> place) INLINE {
        Run grads = place.template load<float>(op.grads), m = place.template load<float>(op.m);
        UNROLLED(i, RUN) {
            float fresh = (1 - op.beta) * clip * grads[i];
            m[i] = op.beta * m[i] + fresh;
            grads[i] = op.beta * m[i] + fresh;
        }
        place.template store<float>(op.m, m);
        place.template store<float>(op.grads, grads);
    });
}

template <class Real, bool ALIGNED>
KERNEL(ELEMENTWISE_THREADS)
rescale_kernel(Rescale op, int blocks) {
    float factor = op.divisor ? op.factor / larger(*op.divisor, 1e-7f) : op.factor;
    if (op.scalar) factor *= float(*static_cast<const Real *>(op.scalar));
    for_each_place<ALIGNED>(size_t(op.rows) * op.cols, blocks, [&](Place<ALIGNED> place) INLINE {
        Run run = op.inp ? place.template load<Real>(op.inp) : place.template load<float>(op.inp_fp32);
        Run addend = op.addend ? place.template load<Real>(op.addend) : Run{};
        run *= factor;
        if (op.addend) run += addend;
        if (op.diagonal != 0) { // of a square matrix, which has fewer than 2^32 elements
            unsigned stride = op.cols + 1, first = unsigned(place.offset) % stride;
            UNROLLED(i, RUN)
                run[i] += (ALIGNED ? first + i == 0 || first + i == stride : (first + i) % stride == 0)
                              ? op.diagonal
                              : 0;
        }
        place.template store<Real>(op.out, run);
    });
}

template <class Real, bool ALIGNED>
KERNEL(ELEMENTWISE_THREADS)
descend_kernel(Descend op, int blocks) {
    if (!is_finite(*op.norm)) return;
    for_each_place<ALIGNED>(op.count, blocks, [&](Place<ALIGNED> place) INLINE {
        Run master = place.template load<float>(op.master),
            direction = place.template load<Real>(op.direction);
        UNROLLED(i, RUN) master[i] -= op.step_size * direction[i] + op.decay * master[i];
        store_weights<Real>(place, op.master, op.params, master);
    });
}

void momentum(const Momentum *op) {
    auto kernel = is_aligned(op->count, op->m, op->grads) ? momentum_kernel<true> : momentum_kernel<false>;
    launch_elementwise("momentum", kernel, op->count, *op);
}

void rescale(const Rescale *op) {
    specialize(is_aligned(op->cols, op->out, op->inp, op->inp_fp32, op->addend),
               [&](auto real, auto ALIGNED) {
                   launch_elementwise("rescale", rescale_kernel<decltype(real), ALIGNED>,
                                      size_t(op->rows) * op->cols, *op);
               });
}

void descend(const Descend *op) {
    specialize(is_aligned(op->count, op->params, op->master, op->direction), [&](auto real, auto ALIGNED) {
        launch_elementwise("descend", descend_kernel<decltype(real), ALIGNED>, op->count, *op);
    });
}

} // namespace gpu
