#include "task.h"

#include <math.h>
#include <stdlib.h>

#include "../base/fail.h"
#include "../base/paths.h"
#include "../machine/stop_signal.h"
#include "../network.h"
#include "../ranks/parallel.h"
#include "../ranks/ranks.h"

static const Objective *const objectives[] = {&next_token,    &next_token, &scored_pairs,
                                              &matched_pairs, &dpo,        &orpo};

const Objective *objective_of(int index) { return objectives[index]; }

int batches_at_once(const Task *task) { return task->objective->shares_batches ? 1 : ranks.count; }

static bool learns_from(const Objective *objective, ShardKind kind) {
    return objective->shard_kinds >> kind & 1;
}

Loader task_open_loader(const Task *task, Shards shards, LoaderSettings settings) {
    const Objective *const *needed = objectives;
    while (!learns_from(*needed, shards.kind)) needed++;
    if (!learns_from(task->objective, shards.kind))
        fail(EXIT_BAD_INPUT, "%s: holds %s, which --task %s cannot learn from. Use --task %s, or other data.",
             shards.items->path, shard_kind_name(shards.kind), task->objective->name, (*needed)->name);
    char *folder = folder_of(shards.items->path);
    hold_folder(folder); // each shard is opened again whenever it is read
    free(folder);
    settings.B = task->B, settings.T = task->T;
    settings.ranks = batches_at_once(task), settings.rank = ranks.rank % settings.ranks;
    return loader_open(shards, settings);
}

void task_close(Task *task) {
    loader_close(&task->train);
    loader_close(&task->val);
    for (int split = 0; split < SPLITS; split++) free(task->references[split].margins);
}

Tally task_gradients(Task *task, const Optimizer *optimizer) {
    Tally tally = task->objective->gradients(task, optimizer);
    measure_gradients(optimizer);
    return tally;
}

static const float *download_losses(const Model *model) {
    model->ops->download(model->host_losses, model->losses, (loss_rows(model) + 1) * sizeof(float));
    return model->host_losses;
}

Outcome download_outcome(const Model *model, Tally tally) {
    size_t N = loss_rows(model);
    const float *losses = download_losses(model);
    for (size_t i = 0; i < N; i++) tally.sum += losses[i];
    double all[] = {tally.sum, (double)tally.count, stop_signal()};
    ranks_sum(all, 3);
    return (Outcome){all[0] / fmax(all[1], 1), losses[N], all[2] > 0};
}

const float *token_losses(const Model *model, Batch batch) {
    Pass pass = batch_upload(model, batch);
    network_forward(&pass);
    head_losses(&pass, 0);
    return download_losses(model);
}
