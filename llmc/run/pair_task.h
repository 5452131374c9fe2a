// --task pair-score and --task pair. A loss is over a whole batch, and every rank knows it.
#pragma once

#include "../report/report.h"
#include "passes.h"

// Leaves the gradients of the mean of a step's batches' losses, and returns that mean.
double pair_task_gradients(const Passes *passes, const Optimizer *optimizer, Job *job);

// Of the last batch that was trained on, with the weights as they are now.
double pair_task_last_loss(const Passes *passes, const Model *model, const Job *job);

Validation pair_task_validate(const Passes *passes, const Model *model, Job *job);
