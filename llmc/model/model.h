// A model on a device: its tensors, and the activations of one slice of a batch. train_gpt2.hip computes with
// them.
#pragma once

#include "../base/arena.h"
#include "precision.h"
#include "tensors.h"

typedef enum { RECOMPUTE_NOTHING, RECOMPUTE_ACTIVATION, RECOMPUTE_NORMS, RECOMPUTE_BLOCKS } Recompute;

// The choices that trade speed for memory. None changes what is learned.
typedef struct {
    int slice;     // sequences at a time, out of a batch
    int head_rows; // tokens that the LM head takes at a time, so that the logits are never whole
    Recompute recompute;
    bool offload; // keeps the optimizer's state in pinned host memory
} Fit;

// A norm's place in the backward pass. Before a branch it keeps its output, and after one its input.
typedef struct {
    void *rows;         // (N, C)
    float *mean, *rstd; // (N); an RMSNorm has no mean
} Normed;

// What a block's forward pass keeps for its backward pass. What its features do not call for is NULL.
typedef struct {
    void *input; // (N, C) the residual stream
    Normed ln1;
    void *qkv;       // (N, W)
    void *raw_qk;    // (N, (NH + NKV) * D) before their norm
    void *attention; // (N, NH * D)
    float *lse;      // (B, NH, Tp)
    Normed ln1_post;
    void *attended; // (N, C) the residual stream after attention
    Normed ln2;
    void *gate, *fc, *activated; // (N, F)
    Normed ln2_post;
} Block;

typedef struct {
    int32_t *tokens, *targets, *positions; // (N)
    int32_t *by_token, *by_position;       // (N) the rows, sorted so
    float *rope, *window_rope;             // (T, 2, D / 2)
    Block *blocks;                         // (L + 1) the last has only an input: the output of the one before
    Normed lnf;
    void *logits;   // (head_rows, Vp)
    float *results; // (N + 1) each token's loss, then the gradient norm: one download fetches both

    // Their gradients. Every block uses the same ones.
    void *dresidual, *dbranch; // (N, C) the second is before a post-norm
    void *dnarrow;             // (N, C) or (N, NH * D)
    void *dwide, *dgate;       // (N, W) or (N, F)
    float *delta;              // (B, NH, Tp)
} Activations;

typedef struct {
    const Backend *ops;
    Config config;
    int B, T, head_rows; // B is the slice
    Recompute recompute;
    bool trains;

    Tensors tensors;
    void *weights; // all their values, end to end
    float *grads;  // likewise, or NULL
    Activations a;
    void *workspace;

    int32_t *host_order, *host_counts; // to sort the rows
    float *host_results;
} Model;

Model model_describe(const Backend *ops, const Config *config, int T, Fit fit, bool trains);
// Each gives tensors their places. With no memory behind the arena, it measures them.
void model_lay_out_tensors(Model *model, Arena *arena);
void model_lay_out_activations(Model *model, Arena *arena);
void model_ready(Model *model); // once they have memory
void model_free(Model *model);

// What a model learns from. A target may be NO_TARGET, and positions start again with each sequence.
typedef struct {
    const int32_t *inputs, *targets, *positions; // (B, T)
} Batch;
void model_upload_batch(const Model *model, Batch batch);

static inline const Tensor *tensor(const Model *model, Role role, int layer) {
    return tensor_at(&model->tensors, role, layer);
}

static inline int padded_T(int T) {
    return (T + ATTENTION_PADDING - 1) / ATTENTION_PADDING * ATTENTION_PADDING;
}

static inline int min(int a, int b) { return a < b ? a : b; }
static inline int max(int a, int b) { return a < b ? b : a; }

static inline size_t bytes_of(const Model *model, size_t count) {
    return count * precision_bytes(model->ops->precision);
}

// Where row `row` begins, in a tensor that is `width` wide or is NULL.
static inline void *at_row(const Model *model, void *rows, int row, int width) {
    return rows ? (char *)rows + bytes_of(model, (size_t)row * (size_t)width) : NULL;
}
