// --roofline: the least time that a step could take on each card. The work is that of the real step, run dry.
#pragma once

#include "job.h"

typedef void Step(const Optimizer *optimizer, Job *job);

// Returns the exit status.
int roofline_print(Job *job, const Options *options, Step *step);
