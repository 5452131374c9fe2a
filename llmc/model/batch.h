// What a model learns from, and its way to the device.
#pragma once

#include "model.h"

// A target may be NO_TARGET, and positions start again with each document.
typedef struct {
    const int32_t *inputs, *targets, *positions; // (B, T)
    int B, T;
} Batch;

// One micro-batch's trip through a model: B sequences of T tokens, which make N rows.
typedef struct {
    const Model *model;
    int B, T, N;
    bool accumulate; // adds to the gradients and the losses, which a step's first micro-batch overwrites
    int targets;
    int scored_rows;      // the head takes the rows that have a target, and a few more to fill its tiles
    const float *weights; // (scored_rows) on the device, each a factor of that row's gradient; or NULL
    float balance;        // the weight of the experts' balancing loss, or 0
    Groups groups;        // if its rows are sorted by expert
    int cached;           // the tokens before a prompt, which the cache holds

    // In generating, a pass has one sequence's prompt, or the newest token of each of several sequences.
    const int *slots; // (B) on the host: where the cache holds each sequence; or NULL
    int longest;      // the most tokens that any of those has
} Pass;

static inline const int32_t *positions_of(const Pass *pass) { return pass->model->positions + pass->cached; }
static inline void *at_column(const Pass *pass, void *rows, int column) {
    return at_row(pass->model, rows, 1, column);
}

// What lies after the last target of all its sequences changes no loss, and is left out.
Pass batch_upload(const Model *model, Batch batch);
// All of it, but for its targets.
Pass inputs_upload(const Model *model, Batch batch);

// Each goes between the pass's own rows and those that the head takes, given the targets that it was uploaded
// with. A row with no target keeps the loss that it had.
void download_row_losses(const Pass *pass, const int32_t *targets, float *losses);
void upload_row_weights(Pass *pass, const int32_t *targets, const float *weights, float *device);

// Up to the next size that is worth a GEMM of its own, or to `most`.
int round_size(const Model *model, int size, int most);
void upload_words(const Model *model, int32_t *device, const int32_t *words, int count);

int rows_of_latest_pass(void); // the activations after those may never have been written
