// What train_gpt2.hip computes for the jobs beside its loop.
#pragma once

#include "job.h"

typedef struct {
    void (*forward)(const Model *model, Span span);
    void (*backward)(const Model *model, const Optimizer *optimizer, bool accumulate, bool is_last_pass);
    float *(*logits)(const Model *model, int first, int rows); // after that: (rows, Vp) in fp32, for free()
    float (*step_loss)(const Optimizer *optimizer, Job *job);  // leaves the gradients, and updates nothing
} Passes;
