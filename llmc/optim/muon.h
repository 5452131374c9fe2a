// Muon: Nesterov momentum, made nearly orthogonal by five Newton-Schulz steps. It is torch.optim.Muon with
// adjust_lr_fn="match_rms_adamw", so one learning rate and one weight decay serve it and AdamW alike.
#pragma once

#include "../base/arena.h"
#include "../ops.h"

typedef struct {
    void *x[2];          // the direction, before and after a step
    void *root, *square; // squares of its shorter side
    float *gram;
    float *size;
} MuonScratch;

// For matrices of up to `count` elements, whose shorter side is up to `side`.
MuonScratch muon_take_scratch(Arena *arena, Precision precision, size_t count, int side);

// One matrix. Its gradient is used up.
typedef struct {
    void *params;
    float *master, *m, *grads;
    const float *norm; // of all gradients
    int rows, cols;
    float learning_rate, weight_decay, max_norm;
} MuonStep;

void muon_step(const Backend *ops, const MuonScratch *scratch, const MuonStep *step);
