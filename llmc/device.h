// Choosing the back end. A run never falls back to the CPU without saying so, and never starts on a GPU that
// multiplies wrongly.
#pragma once

#include "ops.h"
#include "options.h"

const Backend *device_open(const Options *options);

// --self-test. Returns the exit status.
int device_self_test(const Options *options);
