#include "embedder.h"

#include <stdlib.h>

#include "../base/fail.h"
#include "../ranks/ranks.h"

// A text belongs to the rank whose share of the tokens holds its middle.
static int first_text_of(const Texts *texts, int rank) {
    const int64_t *starts = texts->starts;
    int text = 0;
    while (text < texts->count &&
           (starts[text] + starts[text + 1]) * ranks.count < 2 * starts[texts->count] * rank)
        text++;
    return text;
}

// Pass i takes the texts from edges[i] up to edges[i + 1].
typedef struct {
    int *edges, passes;
} Cut;

// A rank with no texts still has a pass, of padding alone, since the others wait for its gradients.
static Cut cut_into_passes(const Model *model, const Texts *texts) {
    int text = first_text_of(texts, ranks.rank), end = first_text_of(texts, ranks.rank + 1);
    Cut cut = {host_allocate((size_t)(end - text) + 2, sizeof(int)), 0};
    cut.edges[0] = text;
    do {
        int64_t limit = texts->starts[text] + (int64_t)model->B * model->T;
        while (text < end && texts->starts[text + 1] <= limit) text++;
        cut.edges[++cut.passes] = text;
    } while (text < end);
    return cut;
}

// Pooling is an embedding's backward pass, with a text for an id, and its gradient is a look-up.
static void pool_forward(const Model *pass, const Texts *texts) {
    pass->ops->embedding_backward(&(EmbeddingBackward){
        .dtable = pass->a.pooled,
        .dout = pass->a.lnf.rows,
        .ids = pass->a.text_of,
        .order = pass->a.by_text,
        .N = pass->T,
        .C = pass->config.C,
        .frozen_id = texts->count,
        .scale = 1,
    });
}

static void pool_backward(const Model *pass) {
    pass->ops->embedding_forward(&(EmbeddingForward){
        .out = pass->a.dnarrow,
        .tokens = pass->a.text_of,
        .wte = pass->a.pooled,
        .N = pass->T,
        .C = pass->config.C,
        .scale = 1,
    });
}

// to = from * factor / the text's length
static void divide_by_lengths(float *to, const float *from, float factor, const Texts *texts, int C) {
    for (int text = 0; text < texts->count; text++) {
        float scale = factor / (float)text_length(texts, text);
        for (int c = 0; c < C; c++) *to++ = *from++ * scale;
    }
}

// The first pass is the fullest, and comes last here, so that its activations are the ones still there.
float *embedder_forward(const Passes *passes, const Model *model, const Texts *texts) {
    size_t count = (size_t)texts->count * (size_t)model->config.C;
    model->ops->zero(model->a.pooled, count * sizeof(float));
    Cut cut = cut_into_passes(model, texts);
    for (int i = cut.passes - 1; i >= 0; i--) {
        Model pass = texts_upload(model, texts, cut.edges[i], cut.edges[i + 1]);
        passes->forward(&pass, whole_batch(&pass));
        pool_forward(&pass, texts);
    }
    free(cut.edges);

    float *embeddings = host_allocate(count, sizeof *embeddings);
    ranks_sum_to_host(model->ops, embeddings, model->a.pooled,
                      count); // each text is zero on all ranks but one
    divide_by_lengths(embeddings, embeddings, 1, texts, model->config.C);
    return embeddings;
}

// With a last row of zeros, for padding.
static void upload_gradients(const Model *model, const Texts *texts, const float *gradients, float factor) {
    size_t count = ((size_t)texts->count + 1) * (size_t)model->config.C;
    float *rows = host_allocate(count, sizeof *rows);
    divide_by_lengths(rows, gradients, factor, texts, model->config.C);
    narrow_from_fp32(model->ops->precision, rows, count);
    model->ops->upload(model->a.pooled, rows, bytes_of(model, count));
    free(rows);
}

void embedder_backward(const Passes *passes, const Optimizer *optimizer, const Texts *texts,
                       const float *gradients, float factor, bool accumulate, bool is_last_batch) {
    const Model *model = optimizer->model;
    upload_gradients(model, texts, gradients, factor);
    Cut cut = cut_into_passes(model, texts);
    for (int i = 0; i < cut.passes; i++) {
        Model pass = texts_upload(model, texts, cut.edges[i], cut.edges[i + 1]);
        if (i > 0) passes->forward(&pass, whole_batch(&pass));
        pool_backward(&pass);
        passes->backward(&pass, optimizer, accumulate || i > 0, is_last_batch && i == cut.passes - 1);
    }
    free(cut.edges);
}
