// Decides which GPU to use, or says why none can be. gpu_open calls these in order, and each may exit.
#pragma once

#include "gpu_info.h"

#ifdef __cplusplus
extern "C" {
#endif

// One of several ranks takes the nth GPU that is worth using, n being its number on this machine.
void preflight_as_local_rank(int local_rank);

// Before the runtime starts, while it can still be told what to look at. Returns what `index` has become.
int preflight_prepare(const GpuRuntime *runtime, int index);

// The runtime gave `error` and no GPU. Returns only if the machine really has none.
void preflight_explain_absence(const GpuRuntime *runtime, int error, const char *error_name);

// Returns `index`, or if that is -1 the best of the runtime's GPUs, or this rank's.
int preflight_choose(const GpuRuntime *runtime, const GpuInfo *gpus, int count, int index);

// Warns, once, if other programs hold much of a GPU's memory, or what an allocation of `wanted` bytes lacks.
void preflight_check_memory(const GpuInfo *info, size_t free_bytes, size_t wanted);

#ifdef __cplusplus
}
#endif
