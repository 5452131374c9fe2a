// How a kind of branch declares its tensors and lays out its activations, and what it does that with.
#pragma once

#include "model.h"

// ---- Tensors

static const float DEVIATION = 0.02f; // of new weights

typedef struct {
    const Config *config;
    Tensors *tensors;
    int layer;
} Declaring;

// The series of a Linear's tensors.
typedef struct {
    const char *weight, *bias, *down, *up;
} LinearNames;
#define LINEAR_NAMES(stem) ((LinearNames){stem "w", stem "b", stem "down", stem "up"})

typedef struct {
    int OC, C;
    bool has_bias;
    int experts;         // that each have such a matrix, or 0
    bool joins_stream;   // the outputs of all such add up, so they start smaller
    LoraTargets targets; // a name for each of its adapters, which may be none
    const Tensor *down;  // another layer's, if their adapters share it
    int second, third;   // the rows at which it has further adapters, if any
} LinearShape;

const Tensor *declare(Declaring d, Tensor tensor); // no_tensor if it has no series
Linear declare_linear(Declaring d, LinearNames names, LinearShape shape);
Mlp declare_mlp(Declaring d, LinearNames gate, LinearNames up, LinearShape shape, bool is_fused);
Norm declare_norm(Declaring d, const char *weight, const char *bias, int C); // `bias` may be NULL
const Tensor *declare_table(Declaring d, const char *name, int rows, int used_rows);

// ---- Activations

enum { MOST_BUFFERS = 40 }; // that a branch asks for

typedef struct {
    void *memory;
    size_t bytes;
} Buffer;

// Branches of a kind ask for their buffers in the same order, which is how they come to share them.
typedef struct {
    Model *model;
    Arena *arena;
    Recompute recompute; // in the block at hand
    Buffer latest[BRANCH_KINDS][MOST_BUFFERS], *next;
    int most_low; // the most values that an adapter has for a token
} Layout;

// From that level of recomputation on, or with no backward pass, one buffer serves every layer in turn.
// For 0 bytes it is NULL.
void *keep_bytes(Layout *layout, size_t bytes, Recompute recomputed_at);
size_t bytes_of_rows(const Model *model, int width);
void *keep_rows(Layout *layout, int width); // (N, width), until whole blocks are recomputed
void keep_norm(Layout *layout, Norm *norm, bool is_recomputed); // which the branch may lack
void keep_adapter(Layout *layout, Linear *linear);
void keep_mlp(Layout *layout, Mlp *mlp);
void *layer_scratch(Layout *layout, size_t bytes);    // which every layer uses in turn
void *backward_scratch(Layout *layout, size_t bytes); // the same, but NULL with no backward pass

// ---- Kinds

typedef struct {
    void (*declare)(Declaring d, Branch *branch);    // all but its norms
    void (*lay_out)(Layout *layout, Branch *branch); // all but its norms and `out`, which every kind has
} Kind;

extern const Kind attention_kind, mlp_kind, experts_kind, recurrent_kind, layer_input_kind;

// Before the blocks, what all layers' inputs share.
void declare_layer_inputs(Declaring d);
