#include <signal.h>
#include <stdlib.h>

#include "../base/fail.h"
#include "../checkpoint/base_copy.h"
#include "../checkpoint/best.h"
#include "../checkpoint/checkpoint.h"
#include "../device/plan.h"
#include "../device/profile.h"
#include "../device/roofline.h"
#include "../infer/dump.h"
#include "../infer/embed_lines.h"
#include "../infer/generate.h"
#include "../job/demo.h"
#include "../machine/stop_signal.h"
#include "../model/frozen.h"
#include "../report/tensor_report.h"
#include "run.h"

static void print_tensors(const Options *options) {
    if (is_model_path(options->files.model))
        fail(EXIT_USAGE,
             "--tensors: takes a descriptor in -e, such as d12. For a file, use: llmhip inspect %s",
             options->files.model);
    Config config = config_from_descriptor(options->files.model, options->files.model);
    report_tensors(&config, (Lora){.rank = max(options->lora.rank, 0), .targets = options->lora.targets});
}

static void open_job(Run *run) {
    const Options *options = &run->options;
    job_take_rank(options);
    run->folder = run_folder_claim(options);
    run->job = job_open(options, checkpoint_find(options));
    run->step = run->job.first_step;
}

static void allocate(Run *run) {
    Device device = device_open(&run->options);
    if (run->options.plan) exit(plan_print(&device, &run->job));
    device_connect(&device, &run->job);
    if (run->options.profile) device.ops = profile_wrap(device.ops);
    plan_and_allocate(&run->trainer, &device, &run->job);
}

// A base from a descriptor has no file to copy, so it is saved from a model that has it whole.
static void keep_base(Run *run, uint32_t seed) {
    Base *base = &run->job.base;
    const Model *model = &run->trainer.model;
    if (frozen_are_whole(model) || is_model_path(base->source)) {
        base_keep(base, model, run->folder.path);
        return;
    }
    Model remade = frozen_remake(model, seed);
    base_keep(base, &remade, run->folder.path);
    free(remade.weights);
    model_free(&remade);
}

// A model may be refused, so it is read before any file is made. Returns what best_review does.
static bool load(Run *run) {
    Trainer *trainer = &run->trainer;
    Job *job = &run->job;
    uint32_t seed = (uint32_t)run->options.seed;
    trainer_load_base(trainer, &job->base, seed);
    if (job_resumes(job))
        checkpoint_restore_reference(trainer, job);
    else
        trainer_start(trainer, job->files.model, &job->base, seed);
    if (run->folder.path) run_folder_start(&run->folder, job);
    if (run->folder.path && ranks.rank == 0) keep_base(run, seed);
    if (!job_resumes(job)) return false;
    bool may_be_best = best_review(&run->folder, trainer, job);
    checkpoint_restore(&run->folder, trainer, job);
    return may_be_best;
}

void run_open(Run *run, int argc, char **argv) {
    signal(SIGXFSZ, SIG_IGN); // so that a limit on file size is an error like a full disk
    *run = (Run){argv[0], .options = options_parse(argc, argv)};
    const Options *options = &run->options;
    report_configure(options->json, options->plan);
    if (options->demo && !options->has_llm_c_flag) report_briefly();
    if (options->tensors) print_tensors(options), exit(0);
    if (options->count_rows) printf("%d\n", packing_count_rows(stdin, options->T, options->pack)), exit(0);
    if (options->self_test) exit(device_self_test(options));
    open_job(run);
    if (options->roofline) roofline_print(&run->job), exit(0);
    allocate(run);
    bool may_be_best = load(run);
    job_report_start(&run->job, &run->trainer.model, trainer_footprint(&run->trainer));
    Task *task = &run->job.task;
    if (task->objective->score_reference && !job_resumes(&run->job))
        task->objective->score_reference(task, &run->trainer.model);
    if (options->dump_state) dump_state(&run->trainer.optimizer, task, options->dump_state);
    if (may_be_best) run_validate_unless_due(run);
    stop_signals_defer(options->output);
}

int run_close(Run *run) {
    const Options *options = &run->options;
    bool finished = run->step == run->job.steps;
    if (options->converse) generate_replies(&run->trainer.model, options);
    if (options->embed) embed_lines(&run->job);
    profile_report();
    report_end();
    if (options->demo && finished) demo_suggest_gpt2(run->program);

    ranks_close();
    trainer_free(&run->trainer);
    job_close(&run->job);
    bool was_planned = finished || (run->step == options->stop_at && !stop_signal());
    return was_planned ? 0 : 128 + (stop_signal() ? stop_signal() : SIGTERM);
}
