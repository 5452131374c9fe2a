// A model on a device: its tensors, and the activations of one slice of a batch. train_gpt2.hip computes with
// them.
#pragma once

#include "../base/arena.h"
#include "precision.h"
#include "tensors.h"

typedef enum { RECOMPUTE_NOTHING, RECOMPUTE_ACTIVATION, RECOMPUTE_NORMS, RECOMPUTE_BLOCKS } Recompute;
// What waits in pinned host memory. Each has those before it too.
typedef enum { OFFLOAD_NOTHING, OFFLOAD_STATE, OFFLOAD_INPUTS } Offload;

// The choices that trade speed for memory. None changes what is learned.
typedef struct {
    int slice;     // sequences at a time: part of a batch, or several of a step's
    int head_rows; // tokens that the LM head takes at a time, so that the logits are never whole
    Recompute recompute;
    Offload offload;
} Fit;

// A norm's place in the backward pass. Before a branch it keeps its output, and after one its input.
typedef struct {
    void *rows;         // (N, C)
    float *mean, *rstd; // (N); an RMSNorm has no mean
} Normed;

// What a block's forward pass keeps for its backward pass. What its features do not call for is NULL.
typedef struct {
    void *input;           // (N, C) the residual stream
    void *offloaded_input; // where it waits on the host, since only two blocks' are on the device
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
    void *low[(ROLES - FIRST_ADAPTER) / 2]; // (N, R) in the middle of each adapter
} Block;

typedef struct {
    int32_t *tokens, *positions;     // (N)
    int32_t *by_token, *by_position; // (N) the rows, sorted so
    int32_t *targets;                // of the rows that the head takes
    int32_t *picks,
        *unpicks; // (N) which those are, if not all; and each row's place among them, or their end
    int32_t *text_of,
        *by_text; // (N) in place of those three, if it embeds: each row's text, and the rows in order
    float *rope, *window_rope; // (T, 2, D / 2)
    Block *blocks;             // (L + 1) the last has only an input: the output of the one before
    Normed lnf;
    float *pooled;  // (texts + 1, C) each text's sum of those rows; then its gradient, in the back end's
                    // precision
    void *picked;   // (head_rows, C)
    void *logits;   // (head_rows, Vp)
    float *results; // the losses of any head's N rows, then the gradient norm: one download fetches both

    // Their gradients. Every block uses the same ones.
    void *dresidual, *dbranch; // (N, C) the second is before a post-norm
    void *dnarrow;             // (N, C) or (N, NH * D)
    void *dwide;               // (N, W) or (N, F)
    void *dlow;                // (N, R)
    float *delta;              // (B, NH, Tp)
} Activations;

typedef struct {
    const Backend *ops;
    Config config;
    int B, T, head_rows; // B is the slice
    int targets,
        scored_rows; // of its batch: the head takes the rows that have a target, and a few to fill its tiles
    int texts;       // the most in a batch, if it embeds them and so has no use for a head; or 0
    Recompute recompute;
    bool trains, offloads_inputs;

    Tensors tensors;
    void *weights; // the parameters, end to end
    float *grads;  // likewise, or NULL
    Activations a;
    void *workspace;

    int32_t *host_order, *host_counts; // to sort and pick the rows
    float *host_results;
} Model;

Model model_describe(const Backend *ops, const Config *config, Lora lora, int T, int texts, Fit fit,
                     bool trains);
// Each gives tensors their places. With no memory behind the arena, it measures them.
void model_lay_out_tensors(Model *model, Arena *arena);
void model_lay_out_activations(Model *model, Arena *arena, Arena *pinned);
void model_ready(Model *model); // once they have memory
void model_free(Model *model);

// Takes a piece of a frozen tensor as a WeightSink does.
void model_store_frozen(const Model *model, const Tensor *tensor, size_t first, float *values, size_t count);

// Whether every block keeps its own input on the device.
static inline bool keeps_inputs(const Model *model) { return model->trains && !model->offloads_inputs; }

static inline size_t loss_rows(const Model *model) {
    return model->texts ? 0 : (size_t)model->B * (size_t)model->T;
}

// The rows that a forward pass computes: positions `first` to T - 1 of B sequences. Training does them all.
// Sampling has one sequence, and finds the keys and values of earlier positions still in each block's qkv.
typedef struct {
    int B, T, first;
} Span;

static inline int span_rows(Span span) { return span.B * span.T - span.first; }
static inline Span whole_batch(const Model *model) { return (Span){model->B, model->T, 0}; }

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
