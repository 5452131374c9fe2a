// What the optimizers' kernels share: a walk over a flat array, clipping, and master weights.
#pragma once

#include "launch.h"

namespace gpu {

constexpr int ELEMENTWISE_THREADS = 256;

template <bool ALIGNED>
DEVICE Place<ALIGNED> place_in_array(size_t index, size_t count) {
    Place<ALIGNED> place(0, 0, int(min<size_t>(count - index, RUN)));
    place.offset = index;
    return place;
}

// Calls body(place) for the thread's share of the Runs in an array of `count` elements.
template <bool ALIGNED, class Body>
DEVICE void for_each_place(size_t count, int blocks, Body body) {
    size_t first = (size_t(block_index()) * ELEMENTWISE_THREADS + thread_index()) * RUN;
    for (size_t index = first; index < count; index += size_t(blocks) * ELEMENTWISE_THREADS * RUN)
        body(place_in_array<ALIGNED>(index, count));
}

inline int elementwise_blocks(size_t count, int most) {
    return int(min<size_t>(ceil_div(count, ELEMENTWISE_THREADS * RUN), most));
}

template <class Op>
void launch_elementwise(const char *name, void (*kernel)(Op, int), size_t count, const Op &op) {
    int blocks = elementwise_blocks(count, 1 << 16);
    launch(name, kernel, blocks, ELEMENTWISE_THREADS, op, blocks);
}

DEVICE bool is_finite(float norm) { return norm < __builtin_huge_valf(); }
DEVICE float clip_factor(float norm, float max_norm) { return norm > max_norm ? max_norm / norm : 1; }

template <class Real, bool ALIGNED>
DEVICE void store_weights(Place<ALIGNED> place, float *master, void *params, Run run) {
    place.template store<float>(master, run);
    if constexpr (!std::is_same_v<Real, float>) place.template store<Real>(params, run);
}

} // namespace gpu
