// The size of the GPU back end's workspace. Plain C, since --plan answers for a card that is not there.
#pragma once

#include <stddef.h>

// Room for the sums of a wave of the largest tiles on the largest GPU, 304 of 256 x 256,
// and for 256 rows of other partial sums.
static inline size_t gpu_workspace_bytes(int C) {
    const size_t most = 304 << 16, channels = (size_t)C;
    size_t slices = 36 * channels * channels < most ? 36 * channels * channels : most, rows = 1024 * channels;
    return (slices > rows ? slices : rows) * sizeof(float);
}
