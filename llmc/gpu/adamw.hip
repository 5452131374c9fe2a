// AdamW on fp32 master weights, with clipping and the rounding to bf16 in the same pass.
#include "elementwise.h"

namespace gpu {

// Brings the moments of a Run up to date, and updates its weights.
template <class Real, bool ALIGNED, class Op>
DEVICE void update(const Op &op, float norm, Place<ALIGNED> place, Run &m, Run &v) {
    float clip = clip_factor(norm, op.max_norm), unbias1 = 1 / op.correction1, unbias2 = 1 / op.correction2;
    Run grads = place.template load<float>(op.grads), master = place.template load<float>(op.master);
    UNROLLED(i, RUN) {
        float g = grads[i] * clip;
        m[i] = op.beta1 * m[i] + (1 - op.beta1) * g;
        v[i] = op.beta2 * v[i] + (1 - op.beta2) * g * g;
        float direction = m[i] * unbias1 * fast_reciprocal(fast_sqrt(v[i] * unbias2) + op.epsilon);
        master[i] -= op.learning_rate * (direction + op.weight_decay * master[i]);
    }
    store_weights<Real>(place, op.master, op.params, master);
}

template <class Real, bool ALIGNED>
KERNEL(ELEMENTWISE_THREADS)
adamw_kernel(AdamW op, int blocks) {
    float norm = *op.norm;
    if (!is_finite(norm)) return;
    for_each_place<ALIGNED>(op.count, blocks, [&](Place<ALIGNED> place) INLINE {
        Run m = place.template load<float>(op.m), v = place.template load<float>(op.v);
        update<Real>(op, norm, place, m, v);
        place.template store<float>(op.m, m);
        place.template store<float>(op.v, v);
    });
}

void adamw(const AdamW *op) {
    specialize(is_aligned(op->count, op->params, op->master, op->m, op->v, op->grads),
               [&](auto real, auto ALIGNED) {
                   launch_elementwise("adamw", adamw_kernel<decltype(real), ALIGNED>, op->count, *op);
               });
}

// ---- With moments of 8 bits. The lanes of a team hold one MomentBlock, a Run each.

constexpr int TEAM = MOMENT_BLOCK / RUN;
static_assert(WAVE % TEAM == 0);

// Only the first `count` codes are read, and the other moments are zeros.
DEVICE void decode_moments(const MomentBlock &block, int first, int count, Run &m, Run &v) {
    auto m_codes = memory_load<uint64_t>(block.m + first), v_codes = memory_load<uint64_t>(block.v + first);
    float m_scale = memory_load<float>(&block.m_scale), v_scale = memory_load<float>(&block.v_scale);
    UNROLLED(i, RUN) {
        float m_root = int8_t(m_codes >> 8 * i) * (1.0f / 127),
              v_root = uint8_t(v_codes >> 8 * i) * (1.0f / 255);
        m[i] = i < count ? m_scale * (m_root * __builtin_fabsf(m_root)) : 0;
        v[i] = i < count ? v_scale * (v_root * v_root * (v_root * v_root)) : 0;
    }
}

DEVICE float scale_of_block(Run run) {
    float largest = 0;
    UNROLLED(i, RUN) largest = larger(largest, __builtin_fabsf(run[i]));
    largest = reduce_lanes<TEAM, 1>(largest, Largest());
    return largest < LEAST_MOMENT_SCALE ? 0 : largest;
}

DEVICE int round_by_chance(float level, uint8_t byte) { return int(level + (byte + 0.5f) * (1.0f / 256)); }

DEVICE void encode_moments(MomentBlock &block, int first, Run m, Run v, float m_scale, float v_scale,
                           uint32_t dice) {
    float per_m = m_scale ? fast_reciprocal(m_scale) : 0, per_v = v_scale ? fast_reciprocal(v_scale) : 0;
    uint64_t m_codes = 0, v_codes = 0;
    UNROLLED(i, RUN) {
        uint32_t x = (dice + i) * 0x9e3779b1;
        x = (x ^ x >> 15) * 0x85ebca77;
        int m_code = round_by_chance(127 * fast_sqrt(__builtin_fabsf(m[i]) * per_m), x >> 24);
        int v_code =
            round_by_chance(larger(255 * fast_sqrt(fast_sqrt(v[i] * per_v)), v_scale ? 1 : 0), x >> 16);
        m_codes |= uint64_t(uint8_t(m[i] < 0 ? -m_code : m_code)) << 8 * i;
        v_codes |= uint64_t(v_code) << 8 * i;
    }
    memory_store(block.m + first, m_codes);
    memory_store(block.v + first, v_codes);
    if (first == 0) block.m_scale = m_scale, block.v_scale = v_scale;
}

// Lanes past the end hold zeros, and still join in the search for the scales.
template <class Real, bool ALIGNED>
KERNEL(ELEMENTWISE_THREADS)
adamw8_kernel(AdamW8 op) {
    float norm = *op.norm;
    if (!is_finite(norm)) return;
    size_t index = (size_t(block_index()) * ELEMENTWISE_THREADS + thread_index()) * RUN;
    int first = index % MOMENT_BLOCK;
    Run m = {}, v = {};
    if (index < op.count) {
        Place<ALIGNED> place = place_in_array<ALIGNED>(index, op.count);
        decode_moments(op.moments[index / MOMENT_BLOCK], first, ALIGNED ? RUN : place.count, m, v);
        update<Real>(op, norm, place, m, v);
    }
    float m_scale = scale_of_block(m), v_scale = scale_of_block(v);
    if (index < op.count)
        encode_moments(op.moments[index / MOMENT_BLOCK], first, m, v, m_scale, v_scale,
                       uint32_t(op.dice + index));
}

void adamw8(const AdamW8 *op) {
    specialize(is_aligned(op->count, op->params, op->master, op->grads), [&](auto real, auto ALIGNED) {
        launch("adamw8", adamw8_kernel<decltype(real), ALIGNED>,
               ceil_div(op->count, ELEMENTWISE_THREADS * RUN), ELEMENTWISE_THREADS, *op);
    });
}

} // namespace gpu
