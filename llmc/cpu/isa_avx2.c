// The kernels for AVX2 with FMA: 16 registers of 8 floats.
#include <immintrin.h>

typedef float Vec __attribute__((vector_size(32)));
enum { LANES = 8, TILE_ROWS = 4, TILE_VECTORS = 3 };

static inline Vec maximum(Vec a, Vec b) { return _mm256_max_ps(a, b); }
static inline Vec square_root(Vec x) { return _mm256_sqrt_ps(x); }

static inline void interleave(Vec a, Vec b, Vec out[2]) {
    Vec low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    out[0] = _mm256_permute2f128_ps(low, high, 0x20);
    out[1] = _mm256_permute2f128_ps(low, high, 0x31);
}

#define LOOK_UP(table, indices)                                                                              \
    _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)(indices)),                   \
                     _mm256_permutevar8x32_ps(_mm256_loadu_ps((table) + 8), (__m256i)(indices)),             \
                     (__m256)((indices) << 28))

#define USE_KERNELS use_avx2_kernels
#include "kernels.h"
