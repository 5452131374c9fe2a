#include "batch.h"

#include <stdlib.h>
#include <string.h>

#include "../base/fail.h"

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

// In bf16 each size of a product is tuned, so there should be few.
static int round_size(const Model *model, int size, int most) {
    int unit = model->ops->precision == PRECISION_FP32 ? 8 : 256;
    while (unit >= 256 && size > 64 * unit) unit *= 2;
    return min((max(size, 1) + unit - 1) / unit * unit, most);
}

static int latest_rows;
int rows_of_latest_pass(void) { return latest_rows; }

static void upload_inputs(const Model *pass, const int32_t *tokens, const int32_t *positions, int longest) {
    int N = latest_rows = pass->B * pass->T;
    upload_words(pass, pass->a.tokens, tokens, N);
    upload_words(pass, pass->a.positions, positions, N);
    if (tensor(pass, WTE, 0)->grad) upload_order(pass, pass->a.by_token, tokens, pass->config.V);
    if (tensor(pass, WPE, 0)->grad) upload_order(pass, pass->a.by_position, positions, longest);
}

static void upload(Model *pass, Batch batch) {
    int N = pass->B * pass->T;
    upload_inputs(pass, batch.inputs, batch.positions, pass->T);
    pass->scored_rows = round_size(pass, pass->targets, N);
    if (pass->scored_rows < N)
        upload_picks(pass, batch.targets);
    else
        upload_words(pass, pass->a.targets, batch.targets, N);
}

static int32_t *shortened(const int32_t *rows, const Model *pass, int T) {
    int32_t *copy = host_allocate((size_t)pass->B * (size_t)pass->T, sizeof *copy);
    for (ptrdiff_t b = 0; b < pass->B; b++)
        memcpy(copy + b * pass->T, rows + b * T, (size_t)pass->T * sizeof *copy);
    return copy;
}

Model batch_upload(const Model *model, Batch batch) {
    Model pass = *model;
    int T = model->T, used = 0;
    pass.B = batch.B, pass.targets = 0;
    for (int row = 0; row < batch.B * T; row++)
        if (batch.targets[row] != NO_TARGET) pass.targets++, used = max(used, row % T + 1);
    pass.T = round_size(model, used, T);
    int32_t *inputs = shortened(batch.inputs, &pass, T), *targets = shortened(batch.targets, &pass, T),
            *positions = shortened(batch.positions, &pass, T);
    upload(&pass, (Batch){inputs, targets, positions, batch.B});
    free(inputs);
    free(targets);
    free(positions);
    return pass;
}

Model texts_upload(const Model *model, const Texts *texts, int first, int end) {
    Model pass = *model;
    int used = (int)(texts->starts[end] - texts->starts[first]), row = 0;
    pass.B = 1, pass.T = round_size(model, used, model->B * model->T);
    size_t N = (size_t)pass.T;
    int32_t *tokens = host_allocate(4 * N, sizeof *tokens), *positions = tokens + N, *text_of = positions + N,
            *by_text = text_of + N;
    memcpy(tokens, text_tokens(texts, first), (size_t)used * sizeof *tokens);
    for (int text = first; text < end; text++)
        for (int position = 0; position < text_length(texts, text); position++, row++)
            positions[row] = position, text_of[row] = text;
    for (; row < pass.T; row++) text_of[row] = texts->count;
    for (row = 0; row < pass.T; row++) by_text[row] = row;
    upload_inputs(&pass, tokens, positions, model->T);
    upload_words(&pass, pass.a.text_of, text_of, pass.T);
    upload_words(&pass, pass.a.by_text, by_text, pass.T);
    free(tokens);
    return pass;
}
