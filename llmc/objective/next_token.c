// --task text and --task chat. The loss is the mean over a step's targets, however micro-batches and ranks
// share them.
#include "../base/fail.h"
#include "../network.h"
#include "task.h"

static void check_batch(int B, int T) {
    if ((int64_t)B * T > MAX_BATCH_TOKENS)
        fail(EXIT_USAGE, "-b %d -t %d: a batch can hold at most %d tokens. Lower -b, and accumulate with -d.",
             B, T, MAX_BATCH_TOKENS);
}

static BatchRoom batch_room(const Task *task, bool trains, int enough_tokens) {
    (void)trains, (void)enough_tokens;
    return (BatchRoom){task->B, task->T, .is_packed = false};
}

// The micro-batches' losses are summed in place, so what the first does not overwrite must be cleared.
static void forward_to_losses(Pass *pass, float dloss, bool accumulate) {
    const Model *model = pass->model;
    pass->accumulate = accumulate;
    if (!accumulate && (size_t)pass->scored_rows < loss_rows(model))
        model->ops->zero(model->losses, loss_rows(model) * sizeof(float));
    network_forward(pass);
    head_losses(pass, dloss);
}

static Tally gradients(Task *task, const Optimizer *optimizer) {
    Pass *pass = &task->last_pass;
    int64_t targets = 0, all = (int64_t)task->batches_per_step * task->B;
    for (int64_t left = all; left > 0; left -= pass->B) {
        *pass = batch_upload(optimizer->model, loader_next(&task->train, left));
        pass->balance = task->balance / (float)(task->batches_per_step * batches_at_once(task));
        forward_to_losses(pass, 1 / (float)task->train.step_targets, left < all);
        network_backward(pass, optimizer, left == pass->B);
        targets += pass->targets;
    }
    return (Tally){targets, 0};
}

static double last_loss(Task *task, const Model *model) {
    forward_to_losses(&task->last_pass, 0, false);
    return download_outcome(model, (Tally){task->last_pass.targets, 0}).loss;
}

static Validation validate(Task *task, const Model *model) {
    int64_t targets = 0;
    loader_rewind(&task->val);
    for (int64_t all = task->val_batches * task->B, left = all; left > 0;) {
        Pass pass = batch_upload(model, loader_next(&task->val, left));
        forward_to_losses(&pass, 0, left < all);
        targets += pass.targets, left -= pass.B;
    }
    return (Validation){.loss = download_outcome(model, (Tally){targets, 0}).loss};
}

const Objective next_token = {.name = "text",
                              .shard_kinds = 1 << SHARD_OF_TEXT | 1 << SHARD_OF_CHATS,
                              .uses_head = true,
                              .check_batch = check_batch,
                              .batch_room = batch_room,
                              .gradients = gradients,
                              .last_loss = last_loss,
                              .validate = validate};
