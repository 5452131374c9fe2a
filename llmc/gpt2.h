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

// The optimizer's, in fp32. If the weights are fp32 too, `master` is the weights.
typedef struct {
    float *master, *m, *v;
} State;

// The choices that trade speed for memory. None changes what is learned.
typedef struct {
    int slice;     // sequences at a time, out of a batch
    int head_rows; // tokens that the LM head takes at a time, so that the logits are never whole
    Recompute recompute;
    bool offload; // keeps the State in pinned host memory
} Fit;

// What the tensors are for.
typedef struct {
    const Backend *ops;
    Config config;
    int T;
    Optimizer optimizer;
    bool trains, shards_state;
} Blueprint;

typedef struct {
    const Backend *ops;
    Config config;
    int B, T, head_rows; // B is the slice
    Recompute recompute;
    bool offloaded, trains, shards_state;
    Optimizer optimizer;
    size_t parameter_count;
    Range share; // the parameters that this rank updates
    Arena arena, pinned;

    void *params; // (P) in the back end's precision
    float *grads; // (P), or NULL in a run that does not train
    State state;  // of the share
    State piece;  // where offloaded state visits the device
    size_t piece_size;
    MuonScratch muon;
    float *share_norms; // one for each rank

    int32_t *tokens, *targets; // (N)
    int32_t *order;            // (N) the inputs' positions, sorted by token
    Block *blocks;             // (L + 1) the last has only an input: the output of the one before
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

typedef struct {
    Arena device;
    size_t host_bytes;
} Footprint;

// The first is the second run dry. The second returns false if the device has no room.
Footprint gpt2_measure(const Blueprint *blueprint, Fit fit);
bool gpt2_allocate(GPT2 *model, const Blueprint *blueprint, Fit fit);
void gpt2_free(GPT2 *model);

// The parameters whose optimizer state a rank keeps under ZeRO-1, and saves in any case.
Range share_of_rank(const Config *config, Optimizer optimizer, int rank);

static inline bool is_muons(Optimizer optimizer, Tensor tensor, TensorKind kind) {
    return optimizer == OPTIMIZER_MUON && tensor.is_matrix && is_in_block(kind);
}

static inline bool has_master(const GPT2 *model) { return model->ops->precision != PRECISION_FP32; }

static inline int padded_T(int T) {
    return (T + ATTENTION_PADDING - 1) / ATTENTION_PADDING * ATTENTION_PADDING;
}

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
    return (Parameter){(char *)model->params + bytes_of(model, offset),
                       model->grads ? model->grads + offset : NULL, offset, tensor.rows, tensor.columns};
}
