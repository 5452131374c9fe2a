// Early stopping: how long the validation loss has gone without a gain.
#pragma once

#include <stdint.h>

// Zeros say that nothing has been counted.
typedef struct {
    float lowest_loss;
    int32_t gain_step; // of the last validation that beat it by enough
} Plateau;

// Returns the steps since the last gain. As in Transformers, the model that a run starts from does not count,
// and a gain that is too small still lowers the mark. Adding the same validation again changes nothing.
int plateau_add(Plateau *plateau, int step, float loss, float min_gain);
