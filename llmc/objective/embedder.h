// The model as an embedder: a text's embedding is the mean of the final norm's outputs over its pooled
// tokens, which are all of them, the first or the last.
//
// Ranks share a batch's texts by their tokens, and each packs its own into micro-batches. A loss on
// embeddings needs all of them before any gradient exists, so every micro-batch but one goes forward twice,
// which is Gao et al.'s gradient cache. How the texts are divided changes nothing.
#pragma once

#include "../data/texts.h"
#include "../optim/optimizer.h"

typedef enum { POOL_MEAN, POOL_FIRST, POOL_LAST } PoolingMode;
#define POOLING_NAMES "mean|first|last"

typedef struct {
    PoolingMode mode;
    const Model *model;
    int32_t *text_of, *by_text; // (N) the text that each row is pooled into, and the rows sorted by that
    float *sums; // (texts + 1, C) of each text's rows; then its gradient, in the back end's precision
} Pooling;

void pooling_lay_out(Pooling *pooling, const Model *model, int most_texts, Arena *arena);

// Returns (texts, C) for free(), the same on every rank.
float *embedder_forward(const Pooling *pooling, const Texts *texts);

// Straight after that, from the embeddings' gradients, times `factor`, to the parameters'.
void embedder_backward(const Pooling *pooling, const Optimizer *optimizer, const Texts *texts,
                       const float *gradients, float factor, bool accumulate, bool is_last_batch);
