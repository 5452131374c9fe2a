// Choosing the back end. A run never falls back to the CPU without saying so.
#pragma once

#include "ops.h"
#include "options.h"

const Backend *device_open(const Options *options);

// What this binary says when gpu_open finds nothing. Defined beside gpu_open.
extern const char *const no_gpu_reason;
