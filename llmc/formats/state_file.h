// A rank's part of a checkpoint: llm.c's optimizer state file, extended as in docs/contributing/formats.md.
#pragma once

#include "../base/random.h"
#include "../optim/optimizer.h"
#include "../optim/plateau.h"
#include "../optim/zscore.h"

enum { MOST_RANKS = 99999 }; // a state file's name has five digits for the rank

// A shuffled list, and how far it has been read.
typedef struct {
    int *items, count, position;
} Order;

// A place in llm.c's order.
typedef struct {
    Mersenne generator;
    Order shards;  // position is that of the current shard
    Order batches; // of the current shard; position is that of the next batch
} Cursor;

// What a run has been through, beyond its weights and its place in the data.
typedef struct {
    int64_t tokens;
    ZScoreWindow losses, norms;
} History;

// Whether the loss has blown up, though it is still finite. Zeros say that it has not.
typedef struct {
    float first_loss;   // of the run
    float blown_rate;   // the -l under which it has
    int32_t sound_step; // of the last checkpoint before that, or 0
} Health;

// What DPO needs of the model that a run began with, for one split of its data.
typedef struct {
    uint32_t checksum; // of that data
    int count;         // of its pairs, or 0
    float *margins;    // for each, log p(chosen) - log p(rejected)
} Reference;

enum { TRAINING, VALIDATION, SPLITS };

// All of the file but its arrays.
typedef struct {
    int rank, ranks, step;
    bool has_master;
    Range range;         // the parameters that the arrays cover, unless:
    bool is_interleaved; // they hold this rank's piece of every tensor, as under llm.c's ZeRO
    Cursor cursor;       // with no shards unless the data is in llm.c's shuffled order

    char *settings; // NULL if llm.c wrote the file, and then the rest is missing too
    History history;
    Health health;
    Plateau plateau;
    uint32_t order_checksum;      // of all that the cursor's meaning depends on
    uint32_t model_checksum;      // of the model file; only rank 0 has it
    Reference references[SPLITS]; // likewise
} StateRecord;

void state_file_write(const char *path, const StateRecord *record, StateTransfer *source, void *context);

StateRecord state_file_read(const char *path, const Tensors *tensors);
void state_record_free(StateRecord *record);
// Exits at a value that is not finite. `sink` may be NULL.
void state_file_read_arrays(const char *path, const StateRecord *record, const Tensors *tensors,
                            StateTransfer *sink, void *context);
// For a file of ours: exits unless it is as it was written.
void state_file_verify(const char *path);
