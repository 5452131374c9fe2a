#include "settings.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "../base/checksum.h"
#include "../base/fail.h"
#include "../options/flags.h"

static const char MASKS[] = "false negatives=masked\n";

// With what the job made of those that were left to it.
static Options settled_options(const Job *job, const Backend *ops) {
    Options options = *job->options;
    options.task = parse_choice("--task", objective_of(options.task)->name, TASK_NAMES); // chat is text
    options.T = job->task.T, options.steps = job->steps, options.val_batches = job->val_limit;
    options.tokens_per_step = job->tokens_per_step < INT_MAX ? (int)job->tokens_per_step : INT_MAX;
    options.precision = (int)ops->precision;
    return options;
}

static char *settings_of_job(const Job *job, const Options *options, FlagUse use) {
    const Shards *train = &job->task.train.shards;
    char *flags = flags_spell(options, use);
    char *all =
        format_text("the training data=%lld tokens in %d shard%s with checksum %08x\n"
                    "the number of ranks=%d\n%sthe validation data=%lld tokens with checksum %08x\n%s",
                    (long long)train->tokens, train->count, train->count == 1 ? "" : "s", job->data_checksum,
                    ranks.count, flags, (long long)job->task.val.shards.tokens, job->val_checksum,
                    job->task.keeps_false_negatives ? "" : MASKS);
    free(flags);
    return all;
}

// For free().
static char *line_of(const char *data, DeepChecksum deep) {
    if (deep.kind == NOTHING_DEEPER) return format_text("%s", "");
    return format_text("the checksum of the %s shards' %s=%08x\n", data,
                       deep.kind == OF_CONTENTS ? "contents" : "modification times", deep.value);
}

char *settings_of_device(const Job *job, const Model *model) {
    const char *device = model->ops->name;
    Options options = settled_options(job, model->ops);
    options.slice = model->B, options.head_rows = model->head.chunk;
    char *of_job = settings_of_job(job, &options, RECORDED);
    char *of_data = line_of("training", job->deep_data_checksum),
         *of_val = line_of("validation", job->deep_val_checksum);
    char *all = format_text("%s%s%sthe device=%.*s%s\n", of_job, of_data, of_val, (int)strcspn(device, ",\n"),
                            device, strchr(device, ',') ? ")" : ""); // not its threads
    free(of_val);
    free(of_data);
    free(of_job);
    return all;
}

static const char *next_line(const char *line) {
    line += strcspn(line, "\n");
    return line + (*line == '\n');
}

Commitments settings_commitments(const char *settings) {
    if (!settings) settings = "";
    Options options = flags_chosen_in(settings);
    const Objective *objective = objective_of(options.task);
    return (Commitments){objective, (OptimizerKind)options.optimizer,
                         objective == &matched_pairs && !strstr(settings, MASKS)};
}

// The line that starts with those characters of `name`, or an empty string.
static const char *line_named(const char *settings, const char *name, size_t length) {
    while (*settings && strncmp(settings, name, length) != 0) settings = next_line(settings);
    return settings;
}

static bool is_same_line(const char *a, const char *b) { return strncmp(a, b, strcspn(b, "\n") + 1) == 0; }

void settings_report_changes(const char *before, const char *now) {
    for (; *now; now = next_line(now)) {
        int name = (int)strcspn(now, "=") + 1, length = (int)strcspn(now, "\n");
        const char *old = line_named(before, now, (size_t)name);
        if (*old && !is_same_line(old, now))
            report_note("Changed since the checkpoint: %.*s was %.*s, and is now %.*s.", name - 1, now,
                        (int)strcspn(old + name, "\n"), old + name, length - name, now + name);
    }
}

bool settings_keep_rows(const char *before, const char *now) {
    static const char *const names[] = {"the training data=", "-t=", "-d=", "--pack=", "--seed=", NULL};
    for (const char *const *name = names; *name; name++)
        if (!is_same_line(line_named(before, *name, strlen(*name)), line_named(now, *name, strlen(*name))))
            return false;
    return true;
}

uint32_t settings_order_checksum(const Job *job) {
    int numbers[] = {job->task.B, job->task.T, job->options->seed, batches_at_once(&job->task)};
    return checksum_add(job->data_checksum, numbers, sizeof numbers) + (uint32_t)job->options->pack;
}

uint32_t settings_job_checksum(const Job *job, const Backend *ops) {
    Options options = settled_options(job, ops);
    int numbers[] = {job->first_step, job->hellaswag.count, job->shards_state, options.output != NULL};
    char *text = settings_of_job(job, &options, AGREED);
    uint32_t checksum = checksum_add(0, text, strlen(text));
    free(text);
    checksum = checksum_add(checksum ^ job->base.checksum, &job->base.lora, sizeof job->base.lora);
    checksum = checksum_add(checksum, &job->schedule, sizeof job->schedule);
    return checksum_add(checksum_add(checksum, numbers, sizeof numbers), &job->config, sizeof job->config);
}
