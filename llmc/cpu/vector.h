// Loads, stores and lane operations on the instruction set's Vec.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// Sizes and offsets are all this wide, so that no product of two overflows.
typedef ptrdiff_t Index;

typedef int32_t Mask __attribute__((vector_size(sizeof(Vec))));
typedef uint32_t Bits __attribute__((vector_size(sizeof(Vec))));
typedef float UnalignedVec __attribute__((vector_size(sizeof(Vec)), aligned(4)));

enum { LINE_FLOATS = 16 }; // in a cache line

INLINE Index min(Index a, Index b) { return a < b ? a : b; }
INLINE Index max(Index a, Index b) { return a > b ? a : b; }
INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
INLINE Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

INLINE Vec broadcast(float x) { return x - (Vec){0}; }
INLINE Vec load(const float *from) { return (Vec)(*(const UnalignedVec *)from); }
INLINE void store(float *to, Vec x) { *(UnalignedVec *)to = (UnalignedVec)x; }

// Into the second-level cache. The address need not be valid.
INLINE void prefetch(const float *base, Index offset) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic past the tensor would be undefined
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)offset * sizeof(float)), 0, 2);
}

static __attribute__((noinline, cold)) Vec load_partial(const float *from, Index count) {
    Vec x = {0};
    for (Index i = 0; i < count; i++) x[i] = from[i];
    return x;
}

static __attribute__((noinline, cold)) void store_partial(float *to, Vec x, Index count) {
    for (Index i = 0; i < count; i++) to[i] = x[i];
}

// These touch no more than `count` floats. Lanes past them load as zero.
INLINE Vec load_up_to(const float *from, Index count) {
    return count >= LANES ? load(from) : load_partial(from, count);
}

INLINE void store_up_to(float *to, Vec x, Index count) {
    if (count >= LANES)
        store(to, x);
    else
        store_partial(to, x, count);
}

// Set in the first `count` lanes, which may be none or all.
INLINE Mask first_lanes(Index count) {
    Mask lane = {0};
    UNROLL for (int i = 0; i < LANES; i++) lane[i] = i;
    return lane < (int32_t)count;
}

INLINE Vec blend(Mask mask, Vec if_set, Vec otherwise) {
    return (Vec)((mask & (Mask)if_set) | (~mask & (Mask)otherwise));
}

// As load_up_to, with `filler` in place of the zeros.
INLINE Vec load_padded(const float *from, Index count, float filler) {
    if (__builtin_expect(count >= LANES, true)) return load(from);
    return blend(first_lanes(count), load_up_to(from, count), broadcast(filler));
}

INLINE float sum_lanes(Vec x) {
    Vec halves[2];
    UNROLL for (int width = LANES; width > 1; width /= 2) {
        interleave(x, x, halves);
        x = halves[0] + halves[1];
    }
    return x[0];
}

INLINE float max_lane(Vec x) {
    Vec halves[2];
    UNROLL for (int width = LANES; width > 1; width /= 2) {
        interleave(x, x, halves);
        x = maximum(halves[0], halves[1]);
    }
    return x[0];
}

// In a table of 16.
INLINE Vec look_up(const float *table, Bits indices) {
#ifdef LOOK_UP
    return LOOK_UP(table, indices);
#else
    Vec found = {0};
    UNROLL for (int i = 0; i < LANES; i++) found[i] = table[indices[i]];
    return found;
#endif
}

// A perfect shuffle rotates the bits of an element's index by one. log2(LANES) of them swap row and column.
INLINE void transpose(Vec rows[LANES]) {
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        Vec shuffled[LANES];
        UNROLL for (Index i = 0; i < LANES / 2; i++)
            interleave(rows[i], rows[i + LANES / 2], &shuffled[2 * i]);
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = shuffled[i];
    }
}

INLINE float dot(const float *a, const float *b, Index count) {
    Vec sum = {0};
    for (Index i = 0; i < count; i += LANES)
        sum += load_up_to(a + i, count - i) * load_up_to(b + i, count - i);
    return sum_lanes(sum);
}

// to = from, or to += from
INLINE void write_row(float *to, const float *from, Index count, bool accumulate) {
    for (Index i = 0; i < count; i += LANES) {
        Vec x = load_up_to(from + i, count - i);
        store_up_to(to + i, accumulate ? load_up_to(to + i, count - i) + x : x, count - i);
    }
}
