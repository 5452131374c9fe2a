#include "zscore.h"

#include <math.h>

double zscore_add(ZScoreWindow *window, double value) {
    if (!isfinite(value)) return NAN;
    window->values[window->count++ % ZSCORE_WINDOW] = value;
    if (window->count <= ZSCORE_WINDOW) return NAN;
    double mean = 0, variance = 0;
    for (int i = 0; i < ZSCORE_WINDOW; i++) mean += window->values[i] / ZSCORE_WINDOW;
    for (int i = 0; i < ZSCORE_WINDOW; i++) variance += pow(window->values[i] - mean, 2) / ZSCORE_WINDOW;
    return variance > 0 ? (value - mean) / sqrt(variance) : 0;
}
