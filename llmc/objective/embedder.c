#include "embedder.h"

#include <stdlib.h>
#include <string.h>

#include "../base/fail.h"
#include "../network.h"
#include "../ranks/ranks.h"
#include "micro_batches.h"

void pooling_lay_out(Pooling *pooling, const Model *model, int most_texts, Arena *arena) {
    pooling->model = model;
    arena->kind = ACTIVATIONS;
    pooling->text_of = arena_take(arena, most_rows(model) * sizeof(int32_t));
    pooling->by_text = arena_take(arena, most_rows(model) * sizeof(int32_t));
    pooling->sums = arena_take(arena, ((size_t)most_texts + 1) * (size_t)model->config.C * sizeof(float));
}

static bool is_pooled(PoolingMode mode, int position, int length) {
    return mode == POOL_MEAN || position == (mode == POOL_FIRST ? 0 : length - 1);
}

// The texts from `first` up to `end`, as one sequence. The rows that are not pooled, such as its padding,
// belong to text `texts->count`.
static Pass upload_texts(const Pooling *pooling, const Texts *texts, int first, int end) {
    const Model *model = pooling->model;
    int used = (int)(texts->starts[end] - texts->starts[first]), row = 0, sorted = 0;
    int N = round_size(model, used, model->B * model->T);
    int32_t *tokens = host_allocate(4 * (size_t)N, sizeof *tokens), *positions = tokens + N,
            *text_of = positions + N, *by_text = text_of + N;
    memcpy(tokens, text_tokens(texts, first), (size_t)used * sizeof *tokens);
    for (int i = 0; i < N; i++) text_of[i] = texts->count;
    for (int text = first; text < end; text++)
        for (int position = 0; position < text_length(texts, text); position++, row++) {
            positions[row] = position;
            if (is_pooled(pooling->mode, position, text_length(texts, text)))
                text_of[row] = text, by_text[sorted++] = row;
        }
    for (row = 0; row < N; row++)
        if (text_of[row] == texts->count) by_text[sorted++] = row;
    Pass pass = inputs_upload(model, (Batch){.inputs = tokens, .positions = positions, .B = 1, .T = N});
    upload_words(model, pooling->text_of, text_of, N);
    upload_words(model, pooling->by_text, by_text, N);
    free(tokens);
    return pass;
}

// Pooling is an embedding's backward pass, with a text for an id, and its gradient is a look-up.
static void pool_forward(const Pass *pass, const Pooling *pooling, const Texts *texts) {
    pass->model->ops->embedding_backward(&(EmbeddingBackward){
        .dtable = pooling->sums,
        .dout = pass->model->final_norm.rows,
        .ids = pooling->text_of,
        .order = pooling->by_text,
        .N = pass->N,
        .C = pass->model->config.C,
        .frozen_id = texts->count,
        .scale = 1,
    });
}

static void pool_backward(const Pass *pass, const Pooling *pooling) {
    pass->model->ops->embedding_forward(&(EmbeddingForward){
        .out = pass->model->dnarrow,
        .tokens = pooling->text_of,
        .wte = pooling->sums,
        .N = pass->N,
        .C = pass->model->config.C,
        .scale = 1,
    });
}

// to = from * factor / the number of the text's pooled tokens
static void average(const Pooling *pooling, const Texts *texts, float *to, const float *from, float factor) {
    for (int text = 0; text < texts->count; text++) {
        float scale = pooling->mode == POOL_MEAN ? factor / (float)text_length(texts, text) : factor;
        for (int c = 0; c < pooling->model->config.C; c++) *to++ = *from++ * scale;
    }
}

// The first micro-batch is the fullest, and comes last here, so that its activations are the ones kept.
float *embedder_forward(const Pooling *pooling, const Texts *texts) {
    const Model *model = pooling->model;
    size_t count = (size_t)texts->count * (size_t)model->config.C;
    model->ops->zero(pooling->sums, count * sizeof(float));
    Cut cut = cut_into_micro_batches(model, texts->starts, texts->count);
    for (int i = cut.count - 1; i >= 0; i--) {
        Pass pass = upload_texts(pooling, texts, cut.edges[i], cut.edges[i + 1]);
        network_forward(&pass);
        pool_forward(&pass, pooling, texts);
    }
    free(cut.edges);

    float *embeddings = host_allocate(count, sizeof *embeddings);
    // Each text is zero on all ranks but one.
    ranks_sum_to_host(model->ops, embeddings, pooling->sums, count);
    average(pooling, texts, embeddings, embeddings, 1);
    return embeddings;
}

// With a last row of zeros, for the rows that are not pooled.
static void upload_gradients(const Pooling *pooling, const Texts *texts, const float *gradients,
                             float factor) {
    const Model *model = pooling->model;
    size_t count = ((size_t)texts->count + 1) * (size_t)model->config.C;
    float *rows = host_allocate(count, sizeof *rows);
    average(pooling, texts, rows, gradients, factor);
    narrow_from_fp32(model->ops->precision, rows, count);
    model->ops->upload(pooling->sums, rows, bytes_of(model, count));
    free(rows);
}

void embedder_backward(const Pooling *pooling, const Optimizer *optimizer, const Texts *texts,
                       const float *gradients, float factor, bool accumulate, bool is_last_batch) {
    upload_gradients(pooling, texts, gradients, factor);
    Cut cut = cut_into_micro_batches(pooling->model, texts->starts, texts->count);
    for (int i = 0; i < cut.count; i++) {
        Pass pass = upload_texts(pooling, texts, cut.edges[i], cut.edges[i + 1]);
        if (i > 0) network_forward(&pass);
        pool_backward(&pass, pooling);
        pass.accumulate = accumulate || i > 0;
        network_backward(&pass, optimizer, is_last_batch && i == cut.count - 1);
    }
    free(cut.edges);
}
