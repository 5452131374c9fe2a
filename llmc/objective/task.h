// A task is what a run learns: an objective, and the data that it learns from. Nothing else asks which it is.
#pragma once

#include "../data/loader.h"
#include "../optim/optimizer.h"
#include "../report/report.h"
#include "embedder.h"

enum { MAX_BATCH_TOKENS = 1 << 24 };

typedef struct Objective Objective;

typedef struct {
    const Objective *objective;
    int B, T;             // for pairs, the records of all ranks' batch, and the limit on a text
    int batches_per_step; // of this rank
    Loader train, val;    // either is empty if the run has no use for it
    int64_t val_batches;
    float balance;              // the weight of the experts' balancing loss
    float beta;                 // of a preference loss
    bool keeps_false_negatives; // as in a run that release f72fa16 began, whose pair loss masks nothing

    Pass last_pass; // of a step
    Pooling pooling;
    float *row_weights; // (N) on the device
    Reference references[SPLITS];
} Task;

// What this rank has scored.
typedef struct {
    int64_t count;
    double sum; // of the losses that are not on the device
} Tally;

// A batch as the memory plan sees it: room for B sequences of T tokens.
typedef struct {
    int B, T;
    bool is_packed;  // so a micro-batch may have room for any number of them, but never spans two batches
    int least_slice; // the fewest sequences that a micro-batch must have room for, if that is over 1
} BatchRoom;

struct Objective {
    const char *name;     // as --task has it
    unsigned shard_kinds; // a bit for each ShardKind that it can learn from
    bool uses_head;
    bool shares_batches; // of pairs, among the ranks. Otherwise each rank has its own batch of sequences.

    void (*check_batch)(int B, int T);
    // Unless it `trains`, room for more than `enough_tokens` would gain nothing.
    BatchRoom (*batch_room)(const Task *task, bool trains, int enough_tokens);
    void (*lay_out)(Task *task, const Model *model, Arena *arena); // any memory of its own; may be NULL

    // Is called once, before a run's first step. Checkpoints keep the `references` that it leaves. May be
    // NULL.
    void (*score_reference)(Task *task, const Model *model);
    Tally (*gradients)(Task *task, const Optimizer *optimizer); // of the next step
    // A step's loss is from before its update. This scores the end of that step again, as the weights are
    // now.
    double (*last_loss)(Task *task, const Model *model);
    Validation (*validate)(Task *task, const Model *model);
};

extern const Objective next_token, scored_pairs, matched_pairs, dpo, orpo;

// To the trainer, chats are text in which some tokens are not scored.
#define TASK_NAMES "text|chat|pair-score|pair|dpo|orpo"
const Objective *objective_of(int index); // among those

// Fills in the batch's size and the ranks. Exits unless the task can learn from those shards.
Loader task_open_loader(const Task *task, Shards shards, LoaderSettings settings);
int batches_at_once(const Task *task); // over all ranks
void task_close(Task *task);

// Leaves a step's gradients and their norm on the device.
Tally task_gradients(Task *task, const Optimizer *optimizer);

typedef struct {
    double loss, norm;
    bool must_stop; // a rank has had a signal
} Outcome;

// Over all ranks. This is the one place where a step on text waits for the device.
Outcome download_outcome(const Model *model, Tally tally);

// Of each row, for a batch in which every row has a target.
const float *token_losses(const Model *model, Batch batch);
