// What the options ask for, opened and checked against each other before any device is touched.
#pragma once

#include "io/loader.h"
#include "io/tokenizer.h"
#include "model.h"
#include "options.h"

typedef struct {
    Config config;
    int B, T;
    int steps, batches_per_step;
    int64_t val_batches;
    Loader train, val; // either is empty if the run has no use for it
    Tokenizer tokenizer;
    int start_token; // of a sample
} Job;

Job job_open(const Options *options);
void job_close(Job *job);

// From now on the loaders serve each batch in slices of this many sequences, and the counts are of slices.
void job_slice(Job *job, int slice);

// Prints the commands that lead from the built-in text to GPT-2 124M.
void job_suggest_gpt2(const char *program);
