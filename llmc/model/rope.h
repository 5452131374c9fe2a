// The angles of rotary positions.
#pragma once

#include "config.h"

// (T, 2, D / 2) cosines and sines, for free().
float *rope_table(const Rope *rope, int T, int D);
