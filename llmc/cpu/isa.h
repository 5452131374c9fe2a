// The kernels, compiled once for each instruction set. Each function fills in a back end's operations.
#pragma once

#include "ops.h"

void use_portable_kernels(Backend *backend);
void use_avx2_kernels(Backend *backend);
void use_avx512_kernels(Backend *backend);
void use_neon_kernels(Backend *backend);
bool use_bf16_products(Backend *backend); // over those of AVX-512; false if the compiler was too old for them

// A sum over rows is cut into at most this many parts, whatever the number of threads, and the parts are
// added in order. Each has two rows of shared scratch, as wide as C or as the widest head.
enum { MAX_PARTS = 256 };
