// When to validate, sample, save and stop. Saving comes before evaluating, so that nothing can lose the work.
#include <math.h>

#include "../checkpoint/best.h"
#include "../checkpoint/checkpoint.h"
#include "../infer/generate.h"
#include "../infer/hellaswag.h"
#include "../machine/stop_signal.h"
#include "divergence.h"
#include "run.h"

static bool is_at_end(const Run *run) { return run->step == run->job.steps; }
static bool keeps_state(const Run *run) { return run->options.checkpoint_every || run->options.resume; }

// ---- Evaluating

static double validate(Run *run) {
    const Model *model = &run->trainer.model;
    Task *task = &run->job.task;
    Validation result = task->objective->validate(task, model);
    if (!isfinite(result.loss)) fail_diverged(model, run->step, "validation loss", result.loss);
    report_validation(run->step, result);
    if (run->options.keep_best)
        best_save_if_better(&run->folder, &run->trainer, &run->job, run->step, result.loss);
    return result.loss;
}

static bool is_validation_due(const Run *run) {
    return is_at_end(run) || is_multiple(run->step, run->options.val_every);
}

void run_validate_unless_due(Run *run) {
    if (!is_validation_due(run)) validate(run);
}

// Returns whether --patience has run out.
static bool evaluate(Run *run) {
    const Options *options = &run->options;
    const Model *model = &run->trainer.model;
    Job *job = &run->job;
    int step = run->step, waited = 0;
    bool has_begun = step > 0 || is_at_end(run);
    if (job->task.val_batches && is_validation_due(run))
        waited = plateau_add(&job->plateau, step, (float)validate(run), options->min_gain);
    if (job->hellaswag.count && has_begun && is_validation_due(run))
        report_hellaswag(step, hellaswag_score(model, job), job->hellaswag.count);
    bool takes_part = ranks.rank == 0 || is_sharded(model); // though only rank 0 prints its sample
    if (options->sample_every && takes_part && has_begun &&
        (is_at_end(run) || step % options->sample_every == 0))
        generate_sample(model, job);
    return options->patience && waited && waited / options->patience >= options->val_every;
}

// ---- Saving

void run_save_if_due(Run *run) {
    bool is_due = is_at_end(run) || run->must_stop || is_multiple(run->step, run->options.checkpoint_every);
    if (!run->folder.path || !is_due) return;
    const Model *model = &run->trainer.model;
    double loss = run->job.task.objective->last_loss(&run->job.task, model);
    if (!isfinite(loss) && !run->steps_not_finite)
        fail_diverged(model, run->step, "loss after the update", loss);
    if (keeps_state(run) || !is_at_end(run))
        checkpoint_save(&run->folder, &run->trainer, &run->job, run->step, loss);
}

// ---- Ending

static void finish(Run *run) {
    if (run->folder.path && (!keeps_state(run) || run->step == 0))
        save_final_model(&run->folder, &run->trainer, &run->job, run->step);
    ranks_wait(); // a rank that a signal killed now would take rank 0 with it, in mid-save
    stop_signals_defer(false);
    evaluate(run);
}

static void stop(Run *run) {
    if (run->options.keep_best) validate(run); // or best.bin might be the first model
    bool resumes = run->options.resume;
    const char *how = resumes ? "again" : "with -y 1";
    if (run->step == run->options.stop_at)
        how = resumes ? "without --stop-at" : "with -y 1, and without --stop-at";
    report_stopped(run->step, how);
}

// A run that resumes from here finds the same, and ends at once.
static void end_early(Run *run) {
    Job *job = &run->job;
    bool is_saved = run->step == job->first_step || is_multiple(run->step, run->options.checkpoint_every);
    if (run->folder.path && !keeps_state(run)) save_final_model(&run->folder, &run->trainer, job, run->step);
    if (run->folder.path && keeps_state(run) && !is_saved)
        checkpoint_save(&run->folder, &run->trainer, job, run->step, job->plateau.lowest_loss);
    ranks_wait();
    report_note("Ending early at step %d: since step %d, no validation has lowered the loss by more than %g. "
                "To continue, raise --patience.",
                run->step, job->plateau.gain_step, run->options.min_gain);
    job->steps = run->step;
}

bool run_goes_on(Run *run) {
    if (is_at_end(run))
        finish(run);
    else if (run->must_stop)
        stop(run);
    else if (evaluate(run))
        end_early(run);
    else
        return true;
    return false;
}
