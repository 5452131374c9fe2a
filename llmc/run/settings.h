// What decides a run's result, as lines of "name=value": to name what has changed since a checkpoint, and to
// tell whether ranks were given the same job.
#pragma once

#include "job.h"

// Those of the job, and how this device does it, which decides the rounding. For free().
char *settings_of_device(const Job *job, const Options *options, const Model *model);
void settings_report_changes(const char *before, const char *now);
// Whether they have that line.
bool settings_say(const char *settings, const char *line);
TaskKind settings_task(const char *settings); // which may be NULL

// Of all that the order of the data depends on.
uint32_t settings_order_checksum(const Job *job, const Options *options);
// Of all that ranks must agree on, or they would learn nonsense or wait for each other forever.
uint32_t settings_job_checksum(const Job *job, const Options *options, Precision precision);
