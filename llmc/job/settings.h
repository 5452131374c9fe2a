// What decides a run's result, as lines of "name=value": to name what has changed since a checkpoint, and to
// tell whether ranks were given the same job. The table of flags says which of those count.
#pragma once

#include "job.h"

// Those of the job, and how this device does it, which decides the rounding. For free().
char *settings_of_device(const Job *job, const Model *model);
void settings_report_changes(const char *before, const char *now);

// What a run must keep to when it resumes.
typedef struct {
    const Objective *objective;
    OptimizerKind optimizer;
    bool keeps_false_negatives;
} Commitments;

Commitments settings_commitments(const char *settings); // which is NULL in llm.c's checkpoints

// Whether a step takes the same rows of shards that are one text, however it is split over batches and ranks.
bool settings_keep_rows(const char *before, const char *now);

// Of all that the order of the data depends on.
uint32_t settings_order_checksum(const Job *job);
// Of all that ranks must agree on, or they would learn nonsense or wait for each other forever.
uint32_t settings_job_checksum(const Job *job, const Backend *ops);
