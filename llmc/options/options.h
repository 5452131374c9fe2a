// The command line: llm.c's flags, each with a long name too, and our own.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "../base/parse.h"
#include "../model/tensors.h"
#include "../objective/task.h"
#include "../optim/schedule.h"
#include "../ranks/ranks.h"

#define DEFAULT_TOKENIZER "gpt2_tokenizer.bin"

enum { NOT_GIVEN = -2 }; // in place of UNSET, for a flag that takes -1

enum { MOST_PROMPTS = 1024 };

enum { FASTER_PRECISION = PRECISION_BF16 + 1 }; // --precision auto

// They apply in this order, as in Transformers.
typedef struct {
    float temperature; // 0 takes the likeliest token
    int top_k;         // 0 is off
    float top_p;       // 1 is off
} Sampling;

typedef enum { DEVICE_AUTO, DEVICE_CPU, DEVICE_GPU } DeviceKind;

typedef struct {
    int kind;  // a DeviceKind
    int index; // of the GPU, or UNSET
} DeviceChoice;

typedef struct {
    const char *model, *hellaswag;
    const char *train_data, *val_data, *tokenizer; // or NULL
    struct {
        bool model, train_data, val_data, hellaswag;
    } by_default; // llm.c's, because the user named none
} Files;

typedef struct {
    Files files;
    const char *output, *dump_state; // or NULL
    int task;                        // its place in TASK_NAMES
    const Objective *objective;      // the task's, unless --embed needs another
    int pooling;                     // a PoolingMode
    int B, T, pack, tokens_per_step, steps, stop_at;
    float epochs; // or 0
    Schedule schedule;
    const char *earlier_steps;  // or NULL
    int optimizer;              // an OptimizerKind
    Lora lora;                  // UNSET in what was not given
    const char *base, *weights; // or NULL
    float weight_decay, max_norm, skip_loss, skip_norm;
    float balance, beta;
    double beta2; // as its powers are taken
    int patience; // or 0
    float min_gain;
    int checkpoint_every, keep_checkpoints, keep_every, keep_best, save_masters, resume;
    int val_every, val_batches, eval_hellaswag, gpu_status_every;
    int sample_every, sample_length, stream, converse, prompts, embed;
    const char *prompt, *prompt_tokens, *stop_tokens; // or NULL
    int markers_as_text;
    Sampling sampling;
    int overfit, headerless, master_weights, zero_stage;
    Meeting meeting;
    int slice, head_rows, recompute, offload; // each pins a choice of the memory plan, unless it is UNSET
    int kept_blocks, shard_blocks, stream_blocks, host_tables; // likewise
    size_t memory;                                             // 0 for no cap
    DeviceChoice device;
    int precision; // a Precision, FASTER_PRECISION or UNSET
    int stored_in_bf16;
    int seed, threads;
    int json, self_test, profile, plan, roofline, tensors, count_rows;
    bool has_llm_c_flag;
    bool demo; // no files were named and llm.c's are absent, so the built-in text is the data
} Options;

static inline bool options_train(const Options *options) {
    return (options->steps != 0 || options->dump_state) && !options->plan;
}

// Exits on a mistake, and after --help.
Options options_parse(int argc, char **argv);

// With no training and no saving, as for llmhip sample, chat, eval and embed.
static inline bool only_runs_model(const Options *options) {
    return options->steps == 0 && !options->output && !options->dump_state;
}
