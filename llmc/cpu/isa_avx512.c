// The kernels for AVX-512.
#include "avx512.h"

#define USE_KERNELS use_avx512_kernels
#include "kernels.h"
