// What a model learns from, and its way to the device.
#pragma once

#include "model.h"

// A target may be NO_TARGET, and positions start again with each document.
typedef struct {
    const int32_t *inputs, *targets, *positions; // (B, T)
} Batch;

// The head takes the rows that have a target, and a few more to fill its tiles.
typedef struct {
    int targets, rows;
} Scored;

Scored batch_upload(const Model *model, Batch batch);
