// best.bin: the model with the lowest validation loss, under the settings that the run has now.
#pragma once

#include "gpt2.h"

typedef double ValidationLoss(const GPT2 *model, Job *job);

// For a run that resumes, before its own weights are loaded. Scores best.bin again, since the data, the batch
// or the device may have changed, or sets it aside if it is damaged or would no longer be kept up.
// Returns whether the model that the run resumes from could now be the best.
bool best_review(GPT2 *model, Job *job, const Options *options, ValidationLoss *validation_loss);

void best_save_if_better(const GPT2 *model, Job *job, const Options *options, int step, double loss);
