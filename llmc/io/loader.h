// Batches from llm.c's token shards, in llm.c's order.
#pragma once

#include <stdbool.h>

#include "../random.h"
#include "file.h"

typedef struct {
    char *path;
    const unsigned char *text; // instead of a file: built-in text, a byte a token
    int tokens;
} Shard;

typedef struct {
    int B, T, V;
    bool shuffled;
    uint32_t seed;
} LoaderSettings;

typedef struct {
    LoaderSettings settings;
    Shard *shards;
    int shard_count; // 0 if there is no data
    int64_t tokens;  // in all shards

    Mersenne generator;
    int *shard_order, shard_position;
    int *batch_order, batch_count, batch_position; // within the current shard
    InputFile file;
    uint16_t *stored;
    int32_t *batch;
    int slice, served; // sequences that a call returns, and that the current batch has given
} Loader;

// Checks every header. `flag` is the one that gave the pattern.
Loader loader_open(const char *flag, const char *pattern, LoaderSettings settings);
Loader loader_of_text(const unsigned char *text, int length, LoaderSettings settings);
void loader_rewind(Loader *loader);
void loader_close(Loader *loader);

// slice * T + 1 tokens, valid until the next call: the inputs, and one further on their targets.
const int32_t *loader_next(Loader *loader);

// Reads the next batch from disk now, if that call would have to.
void loader_prefetch(Loader *loader);
