// A model is a list of residual branches: x += f(norm(x)). Each holds its tensors, and what its forward pass
// keeps for its backward pass. What its features do not call for is no_tensor or NULL.
#pragma once

#include "config.h"
#include "tensors.h"

typedef struct {
    const Tensor *weight, *bias;
    const Tensor *down, *up; // its adapter
    bool adds_to_down;       // as another layer shares it, and goes backward first
    int rows_for_token;      // 1, or the experts that it chooses
    void *low;               // (its rows, R) in the middle of the adapter
} Linear;

typedef struct {
    const Tensor *weight, *bias;
    float epsilon;
    void *rows;         // (N, C) its output, or for a norm after a branch, its input
    float *mean, *rstd; // (N); an RMSNorm has no mean
} Norm;

typedef struct {
    Linear in;
    const Tensor *q_norm, *k_norm;
    Heads shape;
    const float *rope;  // (T, 2, D / 2)
    void *qkv;          // (N, W)
    void *projected;    // scratch for `in`'s result and its gradient, if that is only a part of qkv
    void *raw;          // the heads that are normed, before that
    void *heads;        // (N, NH * D)
    void *gated;        // the same, after any output gate
    float *lse, *delta; // (B, NH, Tp) the second is scratch
    float *dq_sums;     // the CPU's scratch
    void *cache;        // (slots, T, 2 * NKV * D) keys and values; a borrower has its lender's

    // If it lends its keys and values to later layers, or borrows them. The last to borrow goes backward
    // first.
    void *lent, *dlent; // (N, 2 * NKV * D)
    bool borrows, is_last_borrower;
} Attention;

typedef struct {
    Linear gate, up;
    void *gates, *pre, *activated; // (N, F)
} Mlp;

// Each token has K choices, and each choice a row: k of them sorted by expert, and then any shared expert's.
typedef struct {
    Linear router;
    Norm router_norm;     // if the router does not read the same rows as the experts
    const Tensor *scales; // of each expert's weight
    Mlp routed, shared;   // the first ends in the branch's `out`
    Linear shared_out;
    void *logits;                      // (N, the router's rows)
    float *weights;                    // (N, K)
    int32_t *chosen, *places, *starts; // (N, k), (N, K) and (E + 1)
    void *rows, *drows;                // (N * K, C) scratch, for the experts' inputs and then their outputs
    int32_t *load;                     // (E) which all layers add to,
    bool is_first;                     // and the first clears
} Experts;

// Mamba-2 or DeltaNet. I channels of values, and X of values, queries and keys together.
typedef struct {
    Linear in, gates; // the second is DeltaNet's
    const Tensor *conv_weight, *conv_bias, *log_rate, *step_bias, *skip, *norm;
    void *projected;              // (N, I + X) the gate and the convolution's input; in Mamba-2, then H of dt
    void *convolved, *dconvolved; // (N, X)
    void *scanned, *normed;       // (N, I)
    void *dt_beta, *d_dt_beta;    // (N, 2 * H) in DeltaNet
    void *unit_qk, *dunit_qk;     // (N, 2 * G * K) likewise
    void *scratch;
    float *state;  // (slots, H, K, V) the cache,
    void *history; // (slots, CONV_TAPS - 1, X) with each sequence's latest inputs
} Recurrence;

// A layer's own embedding of the token, of P channels, gated by the stream.
typedef struct {
    const Tensor *table;           // (Vp, P)
    Linear embed, gate;            // from the model's embedding, and from the stream
    Norm norm;                     // of `embed`'s result. All layers share its weight.
    void *looked_up;               // (N, P) scratch
    void *gates, *pre, *activated; // (N, P) as in an MLP
} LayerInput;

typedef enum {
    BRANCH_ATTENTION,
    BRANCH_MLP,
    BRANCH_EXPERTS,
    BRANCH_MAMBA,
    BRANCH_DELTA,
    BRANCH_LAYER_INPUT,
    BRANCH_KINDS
} BranchKind;

typedef struct Branch {
    BranchKind kind;
    void *input; // (N, C) the residual stream. The next branch's input is this one's output.
    Norm before, after;
    Linear out; // every kind ends in one, back into the stream
    union {
        Attention attention;
        Mlp mlp;
        Experts experts;
        Recurrence recurrence;
        LayerInput layer_input;
    };
    struct Branch *beside; // another that reads the same input; or NULL
    Norm sum;              // of the two, on its way into the stream
} Branch;

// Room on the device for the frozen tensors of one block at a time. See frozen.h.
typedef struct {
    char *memory;
    const struct Block *holds; // or has on its way; or NULL
} Slot;

// Where a rank keeps its part of those tensors between passes: `bytes` of them, from `first` on.
typedef struct {
    char *memory;
    size_t first, bytes;
    bool is_pinned; // in host memory
} Home;

// One layer's branches. It is the unit that is recomputed, from its input.
typedef struct Block {
    Branch *first, *end;
    const Tensor *scale;   // of its output
    void *offloaded_input; // where its input waits on the host, if only two blocks' are on the device
    Slot *slot;            // NULL unless its frozen tensors travel,
    Home home;             // from here
} Block;
