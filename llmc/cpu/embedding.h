// Token and position embeddings.
#pragma once

#include "ops.h"
#include "pool.h"
#include "vector.h"

static void embed_rows(const void *context, int begin, int end) {
    const EmbeddingForward *op = context;
    Index C = op->C;
    for (Index n = begin; n < end; n++) {
        float *out = (float *)op->out + n * C;
        write_row(out, (const float *)op->wte + op->tokens[n] * C, C, false);
        write_row(out, (const float *)op->wpe + n % op->T * C, C, true);
    }
}

static void embedding_forward(const EmbeddingForward *op) { parallel_for(op->B * op->T, embed_rows, op); }

// Whichever thread has a token's first place in `order` adds all of that token's rows.
static void sum_token_gradients(const void *context, int begin, int end) {
    const EmbeddingBackward *op = context;
    const int32_t *tokens = op->tokens, *order = op->order;
    Index N = (Index)op->B * op->T, C = op->C;
    for (Index first = begin; first < end; first++) {
        int32_t token = tokens[order[first]];
        if (first > 0 && tokens[order[first - 1]] == token) continue;
        for (Index i = first; i < N && tokens[order[i]] == token; i++)
            write_row(op->dwte + token * C, (const float *)op->dout + order[i] * C, C, true);
    }
}

static void sum_position_gradients(const void *context, int begin, int end) {
    const EmbeddingBackward *op = context;
    Index T = op->T, C = op->C;
    for (Index t = begin; t < end; t++)
        for (Index b = 0; b < op->B; b++)
            write_row(op->dwpe + t * C, (const float *)op->dout + (b * T + t) * C, C,
                      op->accumulate || b > 0);
}

static void embedding_backward(const EmbeddingBackward *op) {
    parallel_for(op->B * op->T, sum_token_gradients, op);
    parallel_for(op->T, sum_position_gradients, op);
}
