// Muon: Nesterov momentum, made nearly orthogonal by five Newton-Schulz steps. It is torch.optim.Muon with
// adjust_lr_fn="match_rms_adamw", so one learning rate and one weight decay serve it and AdamW alike.
#pragma once

#include "arena.h"

typedef struct {
    void *x[2];          // (4C, C) the direction, before and after a step
    void *root, *square; // (C, C)
    float *gram;         // (C, C)
    float *size;
} MuonScratch;

MuonScratch muon_take_scratch(Arena *arena, int C);

// One matrix, whose shorter side is C. Its gradient is used up.
typedef struct {
    void *params;
    float *master, *m, *grads;
    const float *norm; // of all gradients
    int rows, cols;
    float learning_rate, weight_decay, max_norm;
} MuonStep;

void muon_step(const Backend *ops, const MuonScratch *scratch, const MuonStep *step);
