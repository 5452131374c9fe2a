// Finds where a run's numbers stopped being finite.
#pragma once

#include "../model/model.h"

// Exits, naming the step and the first tensor at fault: a weight, else an activation, else a gradient.
__attribute__((noreturn)) void fail_diverged(const Model *model, int step, const char *what, double value);
