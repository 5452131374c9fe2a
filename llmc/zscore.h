// How unusual a loss or gradient norm is among the latest ones.
#pragma once

enum { ZSCORE_WINDOW = 128 };

typedef struct {
    double values[ZSCORE_WINDOW];
    long count;
} ZScoreWindow;

// Adds `value` and returns its z-score in the window, which includes it. NaN while the window fills.
double zscore_add(ZScoreWindow *window, double value);
