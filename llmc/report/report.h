// Everything a run prints: llm.c's lines or JSON events on standard output, and llm.c's main.log.
#pragma once

#include <stdbool.h>
#include <stdio.h>

#include "../machine/machine.h"
#include "../model/config.h"
#include "../model/tensors.h"
#include "../ops.h"

typedef struct {
    const Backend *backend;
    Config config;
    const char *task; // if it is on pairs; or NULL
    int B, T, ranks, first_step, steps;
    int64_t tokens_per_step;
    size_t parameters, memory_bytes, host_bytes; // the first leaves adapters and padding out
    Lora lora;
    size_t trained;
} RunSummary;

typedef struct {
    int step;       // counts from 0
    int64_t tokens; // but for padding
    double loss, norm, loss_z, norm_z, learning_rate, seconds;
} StepSummary;

typedef struct {
    double loss;
    const char *measure; // the name of a second figure; or NULL
    double value;
} Validation;

// A JSON plan is a single object, so nothing else may be printed beside it.
void report_configure(bool json, bool plan);
void report_briefly(void);          // ten plain lines of progress, in place of llm.c's line for every step
void report_as_rank(int rank);      // only the first is heard
void report_text(const char *text); // with no control codes; in JSON, escaped for a string
void report_log_to(int descriptor, const char *path);
bool reports_json(void);
FILE *report_stream(void);

__attribute__((format(printf, 1, 2))) void report_note(const char *format, ...);
void report_start(const RunSummary *summary);
void report_reference(int scored, int pairs, double seconds); // before the first, and as it goes
void report_step(const StepSummary *summary);
void report_skipped(int step, const char *cause, double z); // z is NaN if the cause is not finite
void report_gpu_status(const GpuStatus *status);
void report_validation(int step, Validation result);
void report_hellaswag(int step, int correct, int total);
void report_token(int token);
void report_sample(const char *text, const int32_t *tokens, int count, double seconds);
void report_embedding(const float *values, int count);
void report_saved(const char *path);
void report_best(const char *path, int step, double loss);
void report_stopped(int step, const char *how); // to repeat the command
void report_end(void);
