// A model on a device: its tensors, and the activations of one micro-batch. train_gpt2.hip computes with
// them.
#pragma once

#include "../base/arena.h"
#include "branch.h"
#include "config.h"
#include "precision.h"

typedef enum { RECOMPUTE_NOTHING, RECOMPUTE_ACTIVATION, RECOMPUTE_NORMS, RECOMPUTE_BLOCKS } Recompute;
// What waits in pinned host memory. Each has those before it too.
typedef enum { OFFLOAD_NOTHING, OFFLOAD_STATE, OFFLOAD_INPUTS } Offload;

// Which frozen tensors are not whole on the device.
typedef struct {
    int sharded_blocks;  // of whose tensors each rank keeps a part
    int streamed_blocks; // that are kept in host memory. If any are sharded, these are among them.
    bool host_tables;    // those that are only looked up
} Placement;

// The choices that trade speed for memory. None changes what is learned.
typedef struct {
    int slice;     // sequences in a micro-batch: part of a batch, or several of a step's
    int head_rows; // tokens that the LM head takes at a time, so that the logits are never whole
    Recompute recompute;
    int kept_blocks; // under RECOMPUTE_BLOCKS, the last so many recompute only their norms
    Offload offload;
    Placement placement;
    int prompts; // that are answered at a time, under --prompts
} Fit;

// What a model is laid out for.
typedef struct {
    int T;
    bool trains, generates;
    bool uses_head;      // an embedder does not
    bool is_read_only;   // it is neither trained nor saved, so its weights are frozen even without adapters
    bool frozen_in_bf16; // for the CPU, if that loses nothing or was asked for
} Purpose;

typedef struct {
    const Tensor *weight;
    int chunk;        // of rows at a time
    int32_t *targets; // (N) of the rows that it takes
    int32_t *picks,
        *unpicks; // (N) which those are, if not all; and each row's place among them, or their end
    void *picked; // (chunk, C)
    void *logits; // (chunk, Vp)
} Head;

typedef struct {
    const Backend *ops;
    Config config;
    int B, T; // the largest micro-batch
    Recompute recompute;
    int sharing_blocks; // the first so many have one set of activations, which the last of them leaves there
    Placement placement;
    bool trains, uses_head, offloads_inputs;
    int cache_slots;    // sequences for which generating a token does not repeat the work of those before it
    bool cache_rewinds; // to an earlier token, which a recurrent state cannot

    Tensors tensors;
    const Tensor *wte, *wpe, *wtt; // by token, by position and by token type
    Block *blocks;    // (L + 1) the last is empty, and its first branch has only an input: the stack's output
    Branch *branches; // of all blocks
    Slot slots[2];
    Norm final_norm;
    Head head;

    void *weights; // the parameters, end to end
    float *grads;  // likewise, or NULL

    int32_t *tokens, *positions;     // (N)
    int32_t *token_types;            // (N) zeros, if the model has types
    int32_t *by_token, *by_position; // (N) the rows, sorted so
    int32_t *cache_rows;             // (N) where a pass's tokens go in the cache
    float *rope, *window_rope;       // (T, 2, D / 2)
    void *embedded, *dembedded; // (N, C) the stack's input, if the layers' inputs read it; and their gradient
    float *losses, *gradient_norm; // the head's N, and then one more, so that one download fetches both

    // The activations' gradients. Every branch uses the same ones.
    void *dresidual, *dbranch; // (N, C) the second is of `out`'s result, if that is normed or scaled
    void *unscaled;            // (N, C) that result, if it is scaled
    void *aside;           // (N, C) the result of a branch that has one beside it, or their sum's gradient
    void *dnarrow, *dwide; // (N, narrow) and (N, wide)
    void *dlow;            // (N, R)
    int narrow, wide;      // the most channels that any branch needs in those
    int widest_sum;        // over rows, of a norm's or a convolution's gradient
    void *unpacked;        // scratch for one NF4 matrix; or NULL
    void *workspace;

    int32_t *host_order, *host_counts; // to sort and pick the rows
    float *host_losses;
} Model;

// From this many rows on, writing out an NF4 matrix should cost a GPU less than decoding it in every tile.
// Both ways give the same bits.
enum { UNPACKING_ROWS = 2048 };

// The table alone, as a file has it.
Tensors tensors_of(const Config *config, Lora lora);
void tensors_freeze_head(Tensors *tensors); // unless it is tied

Model model_describe(const Backend *ops, const Config *config, Lora lora, Purpose purpose, Fit fit);
// Each gives tensors their places. With no memory behind the arena, it measures them.
void model_lay_out_parameters(Model *model, Arena *arena); // frozen.h has the other tensors
void model_lay_out_activations(Model *model, Arena *arena, Arena *pinned);
void model_ready(Model *model); // once they have memory
void model_zero_gradients(const Model *model);
void model_free(Model *model);

static inline int min(int a, int b) { return a < b ? a : b; }
static inline int max(int a, int b) { return a < b ? b : a; }

static inline size_t most_rows(const Model *model) { return (size_t)model->B * (size_t)model->T; }
static inline size_t loss_rows(const Model *model) { return model->uses_head ? most_rows(model) : 0; }

// Then every pass is a collective: all ranks must make the same number, each in the same direction.
static inline bool is_sharded(const Model *model) { return model->placement.sharded_blocks > 0; }

// Whether every block keeps its own input on the device.
static inline bool keeps_inputs(const Model *model) { return model->trains && !model->offloads_inputs; }

static inline int padded_T(int T) {
    return (T + ATTENTION_PADDING - 1) / ATTENTION_PADDING * ATTENTION_PADDING;
}

static inline size_t bytes_of(const Model *model, size_t count) {
    return count * precision_bytes(model->ops->precision);
}

// Where row `row` begins, in a tensor that is `width` wide.
static inline void *at_row(const Model *model, void *rows, int row, int width) {
    return (char *)rows + bytes_of(model, (size_t)row * (size_t)width);
}
