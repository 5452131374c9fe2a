// How unusual a loss or gradient norm is among the latest ones.
#pragma once

#include <stdint.h>

enum { ZSCORE_WINDOW = 128 };

typedef struct {
    double values[ZSCORE_WINDOW];
    int64_t count;
} ZScoreWindow;

// Adds `value` and returns its z-score in the window, which includes it. NaN while the window fills, and
// for a value that is not finite, which is left out.
double zscore_add(ZScoreWindow *window, double value);
