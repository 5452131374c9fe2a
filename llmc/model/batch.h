// What a model learns from, and its way to the device.
#pragma once

#include "model.h"
#include "texts.h"

// A target may be NO_TARGET, and positions start again with each document.
typedef struct {
    const int32_t *inputs, *targets, *positions; // (B, T)
    int B;
} Batch;

// Returns the model as it is for this batch, which may have fewer sequences than there is room for. What lies
// after the last target of all of them changes no loss, and is left out.
Model batch_upload(const Model *model, Batch batch);

// The same for the texts from `first` up to `end`, as one sequence. Its padding belongs to text
// `texts->count`.
Model texts_upload(const Model *model, const Texts *texts, int first, int end);

int rows_of_latest_pass(void); // the activations after those may never have been written
