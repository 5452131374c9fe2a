#include "batch.h"

#include <stdlib.h>
#include <string.h>

#include "../base/fail.h"

void upload_words(const Model *model, int32_t *device, const int32_t *words, int count) {
    model->ops->upload(device, words, (size_t)count * sizeof *words);
}

// A counting sort lets an embedding's backward pass sum each id's rows in a fixed order, with no atomics.
static void upload_order(const Model *model, int32_t *device, const int32_t *ids, int N, int limit) {
    int32_t *before = model->host_counts; // how many rows sort before each id
    memset(before, 0, ((size_t)limit + 1) * sizeof *before);
    for (int i = 0; i < N; i++) before[ids[i] + 1]++;
    for (int id = 1; id < limit; id++) before[id] += before[id - 1];
    for (int i = 0; i < N; i++) model->host_order[before[ids[i]]++] = i;
    upload_words(model, device, model->host_order, N);
}

static void upload_picks(const Pass *pass, const int32_t *targets) {
    const Model *model = pass->model;
    int32_t *words = memset(model->host_order, 0, (size_t)pass->scored_rows * sizeof *words);
    for (int row = 0, place = 0; row < pass->N; row++)
        if (targets[row] != NO_TARGET) words[place++] = row;
    upload_words(model, model->head.picks, words, pass->scored_rows);
    for (int place = 0; place < pass->scored_rows; place++)
        words[place] = place < pass->targets ? targets[words[place]] : NO_TARGET;
    upload_words(model, model->head.targets, words, pass->scored_rows);
    for (int row = 0, place = 0; row < pass->N; row++)
        words[row] = targets[row] != NO_TARGET ? place++ : pass->scored_rows;
    upload_words(model, model->head.unpicks, words, pass->N);
}

void download_row_losses(const Pass *pass, const int32_t *targets, float *losses) {
    const Model *model = pass->model;
    bool picks = pass->scored_rows < pass->N;
    model->ops->download(model->host_losses, model->losses, (size_t)pass->scored_rows * sizeof(float));
    for (int row = 0, place = 0; row < pass->N; row++)
        if (targets[row] != NO_TARGET) losses[row] = model->host_losses[picks ? place++ : row];
}

void upload_row_weights(Pass *pass, const int32_t *targets, const float *weights, float *device) {
    bool picks = pass->scored_rows < pass->N;
    float *picked = host_allocate((size_t)pass->scored_rows, sizeof *picked);
    for (int row = 0, place = 0; row < pass->N; row++)
        if (targets[row] != NO_TARGET) picked[picks ? place++ : row] = weights[row];
    pass->model->ops->upload(device, picked, (size_t)pass->scored_rows * sizeof *picked);
    pass->weights = device;
    free(picked);
}

// On a GPU in bf16, each size of a GEMM is tuned, so there should be few.
int round_size(const Model *model, int size, int most) {
    int unit = model->ops->is_gpu && model->ops->precision == PRECISION_BF16 ? 256 : 8;
    while (unit >= 256 && size > 64 * unit) unit *= 2;
    return min((max(size, 1) + unit - 1) / unit * unit, most);
}

static int latest_rows;
int rows_of_latest_pass(void) { return latest_rows; }

Pass inputs_upload(const Model *model, Batch batch) {
    int N = latest_rows = batch.B * batch.T;
    upload_words(model, model->tokens, batch.inputs, N);
    upload_words(model, model->positions, batch.positions, N);
    if (model->wte->grad) upload_order(model, model->by_token, batch.inputs, N, model->config.V);
    if (model->wpe->grad) upload_order(model, model->by_position, batch.positions, N, model->T);
    return (Pass){model, batch.B, batch.T, .N = N};
}

static int32_t *shortened(const int32_t *rows, Batch batch, int T) {
    int32_t *copy = host_allocate((size_t)batch.B * (size_t)T, sizeof *copy);
    for (ptrdiff_t b = 0; b < batch.B; b++)
        memcpy(copy + b * T, rows + b * batch.T, (size_t)T * sizeof *copy);
    return copy;
}

Pass batch_upload(const Model *model, Batch batch) {
    int count = 0, used = 0;
    for (int row = 0; row < batch.B * batch.T; row++)
        if (batch.targets[row] != NO_TARGET) count++, used = max(used, row % batch.T + 1);
    int T = round_size(model, used, batch.T);
    int32_t *inputs = shortened(batch.inputs, batch, T), *targets = shortened(batch.targets, batch, T),
            *positions = shortened(batch.positions, batch, T);
    Pass pass = inputs_upload(model, (Batch){inputs, targets, positions, batch.B, T});
    pass.targets = count, pass.scored_rows = round_size(model, count, pass.N);
    if (pass.scored_rows < pass.N)
        upload_picks(&pass, targets);
    else
        upload_words(model, model->head.targets, targets, pass.N);
    free(inputs);
    free(targets);
    free(positions);
    return pass;
}
