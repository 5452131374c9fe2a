#include "checkpoint.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "../base/fail.h"
#include "../base/paths.h"
#include "../job/settings.h"
#include "../ranks/parallel.h"
#include "../ranks/ranks.h"
#include "../report/report.h"
#include "shard_marks.h"

// ---- Saving

// Between steps the gradients' memory is free, and it is just the size of the master weights.
uint32_t save_model(const Trainer *trainer, const Job *job, const char *path, int step, Score score) {
    const Model *model = &trainer->model;
    bool saves_masters =
        job->options->save_masters && model->trains && model->ops->precision != PRECISION_FP32;
    float *masters = saves_masters ? model->grads : NULL;
    if (masters) gather_masters(&trainer->optimizer, masters);
    uint32_t checksum = 0;
    ModelNotes notes = {job->origin, score, job->base.checksum};
    const Tensor *fault = ranks.rank == 0 ? model_file_write(path, model, masters, notes, &checksum) : NULL;
    if (masters) model_zero_gradients(model);
    if (fault)
        fail(EXIT_BAD_INPUT,
             "step %d: a weight is not finite, in %s, so the run has diverged. Lower -l or -c.", step,
             fault->name);
    return checksum;
}

void save_final_model(const RunFolder *folder, const Trainer *trainer, const Job *job, int step) {
    RunPath path = run_folder_model(folder, step);
    if (ranks.rank == 0) run_folder_set_aside(path, "the final model needs that name");
    save_model(trainer, job, path.text, step, (Score){0});
    if (ranks.rank == 0) report_saved(path.text);
}

// A loss of twice what the run began with, and twice that of guessing, is past anything that data explains.
static void assess(Job *job, int step, double loss) {
    Health *health = &job->health;
    bool is_sound = loss <= 2 * fmax(health->first_loss, log(job->config.V));
    if (!is_sound && !health->blown_rate && ranks.rank == 0)
        warn("step %d: the loss is %.4g, so the run may have diverged. Resuming at a lower learning rate "
             "goes back to step %d.",
             step, loss, health->sound_step);
    health->blown_rate = is_sound ? 0 : fmaxf(health->blown_rate, job->schedule.peak);
    if (is_sound) health->sound_step = step;
}

void checkpoint_save(RunFolder *run, Trainer *trainer, Job *job, int step, double loss) {
    const Model *model = &trainer->model;
    assess(job, step, loss);
    const char *folder = run->path;
    RunPath model_path = run_folder_model(run, step);
    StateRecord record = {
        .rank = ranks.rank,
        .ranks = ranks.count,
        .step = step,
        .has_master = true,
        // With ZeRO or without.
        .range = share_of_rank(&model->tensors, trainer->optimizer.kind, ranks.rank, ranks.count),
        .settings = settings_of_device(job, model),
        .history = job->history,
        .health = job->health,
        .plateau = job->plateau,
        .order_checksum = settings_order_checksum(job),
    };
    if (job->task.train.settings.shuffled) record.cursor = loader_cursor(&job->task.train);
    if (ranks.rank == 0) memcpy(record.references, job->task.references, sizeof record.references);
    if (ranks.rank == 0) run_folder_begin_checkpoint(run, step, ranks.count);
    ranks_wait();
    record.model_checksum = save_model(trainer, job, model_path.text, step, (Score){0});
    state_file_write(run_folder_state(folder, step, ranks.rank).text, &record, state_fetch,
                     &trainer->optimizer);
    free(record.settings);
    ranks_wait();
    if (ranks.rank != 0) return;
    run_folder_end_checkpoint(run, step);
    shard_marks_update(job, folder, step);
    report_saved(model_path.text);
    int seen = 1;
    while (seen < ranks.count && path_exists(run_folder_state(folder, step, seen).text)) seen++;
    if (seen == ranks.count)
        run_folder_prune(run, job->options, step, job->health.sound_step);
    else
        warn("%s: is not here, so the ranks do not share this folder. To resume, first copy every machine's "
             "files to all the others.",
             run_folder_state(folder, step, seen).text);
}

// ---- Finding

typedef struct {
    const char *folder;
    int step;
    Health health;
    Commitments commitments;
} Candidate;

// llm.c's files have no checksums, so their sizes and values are all there is to go by.
static void verify(void *context) {
    Candidate *candidate = context;
    RunPath model_path = run_folder_found_model(candidate->folder, candidate->step);
    ModelFile model = model_file_open(model_path.text);
    const Tensors *tensors = &model.tensors;
    size_t covered = 0;
    for (int rank = 0, count = 1; rank < count; rank++) {
        RunPath path = run_folder_state(candidate->folder, candidate->step, rank);
        StateRecord record = state_file_read(path.text, tensors);
        if (record.settings)
            state_file_verify(path.text);
        else
            state_file_read_arrays(path.text, &record, tensors, NULL, NULL);
        if (rank == 0) {
            count = record.ranks;
            candidate->health = record.health;
            candidate->commitments = settings_commitments(record.settings);
            if (!candidate->commitments.objective->uses_head) tensors_freeze_head(&model.tensors);
            if (!record.has_master) model_file_read(model_path.text, NULL, NULL);
            if (record.settings && record.model_checksum != model_file_checksum(model_path.text))
                fail(EXIT_BAD_INPUT, "%s: is damaged: its checksum is wrong. Restore it from a copy.",
                     model_path.text);
        }
        if (record.step != candidate->step || record.rank != rank || record.ranks != count ||
            record.range.first > covered || (rank == count - 1 && record.range.end != tensors->parameters))
            fail(EXIT_BAD_INPUT, "%s: belongs to another checkpoint. Restore the right one from a copy.",
                 path.text);
        covered = record.range.end;
        state_record_free(&record);
    }
    model_file_close(&model);
}

// The latest whole one below `limit`. Its step is -1 if there never was any.
static Candidate find_whole(const char *folder, int limit) {
    Candidate candidate = {.folder = folder, .step = run_folder_latest(folder, limit)};
    for (char *damage; candidate.step >= 0 && (damage = attempt(verify, &candidate)); free(damage)) {
        candidate.step = run_folder_latest(folder, candidate.step);
        if (candidate.step < 0)
            fail(EXIT_BAD_INPUT,
                 "%s There is no earlier checkpoint to go back to. To start again, choose another folder "
                 "with -o.",
                 damage);
        if (ranks.rank == 0) warn("%s Going back to the checkpoint of step %d.", damage, candidate.step);
    }
    return candidate;
}

Resumed checkpoint_find(const Options *options) {
    if (!options->resume) return (Resumed){.step = -1};
    bool trains = options->steps != 0;
    Candidate candidate = find_whole(options->output, INT_MAX);
    if (candidate.step >= 0 && trains && options->schedule.peak < candidate.health.blown_rate) {
        int blown = candidate.step;
        candidate = find_whole(options->output, candidate.health.sound_step + 1);
        if (ranks.rank == 0)
            warn("The loss had blown up by step %d, at a higher learning rate. Going back to step %d.", blown,
                 candidate.step < 0 ? 0 : candidate.step);
    }
    if (candidate.step < 0) return (Resumed){.step = -1};
    Commitments kept = candidate.commitments;
    RunPath model_path = run_folder_found_model(candidate.folder, candidate.step);
    Config saved = model_file_config(model_path.text),
           demo = options->demo ? config_from_descriptor(options->files.model, options->files.model) : saved;
    if (!config_equal(&saved, &demo))
        fail(EXIT_USAGE,
             "%s: was not trained on the built-in text. Repeat its command, with -i for its data.",
             options->output);
    if (trains && kept.optimizer == OPTIMIZER_MUON && options->optimizer != OPTIMIZER_MUON)
        fail(EXIT_USAGE,
             "%s: was trained with Muon, which keeps none of AdamW's second moments. Add --optimizer "
             "muon, or start a new run from this model with -e.",
             model_path.text);
    if (kept.objective != objective_of(options->task))
        fail(EXIT_USAGE,
             "%s: was trained with --task %s. Resume with that, or start a new run from this model with -e.",
             model_path.text, kept.objective->name);
    return (Resumed){candidate.step, format_text("%s", model_path.text), kept.keeps_false_negatives};
}

// ---- Restoring

static StateRecord read_record(const Trainer *trainer, const Job *job, int rank) {
    return state_file_read(run_folder_state(job->options->output, job->first_step, rank).text,
                           &trainer->model.tensors);
}

void checkpoint_restore_reference(const Trainer *trainer, Job *job) {
    Task *task = &job->task;
    if (!task->objective->score_reference) return;
    StateRecord first = read_record(trainer, job, 0);
    for (int split = 0; split < SPLITS; split++) {
        const Loader *loader = split == TRAINING ? &task->train : &task->val;
        Reference kept = task->references[split] = first.references[split];
        first.references[split].margins = NULL;
        bool is_same = !loader->pairs.records || (kept.count == loader->pairs.records &&
                                                  kept.checksum == loader_pairs_checksum(loader));
        if (!is_same)
            fail(EXIT_BAD_INPUT,
                 "%s: is not the %s data whose reference scores this run has saved for --task %s. Resume "
                 "with %s, or start a new run from this model with -e.",
                 loader->shards.items->path, split == TRAINING ? "training" : "validation",
                 task->objective->name, kept.count ? "the same data" : "--val-batches 0");
    }
    state_record_free(&first);
}

// Any rank may need any file, since the ranks that saved them may have been more or fewer.
static void restore_arrays(Trainer *trainer, const Job *job, const StateRecord *first) {
    optimizer_zero_moments(&trainer->optimizer); // a block of 8-bit ones may come in two parts
    const Model *model = &trainer->model;
    bool lacks_head = model->head.weight->is_frozen && !model->tensors.lora.rank;
    if (!first->has_master || lacks_head)
        model_file_read(job->files.model, state_store_weights, &trainer->optimizer);
    bool are_copies = !first->settings && !first->is_interleaved;
    for (int rank = 0; rank < (are_copies ? 1 : first->ranks); rank++) {
        StateRecord record = read_record(trainer, job, rank);
        state_file_read_arrays(run_folder_state(job->options->output, job->first_step, rank).text, &record,
                               &trainer->model.tensors, state_store, &trainer->optimizer);
        state_record_free(&record);
    }
}

static void restore_place(const Trainer *trainer, Job *job, const StateRecord *first, const char *settings) {
    if (!job->task.train.settings.shuffled) return;
    bool is_exact = (first->ranks == ranks.count || job->task.objective->shares_batches) &&
                    (!first->settings || first->order_checksum == settings_order_checksum(job));
    if (is_exact && !job->task.train.shards.is_one_text) {
        StateRecord own = read_record(trainer, job, ranks.rank);
        is_exact = loader_resume(&job->task.train, &own.cursor);
        state_record_free(&own);
        if (is_exact) return;
    }
    bool keeps_rows = job->task.train.shards.is_one_text && !job->task.objective->shares_batches &&
                      first->settings && settings_keep_rows(first->settings, settings);
    if (!is_exact && !keeps_rows)
        report_note("The data, batch size, sequence length, seed or number of ranks has changed, so the data "
                    "may come in a new order. Training continues %lld tokens into that order.",
                    (long long)job->history.tokens);
    loader_skip(&job->task.train, job->history.tokens);
}

void checkpoint_restore(RunFolder *run, Trainer *trainer, Job *job) {
    StateRecord first = read_record(trainer, job, 0);
    report_note("Resuming from %s.", job->files.model);
    job->history =
        first.settings ? first.history : (History){.tokens = job->first_step * job->tokens_per_step};
    job->health = first.health, job->plateau = first.plateau;
    if (!job->health.blown_rate) job->health.sound_step = job->first_step;
    if (job->task.keeps_false_negatives)
        report_note("This run began before false negatives were masked, so it still counts a duplicate of a "
                    "positive as a negative. A new run masks them.");
    char *settings = settings_of_device(job, &trainer->model);
    if (first.settings && job->steps > job->first_step) settings_report_changes(first.settings, settings);
    restore_arrays(trainer, job, &first);
    restore_place(trainer, job, &first, settings);
    free(settings);
    state_record_free(&first);
    // This may be its last step, and the run that saved it may have been killed before it pruned.
    if (ranks.rank == 0 && job->options->steps != 0)
        run_folder_prune(run, job->options, job->first_step, job->health.sound_step);
}
