#include "batch.h"

#include <string.h>

static void upload_words(const Model *model, int32_t *device, const int32_t *words, int count) {
    model->ops->upload(device, words, (size_t)count * sizeof *words);
}

// A counting sort lets an embedding's backward pass sum each id's rows in a fixed order, with no atomics.
static void upload_order(const Model *model, int32_t *device, const int32_t *ids, int limit) {
    int N = model->B * model->T;
    int32_t *before = model->host_counts; // how many rows sort before each id
    memset(before, 0, ((size_t)limit + 1) * sizeof *before);
    for (int i = 0; i < N; i++) before[ids[i] + 1]++;
    for (int id = 1; id < limit; id++) before[id] += before[id - 1];
    for (int i = 0; i < N; i++) model->host_order[before[ids[i]]++] = i;
    upload_words(model, device, model->host_order, N);
}

static void upload_picks(const Model *model, const int32_t *targets) {
    int N = model->B * model->T;
    int32_t *words = memset(model->host_order, 0, (size_t)model->scored_rows * sizeof *words);
    for (int row = 0, place = 0; row < N; row++)
        if (targets[row] != NO_TARGET) words[place++] = row;
    upload_words(model, model->a.picks, words, model->scored_rows);
    for (int place = 0; place < model->scored_rows; place++)
        words[place] = place < model->targets ? targets[words[place]] : NO_TARGET;
    upload_words(model, model->a.targets, words, model->scored_rows);
    for (int row = 0, place = 0; row < N; row++)
        words[row] = targets[row] != NO_TARGET ? place++ : model->scored_rows;
    upload_words(model, model->a.unpicks, words, N);
}

Model batch_upload(const Model *model, Batch batch) {
    Model pass = *model;
    int N = batch.B * model->T;
    pass.B = batch.B, pass.targets = 0;
    upload_words(model, model->a.tokens, batch.inputs, N);
    upload_words(model, model->a.positions, batch.positions, N);
    if (tensor(model, WTE, 0)->grad) upload_order(&pass, model->a.by_token, batch.inputs, model->config.V);
    if (tensor(model, WPE, 0)->grad) upload_order(&pass, model->a.by_position, batch.positions, model->T);

    // In bf16 each size of a product is tuned, so there should be few.
    int unit = model->ops->precision == PRECISION_FP32 ? 8 : 256;
    for (int row = 0; row < N; row++) pass.targets += batch.targets[row] != NO_TARGET;
    pass.scored_rows = min((max(pass.targets, 1) + unit - 1) / unit * unit, N);
    if (pass.scored_rows < N)
        upload_picks(&pass, batch.targets);
    else
        upload_words(model, model->a.targets, batch.targets, N);
    return pass;
}
