// Batches from token shards, in one of two orders.
//
// llm.c's shards come in llm.c's: shard by shard, in whole batches, and what is left of each is never read.
// Shards that are one text are cut into rows, and records are packed into them. An epoch takes each row once.
// Its steps share the rows out evenly, and what they leave of their batches is not scored. That order follows
// from the step alone. So does that of pairs, of which every rank reads the same batches.
#pragma once

#include "../formats/shards.h"
#include "../formats/state_file.h"
#include "../model/batch.h"
#include "packing.h"
#include "pairs.h"

typedef struct {
    int B, T, V;
    int rank, ranks, batches_per_step; // the last is for each rank
    bool shuffled;
    uint32_t seed;
    int pack; // the token positions that records share in a row, or 0 for T
} LoaderSettings;

typedef struct {
    LoaderSettings settings;
    Shards shards;
    Packing packing; // of chats
    Pairs pairs;
    Cursor cursor;
    int64_t batches_read; // the position in one text

    int32_t *inputs, *targets, *positions;
    int64_t step_tokens, step_targets; // in the step of the current batch, on all ranks; padding is neither
    int slice, served; // the most sequences that a call returns, and how many the current batch has given
} Loader;

Loader loader_open(Shards shards, LoaderSettings settings);
void loader_rewind(Loader *loader);
void loader_close(Loader *loader);

int64_t loader_steps_per_epoch(const Loader *loader);

// From now on, serves each batch in slices of this many sequences; or if that is a multiple of a batch,
// several batches as one.
void loader_set_slice(Loader *loader, int slice);

// The next of the `left` sequences that a step or a validation still has, valid until the next call. Batches
// are merged evenly, and no later call returns more.
Batch loader_next(Loader *loader, int64_t left);

// Pairs come by these two instead. The first goes on to the next step, and returns how many batches it has:
// the last step of an epoch may have fewer, and its last batch fewer records. A batch is valid until the
// next.
int loader_begin_pairs(Loader *loader);
const PairBatch *loader_pairs(Loader *loader, int batch);
// Or which records the whole step has, for free().
int *loader_pair_numbers(const Loader *loader, int *count);
uint32_t loader_pairs_checksum(const Loader *loader); // of their lengths, and of what shards_checksum reads

// Reads the next batch from disk now, if that call would have to.
void loader_prefetch(Loader *loader);

// Where the loader stands between two batches. The lists are its own, and are empty for one text.
Cursor loader_cursor(const Loader *loader);
// Returns false, having changed nothing, if the cursor is not one for shards of these sizes.
bool loader_resume(Loader *loader, const Cursor *cursor);
// From the start, to the last step that begins within so many tokens.
void loader_skip(Loader *loader, int64_t tokens);
