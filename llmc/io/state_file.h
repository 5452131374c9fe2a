// A rank's part of a checkpoint: llm.c's optimizer state file, with additions that docs/checkpoints.md lists.
#pragma once

#include "../model.h"
#include "../zscore.h"
#include "loader.h"

typedef enum { FIRST_MOMENT, SECOND_MOMENT, MASTER_WEIGHTS } StateArray;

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
    uint32_t order_checksum; // of all that the cursor's meaning depends on
    uint32_t model_checksum; // of the model file; only rank 0 has it
} StateRecord;

// Fills `values`, or is handed them and may overwrite them.
typedef void StateTransfer(void *context, StateArray array, size_t offset, float *values, size_t count);

void state_file_write(const char *path, const StateRecord *record, StateTransfer *source, void *context);

StateRecord state_file_read(const char *path, const Config *config);
void state_record_free(StateRecord *record);
// Exits at a value that is not finite. `sink` may be NULL.
void state_file_read_arrays(const char *path, const StateRecord *record, const Config *config,
                            StateTransfer *sink, void *context);
// For a file of ours: exits unless it is as it was written.
void state_file_verify(const char *path);
