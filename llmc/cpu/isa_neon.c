// The kernels for NEON on AArch64: 32 registers of 4 floats.
#include <arm_neon.h>

typedef float32x4_t Vec;
enum { LANES = 4, TILE_ROWS = 4, TILE_VECTORS = 4 };

static inline Vec maximum(Vec a, Vec b) { return vmaxq_f32(a, b); }
static inline Vec square_root(Vec x) { return vsqrtq_f32(x); }

static inline void interleave(Vec a, Vec b, Vec out[2]) {
    out[0] = vzip1q_f32(a, b);
    out[1] = vzip2q_f32(a, b);
}

#define USE_KERNELS use_neon_kernels
#include "kernels.h"
