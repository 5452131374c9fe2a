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

typedef struct {
    const Backend *ops;
    Config config;
    int B, T, head_rows; // B is the slice
    Recompute recompute;
    bool offloaded;
    Optimizer optimizer;
    size_t parameter_count;
    Arena arena, pinned;

    void *params; // (P) in the back end's precision
    float *grads;
    State state;
    State piece; // where offloaded state visits the device
    size_t piece_size;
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

typedef struct {
    Arena device;
    size_t host_bytes;
} Footprint;

// The first is the second run dry. The second returns false if the device has no room.
Footprint gpt2_measure(const Backend *ops, const Config *config, int T, Fit fit, Optimizer optimizer);
bool gpt2_allocate(GPT2 *model, const Backend *ops, const Config *config, int T, Fit fit,
                   Optimizer optimizer);
void gpt2_free(GPT2 *model);

// Weights come and go in pieces, so that the host never holds a second copy of a model that barely fits.
void gpt2_start(GPT2 *model, const Options *options);
// Writes one value for each parameter, and returns whether all are finite.
bool gpt2_write(const GPT2 *model, OutputFile *file, const void *device, Precision precision);

// The state of up to piece_size parameters, on the device until it is returned.
State gpt2_borrow_state(const GPT2 *model, size_t offset, size_t count);
void gpt2_return_state(const GPT2 *model, size_t offset, size_t count);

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
