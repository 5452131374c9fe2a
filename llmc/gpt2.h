// The tensors of a run, all in one arena. train_gpt2.hip computes with them.
#pragma once

#include "arena.h"
#include "job.h"
#include "muon.h"
#include "precision.h"

typedef struct {
    void *out;          // (N, C)
    float *mean, *rstd; // (N)
} Normed;

// What a block's forward pass keeps for its backward pass.
typedef struct {
    void *input; // (N, C) the residual stream
    Normed ln1;
    void *qkv;       // (N, 3C)
    void *attention; // (N, C)
    float *lse;      // (B, NH, Tp)
    void *attended;  // (N, C) the residual stream after attention
    Normed ln2;
    void *fc, *gelu; // (N, 4C)
} Block;

typedef struct {
    const Backend *ops;
    Config config;
    int B, T;
    int head_rows; // the LM head takes this many tokens at a time, so the logits are never whole
    Recompute recompute;
    Optimizer optimizer;
    size_t parameter_count;
    Arena arena;

    void *params;  // (P) in the back end's precision
    float *master; // (P) in fp32, where it is params itself
    float *grads, *m, *v;
    MuonScratch muon;

    int32_t *tokens; // (N + 1) the inputs, and one further on their targets
    int32_t *order;  // (N) the inputs' positions, sorted by token
    Block *blocks;   // (L + 1) the last has only an input: the output of the one before
    Normed lnf;
    void *logits;   // (head_rows, Vp)
    float *results; // (N + 1) each token's loss, then the gradient norm: one download fetches both

    // Gradients of activations. Every block uses the same ones.
    void *dresidual, *dnarrow; // (N, C)
    void *dwide;               // (N, 4C)
    float *delta;              // (B, NH, Tp)
    void *workspace;

    int32_t *host_order, *host_token_counts;
    float *host_results;
} GPT2;

GPT2 gpt2_create(const Backend *ops, const Job *job, const Options *options);
void gpt2_free(GPT2 *model);

// Takes over `parameters`, and frees them before the optimizer's memory is touched.
void gpt2_start_from(GPT2 *model, float *parameters);

static inline int min(int a, int b) { return a < b ? a : b; }

static inline size_t bytes_of(const GPT2 *model, size_t count) {
    return count * precision_bytes(model->ops->precision);
}

// Where row `row` of a tensor that is `width` wide begins.
static inline void *at_row(const GPT2 *model, void *tensor, int row, int width) {
    return (char *)tensor + bytes_of(model, (size_t)row * (size_t)width);
}

// One layer's tensor of one kind.
typedef struct {
    void *value;
    float *grad;
    size_t offset; // among all parameters
    int rows, columns;
} Parameter;

static inline Parameter parameter(const GPT2 *model, TensorKind kind, int layer) {
    Tensor tensor = model_tensor(&model->config, kind);
    size_t offset = tensor.offset + (size_t)layer * tensor_layer_size(tensor);
    return (Parameter){(char *)model->params + bytes_of(model, offset), model->grads + offset, offset,
                       tensor.rows, tensor.columns};
}
