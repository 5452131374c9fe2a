// Rounding weights to NF4, as bitsandbytes does. ops.h has the format.
#pragma once

#include "../ops.h"

static inline size_t nf4_code_bytes(size_t count) { return (count + 1) / 2; }
static inline size_t nf4_scale_bytes(size_t count) {
    return (count + NF4_BLOCK - 1) / NF4_BLOCK * sizeof(float);
}

void nf4_encode(uint8_t *codes, float *scales, const float *values, size_t count);
