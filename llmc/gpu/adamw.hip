// AdamW on fp32 master weights, with clipping and the rounding to bf16 in the same pass.
#include "elementwise.h"

namespace gpu {

template <class Real, bool ALIGNED>
KERNEL(ELEMENTWISE_THREADS)
adamw_kernel(AdamW op, int blocks) {
    if (!is_finite(*op.norm)) return;
    float clip = clip_factor(*op.norm, op.max_norm), unbias1 = 1 / op.correction1,
          unbias2 = 1 / op.correction2;
    for_each_place<ALIGNED>(op.count, blocks, [&](Place<ALIGNED> place) INLINE {
        Run grads = place.template load<float>(op.grads), master = place.template load<float>(op.master);
        Run m = place.template load<float>(op.m), v = place.template load<float>(op.v);
        UNROLLED(i, RUN) {
            float g = grads[i] * clip;
            m[i] = op.beta1 * m[i] + (1 - op.beta1) * g;
            v[i] = op.beta2 * v[i] + (1 - op.beta2) * g * g;
            float direction = m[i] * unbias1 * fast_reciprocal(fast_sqrt(v[i] * unbias2) + op.epsilon);
            master[i] -= op.learning_rate * (direction + op.weight_decay * master[i]);
        }
        place.template store<float>(op.m, m);
        place.template store<float>(op.v, v);
        store_weights<Real>(place, op.master, op.params, master);
    });
}

void adamw(const AdamW *op) {
    specialize(is_aligned(op->count, op->params, op->master, op->m, op->v, op->grads),
               [&](auto real, auto ALIGNED) {
                   launch_elementwise("adamw", adamw_kernel<decltype(real), ALIGNED>, op->count, *op);
               });
}

} // namespace gpu
