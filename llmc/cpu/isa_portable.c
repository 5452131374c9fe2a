// The kernels for any CPU, in the compiler's generic vectors. The tile fits 16 registers without FMA.
#include <math.h>

typedef float Vec __attribute__((vector_size(16)));
enum { LANES = 4, TILE_ROWS = 4, TILE_VECTORS = 2 };

static inline Vec maximum(Vec a, Vec b) {
    __typeof__(a > b) greater = a > b;
    return (Vec)((greater & (__typeof__(greater))a) | (~greater & (__typeof__(greater))b));
}

static inline Vec square_root(Vec x) { return (Vec){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])}; }

static inline void interleave(Vec a, Vec b, Vec out[2]) {
    out[0] = (Vec){a[0], b[0], a[1], b[1]};
    out[1] = (Vec){a[2], b[2], a[3], b[3]};
}

#define USE_KERNELS use_portable_kernels
#include "kernels.h"
