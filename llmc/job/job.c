#include "job.h"

#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../base/fail.h"
#include "../formats/debug_state.h"
#include "../formats/model_file.h"
#include "../ranks/ranks.h"
#include "../report/report.h"
#include "default_files.h"
#include "demo.h"

enum { DEFAULT_T = 1024, DEFAULT_VAL_BATCHES = 20 };

static void choose_batch(Job *job, const Options *options) {
    Task *task = &job->task;
    int max_T = job->config.max_T;
    task->B = options->B, task->balance = options->balance, task->beta = options->beta;
    if (task->balance && (!has_experts(&job->config) || task->objective->shares_batches))
        fail(EXIT_USAGE, "--balance %g: is for training a mixture of experts on text or chats. Leave it out.",
             task->balance);
    task->T = options->T != UNSET ? options->T : min(max_T, DEFAULT_T);
    if (task->T > max_T && (learns_positions(&job->config) || job->config.rope.divisors.count))
        fail(EXIT_BAD_INPUT, "-t %d: is above the context length of %s, %d. Lower -t.", task->T,
             job->files.model, max_T);
    task->objective->check_batch(task->B, task->T);
    int64_t batch_tokens = (int64_t)task->B * task->T * batches_at_once(task);
    job->tokens_per_step = options->tokens_per_step == UNSET ? batch_tokens : options->tokens_per_step;
    if (job->tokens_per_step == 0 || job->tokens_per_step % batch_tokens)
        fail(EXIT_USAGE,
             "-d %d: counts tokens, and must be a multiple of the %lld in a batch%s (-b %d -t %d).",
             options->tokens_per_step, (long long)batch_tokens,
             batches_at_once(task) > 1 ? " for each rank" : "", task->B, task->T);
    task->batches_per_step = (int)(job->tokens_per_step / batch_tokens);
}

// `of_val_data` is unshuffled.
static Loader open_loader(const Job *job, const Options *options, bool of_val_data, int batches_per_step) {
    Shards shards = options->demo ? demo_text(of_val_data)
                    : of_val_data ? shards_open("-j", job->files.val_data, options->headerless)
                                  : shards_open("-i", job->files.train_data, options->headerless);
    return task_open_loader(&job->task, shards,
                            (LoaderSettings){.V = job->config.V,
                                             .batches_per_step = batches_per_step,
                                             .shuffled = !of_val_data,
                                             .seed = (uint32_t)options->seed,
                                             .pack = options->pack});
}

static int steps_in(const Loader *loader, double epochs) {
    double steps = epochs * (double)loader_steps_per_epoch(loader);
    if (epochs != floor(epochs)) steps *= 1 - FLT_EPSILON; // 0.1 as a float is a little more
    return (int)fmin(ceil(steps), INT_MAX);
}

static void follow_earlier_steps(Job *job, const char *changes) {
    char *copy = format_text("%s", changes);
    for (char *rest = copy; rest;) {
        char *steps = strsep(&rest, ","), *until = strsep(&steps, ":");
        int step = parse_integer("--earlier-steps", until, 0, INT_MAX);
        schedule_change_length(&job->schedule, step < job->first_step ? step : job->first_step,
                               parse_integer("--earlier-steps", steps ? steps : "", 0, INT_MAX));
    }
    free(copy);
}

static void open_data(Job *job, const Options *options) {
    if (job->trains)
        job->task.train = open_loader(job, options, options->overfit, job->task.batches_per_step);
    job->steps = options->epochs           ? steps_in(&job->task.train, options->epochs)
                 : options->steps == UNSET ? steps_in(&job->task.train, 1)
                                           : options->steps;
    if (job->steps == 0 && options->steps != 0)
        fail(EXIT_BAD_INPUT,
             "-d %d: is more than the %lld training tokens. Lower -d, or set the steps with -x.",
             options->tokens_per_step, (long long)job->task.train.shards.tokens);
    if (job->steps < job->first_step) {
        report_note("The run is already at step %d, past the %d asked for, so there is nothing to train.",
                    job->first_step, job->steps);
        job->steps = job->first_step;
    }
}

static void open_validation(Job *job, const Options *options) {
    if (options->eval_hellaswag && access(job->files.hellaswag, F_OK) != 0)
        report_note("%s is not there, so HellaSwag is left out. Make it with: python dev/data/hellaswag.py",
                    job->files.hellaswag);
    else if (options->eval_hellaswag)
        job->hellaswag = eval_file_read(job->files.hellaswag, job->config.V, job->task.T);

    job->val_limit = options->val_batches == NOT_GIVEN ? DEFAULT_VAL_BATCHES : options->val_batches;
    bool has_data = job->files.val_data || options->demo;
    if (options->keep_best && (options->val_batches == 0 || !has_data))
        fail(EXIT_USAGE, "--keep-best: needs a validation loss. Name shards with -j, and leave out -m 0.");
    if (options->val_batches == 0) return;
    if (!has_data) {
        report_note("No validation shards were given with -j, so there will be no validation loss.");
        return;
    }
    job->task.val = open_loader(job, options, true, 1);
    bool is_one_text = job->task.val.shards.is_one_text; // which is scored whole, and never twice
    if (is_one_text && options->val_batches == NOT_GIVEN) job->val_limit = UNSET;
    int all = steps_in(&job->task.val, 1);
    job->task.val_batches =
        job->val_limit == UNSET || (is_one_text && job->val_limit > all) ? all : job->val_limit;
}

static void open_tokenizer(Job *job, const Options *options, const ModelFile *model) {
    bool is_inside = model->tokenizer_bytes && !job->files.tokenizer;
    const char *path = is_inside ? job->files.model : default_files_tokenizer(&job->files, options);
    if (is_inside)
        job->tokenizer = tokenizer_read_within(path, model->tokenizer_start, model->tokenizer_bytes);
    else if (path)
        job->tokenizer = tokenizer_read(path);
    else if (options->demo)
        job->tokenizer = tokenizer_of_bytes();
    if (path && !is_inside) default_files_fit_tokenizer(&job->files, &job->tokenizer, path, job->config.V);
    // A special token that the model has no row for, such as one for pictures, does no harm until it is used.
    if (job->tokenizer.count - job->tokenizer.added_count > job->config.V ||
        max(job->tokenizer.end_of_text, job->tokenizer.start.id) >= job->config.V) {
        report_note("%s has %d tokens, more than the model's %d, so it is not used.",
                    path ? path : "The byte tokenizer", job->tokenizer.count, job->config.V);
        tokenizer_free(&job->tokenizer);
        job->tokenizer = (Tokenizer){0};
    }
    if (!job->tokenizer.count && options->sample_every)
        report_note("With no tokenizer, samples show token ids. Name one with --tokenizer.");
    // Shards may name it where the tokenizer, from a model that was stored earlier, does not.
    if (!job->tokenizer.start.exists && job->task.train.shards.count)
        job->tokenizer.start = job->task.train.shards.items->start;
    job->prompt = prompt_open(options, &job->tokenizer, job->config.V);
}

static void note_what_has_no_effect(const Job *job, const Options *options) {
    if (options->zero_stage != 0 && options->zero_stage != 1)
        report_note("-z %d: only ZeRO stages 0 and 1 exist here, so this run uses 0.", options->zero_stage);
    if (options->shard_blocks > 0 && ranks.count == 1)
        report_note("--shard-blocks %d: with one rank, nothing is sharded.", options->shard_blocks);
    if (!options->master_weights)
        report_note("-w 0: master weights are kept all the same, since bf16 alone would lose small updates. "
                    "To save GPU memory, use --offload 1.");
    if (options->checkpoint_every && !options->output) report_note("-n: with no -o, no checkpoint is saved.");
    if (job->task.T > job->config.max_T)
        report_note("Sequences of %d tokens are longer than the context of %d that the model was made for.",
                    job->task.T, job->config.max_T);
    if (job->task.T < job->config.max_T && learns_positions(&job->config) && !job->base.lora.rank &&
        job->task.objective->uses_head && options->steps != 0 && !options->plan)
        report_note("Sequences of %d tokens are shorter than the model's context of %d, so later positions "
                    "are not trained.",
                    job->task.T, job->config.max_T);
}

void job_take_rank(const Options *options) {
    const Meeting *meeting = &options->meeting;
    ranks_identify(meeting, options->plan);
    if (meeting->count > 1 && ranks.count == 1)
        report_note("-pn %d is ignored: under -pi mpi, ranks are started by mpirun -n %d.", meeting->count,
                    meeting->count);
    if (ranks.count > 1 && !options->plan) report_as_rank(ranks.rank);
}

// Only its header.
static ModelFile describe_model(const char *name) {
    if (!is_model_path(name)) return (ModelFile){.config = config_from_descriptor(name, name)};
    ModelFile model = model_file_open(name);
    char *origin = model.origin;
    model.origin = NULL;
    model_file_close(&model);
    model.origin = origin;
    return model;
}

Job job_open(const Options *options, Resumed resumed) {
    Job job = {.options = options,
               .resumed = resumed,
               .files = options->files,
               .task = {options->objective, .keeps_false_negatives = resumed.keeps_false_negatives,
                        .pooling.mode = (PoolingMode)options->pooling},
               .first_step = max(resumed.step, 0),
               .schedule = options->schedule,
               .best_loss = INFINITY,
               .trains = options->steps != 0 || options->dump_state};
    if (job_resumes(&job)) job.files.model = resumed.model, job.files.by_default.model = false;
    ModelFile model = describe_model(job.files.model);
    job.origin = model.origin;
    job.base = base_open(options, job.files.model, &model, job_resumes(&job));
    ModelFile whole = job.base.has_adapters && job.base.source ? base_header(&job.base, &model) : model;
    job.config = whole.config, job.is_stored_in_bf16 = whole.in_bf16 || options->stored_in_bf16;
    job.shards_state = job.trains && options->zero_stage == 1 && ranks.count > 1;
    if (options->demo)
        report_note(
            "GPT-2 124M and Tiny Shakespeare are not both here, so this trains a small byte-level model on "
            "llmhip's own docs and sources.");
    if (options->dump_state && (ranks.count > 1 || job_resumes(&job)))
        fail(EXIT_USAGE,
             "--dump-state: records the first step of a new run on one rank, but this run %s. Leave it out.",
             ranks.count > 1 ? "has several" : "resumes from a checkpoint");
    if (options->dump_state) debug_state_check_path(options->dump_state);
    if (options->earlier_steps) follow_earlier_steps(&job, options->earlier_steps);
    choose_batch(&job, options);
    note_what_has_no_effect(&job, options);
    if (options->plan) return job; // which needs only shapes
    if (job.config.bidirectional && job.task.objective->uses_head)
        fail(EXIT_BAD_INPUT,
             "%s: has bidirectional attention, so it cannot predict the next token. Use it for embeddings: "
             "llmhip embed, or --task pair or pair-score.",
             job.files.model);
    default_files_fit_data(&job.files, options, job.config.V, job_resumes(&job));
    open_data(&job, options);
    open_validation(&job, options);
    open_tokenizer(&job, options, &model);
    if (options->output || ranks.count > 1) {
        job.data_checksum = shards_checksum(&job.task.train.shards);
        job.val_checksum = shards_checksum(&job.task.val.shards);
    }
    if (options->output && job.trains && ranks.rank == 0) {
        job.deep_data_checksum = shards_deep_checksum(&job.task.train.shards);
        job.deep_val_checksum = shards_deep_checksum(&job.task.val.shards);
    }
    return job;
}

void job_close(Job *job) {
    task_close(&job->task);
    free(job->resumed.model);
    tokenizer_free(&job->tokenizer);
    eval_set_free(&job->hellaswag);
    free(job->prompt.tokens);
    free(job->origin);
    free(job->base.source);
}

void job_report_start(const Job *job, const Model *model, Footprint memory) {
    const Tensors *tensors = &model->tensors;
    const Objective *named = objective_of(job->options->task);
    report_start(&(RunSummary){.backend = model->ops,
                               .config = job->config,
                               .task = named->shares_batches ? named->name : NULL,
                               .B = job->task.B,
                               .T = job->task.T,
                               .ranks = ranks.count,
                               .first_step = job->first_step,
                               .steps = job->steps,
                               .tokens_per_step = job->tokens_per_step,
                               .parameters = count_parameters(tensors),
                               .memory_bytes = memory.device.used,
                               .host_bytes = memory.host_bytes,
                               .lora = tensors->lora,
                               .trained = count_trained_parameters(tensors)});
}
