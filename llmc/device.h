// Choosing the back end. A run never falls back to the CPU without saying so.
#pragma once

#include "ops.h"
#include "options.h"

const Backend *device_open(const Options *options);
