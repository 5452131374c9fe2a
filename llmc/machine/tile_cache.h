// The tuner's choices, kept in ~/.cache/llmhip/tiles.txt. Losing the file costs only a few slower steps, so
// no failure to read or write it is an error.
#pragma once

#include "gpu_info.h"

#ifdef __cplusplus
extern "C" {
#endif

// TILE_TUNED if this GPU has not timed the GEMM with this build of the kernels.
GemmTile tile_cache_find(const ActiveGpu *gpu, unsigned build, const char *gemm);
void tile_cache_add(const ActiveGpu *gpu, unsigned build, const char *gemm, GemmTile tile);

#ifdef __cplusplus
}
#endif
