// The table of operations that a back end fills: the only door to a device.
//
// Tensors are dense and row-major. `void *` is device memory in the back end's precision; `float *` and
// `int32_t *` are device memory of that type. A pointer is aligned to its element and no further. A tensor
// with a stride is some columns of a wider one, whose rows are that many elements apart. Its gradient has the
// same stride, and the other columns are neither read nor written.
// Operations run in order and may return before they finish. The same arguments give the same bits.
// A gradient of parameters is overwritten, or added to if `accumulate` is set, so nothing needs zeroing.
//
// B sequences of T tokens, N rows (B * T, or fewer), C channels, V vocabulary, Vp padded V.
// NH heads of D channels share NKV heads of keys and values. A row of qkv is all queries, then all keys, then
// all values, and its stride W is at least (NH + 2 * NKV) * D.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { PRECISION_FP32, PRECISION_BF16 } Precision;
// The first is GELU's tanh form. The last is x times the normal distribution function. That is within 1e-7 of
// x * sigmoid(x * p(x^2)), where p has these coefficients: a minimax fit, from the constant term up.
typedef enum { ACTIVATION_GELU, ACTIVATION_SILU, ACTIVATION_EXACT_GELU } Activation;
#define EXACT_GELU_TERMS                                                                                     \
    {1.59576899f,    0.0726678227f,   -6.59095081e-5f, -1.10555887e-4f,                                      \
     7.94622686e-6f, -2.67293764e-7f, 3.61872719e-9f}

enum {
    MAX_CHANNELS = 16384,
    MAX_HEAD_SIZE = 512,
    MAX_SCAN_SIZE = 128,
    MAX_EXPERTS = 512,
    MAX_ACTIVE_EXPERTS = 16,
    ATTENTION_PADDING = 128, // per-query statistics have T rounded up to this: Tp
    NO_TARGET = -1,          // a row that is not scored
    CONV_TAPS = 4,
    NF4_BLOCK = 64,
    MOMENT_BLOCK = 256,
};

// On the CPU in fp32, a weight that nothing writes may be `in_bf16`. Every result has the
// same bits as with that weight in fp32.
//
// A weight that comes with `scales` is in NF4: two codes to a byte, the first in its high half. Its element
// i, counted through all its rows, is NF4_LEVELS[code i] * scales[i / NF4_BLOCK], rounded to the precision.
// If it also comes with `unpacked`, a GPU decodes it into that first, which gives the same bits.
// clang-format off
#define NF4_LEVELS {                                                                                 \
    -1.0f, -0.696192801f, -0.525073051f, -0.394917488f, -0.284441382f, -0.18477343f, -0.0910500363f, \
    0.0f, 0.0795802996f, 0.160930201f, 0.246112302f, 0.337915242f, 0.440709829f, 0.562617004f,       \
    0.722956836f, 1.0f}
// clang-format on

// out[n] = scale * wte[tokens[n]] + wpe[positions[n]]
typedef struct {
    void *out;                         // (N, C)
    const int32_t *tokens, *positions; // (N)
    const void *wte;                   // (V, C)
    const void *wpe;                   // (positions, C) or NULL
    int N, C;
    float scale;
    bool in_bf16; // wte is
} EmbeddingForward;

// For either table: dtable[ids[n]] += scale * dout[n], in the order of n.
typedef struct {
    float *dtable;        // always added to
    const void *dout;     // (N, C)
    const int32_t *ids;   // (N)
    const int32_t *order; // (N) the rows, sorted by id and then by row
    int N, C;
    int frozen_id; // gets nothing; or -1
    float scale;
} EmbeddingBackward;

// out = (inp - mean) * rstd * (offset + weight) + bias + residual, where rstd = 1 / sqrt(variance + epsilon).
// With no `mean`, that counts as 0, which is RMSNorm.
typedef struct {
    void *out;            // (N, C)
    float *mean;          // (N) or NULL
    float *rstd;          // (N)
    const void *inp;      // (N, C)
    const void *weight;   // (C)
    const void *bias;     // (C) or NULL
    const void *residual; // (N, C) or NULL
    int N, C;
    float epsilon, offset;
} LayerNormForward;

typedef struct {
    void *dinp;             // (N, C)
    float *dweight;         // (C), or NULL if the norm is frozen
    float *dbias;           // (C) or NULL; never without dweight
    const void *dresidual;  // (N, C) added to dinp, and may be dinp; or NULL
    const void *dout, *inp; // (N, C)
    const void *weight;     // (C)
    const float *mean;      // (N) or NULL
    const float *rstd;      // (N)
    int N, C;
    float offset;
    bool accumulate;
} LayerNormBackward;

// A linear layer may be E experts, whose weights, adapters and gradients lie end to end. Expert e takes the
// rows from starts[e] up to starts[e + 1], which may be none. Experts have no bias.
typedef struct {
    const int32_t *starts; // (E + 1), from 0 to N; or NULL for a plain layer
    int E;
} Groups;

// out = inp @ weight^T + low @ up^T + bias + residual.
// Then activated = f(out), or with a gate, f(gate) * out.
typedef struct {
    void *out;            // (N, OC)
    void *activated;      // (N, OC) or NULL
    const void *inp;      // (N, C)
    const void *weight;   // (OC, C)
    const float *scales;  // of the weight; or NULL
    const void *low, *up; // (N, R) and (OC, R), unless R is 0
    const void *bias;     // (OC) or NULL
    const void *residual; // (N, OC) or NULL
    const void *gate;     // (N, OC) or NULL
    int N, C, OC, R;
    int activation; // f, an Activation
    Groups groups;
    bool in_bf16;   // the weight is
    void *unpacked; // (OC, C) scratch, or NULL. Never with experts.
} LinearForward;

// dinp = dout @ weight + dlow @ down + addend. Where the layer's input was f(pre) or f(gate) * pre, this goes
// on to the gradients of pre and of the gate, and can restore that input on the way for the weight gradient.
typedef struct {
    void *dinp;              // (N, C)
    void *dgate;             // (N, C), if there is a gate, which it may be
    void *activated;         // (N, C) set to the same bits as in linear_forward; or NULL
    const void *dout;        // (N, OC)
    const void *weight;      // (OC, C)
    const float *scales;     // of the weight; or NULL
    const void *dlow, *down; // (N, R) and (R, C), unless R is 0
    const void *addend;      // (N, C), which may be dinp; or NULL. Never with `pre`.
    const void *pre;         // (N, C) or NULL
    const void *gate;        // (N, C) or NULL
    int N, C, OC, R;
    int activation;
    Groups groups;
    bool in_bf16;
    void *unpacked;
} LinearBackwardInput;

// dweight = dout^T @ inp, and dbias = the sum of dout's rows
typedef struct {
    float *dweight;   // (OC, C)
    float *dbias;     // (OC) or NULL
    const void *dout; // (N, OC)
    const void *inp;  // (N, C)
    int N, C, OC;
    bool accumulate;
    Groups groups;
} LinearBackwardWeight;

// A LoRA adapter adds scale * inp @ down^T @ up^T to a layer. Its wide halves ride in the layer's own
// GEMMs, and these two are its thin ones. R is a multiple of 8.
//
// low = scale * inp @ down^T
typedef struct {
    void *low;        // (N, R)
    const void *inp;  // (N, C)
    const void *down; // (R, C)
    int N, C, R;
    float scale;
    Groups groups;
} AdapterForward;

// dlow = scale * dout @ up, and dup = dout^T @ low in up to three blocks along its diagonal, and 0 elsewhere.
// The blocks are `rank` columns wide, and begin at rows 0, `second` and `third`, which may be OC. So queries,
// keys and values each have an adapter of their own, at the cost of one. An expert has one block.
typedef struct {
    void *dlow;       // (N, R)
    float *dup;       // (OC, R)
    const void *dout; // (N, OC)
    const void *low;  // (N, R)
    const void *up;   // (OC, R)
    int N, OC, R;
    int rank, second, third;
    float scale;
    bool accumulate;
    Groups groups;
} AdapterBackward;

// In place, each head of the queries and keys goes through an RMSNorm if there are weights, and is then
// turned if there is a table: channel i with channel i + D / 2, by the angle for i at the row's position. D
// is even. NKV is 0 for a layer that has only queries, and then k_weight and its gradient are NULL.
typedef struct {
    void *qkv;                       // (N, W)
    void *raw;                       // (N, ROTARY_HEADS * D) keeps what was normed, if there are weights
    const void *q_weight, *k_weight; // (D), or both NULL
    const float *table;              // (positions, 2, D / 2) cosines and sines; or NULL
    const int32_t *positions;        // (N)
    int N, NH, NKV, D, W;
    float epsilon, offset; // as for a layer norm
    bool norms_values;     // by an RMSNorm with no weight, and they are not turned. Only with a q_weight.
} RotaryForward;

typedef struct {
    void *dqkv;                      // (N, W) in place
    float *dq_weight, *dk_weight;    // (D), or both NULL if the weights are frozen or absent
    const void *raw;                 // if there are weights
    const void *q_weight, *k_weight; // (D), or both NULL
    const float *table;              // or NULL
    const int32_t *positions;        // (N)
    int N, NH, NKV, D, W;
    float epsilon, offset;
    bool accumulate, norms_values;
} RotaryBackward;

// How many heads of a row either of those changes.
#define ROTARY_HEADS(op) ((op)->NH + ((op)->norms_values ? 2 : 1) * (op)->NKV)

// softmax(cap(scale * Q K^T)) V for the queries from `first` on. Earlier rows of out stay as they are.
// Query head h uses the keys and values of head h / (NH / NKV).
//
// cap(x) = soft_cap * tanh(x / soft_cap), or x if that is 0. A query sees the last `window` keys, its own
// among them, or all if that is 0. It sees none before its document, whose first row has position 0. From one
// row to the next, a position goes up by 1 or back to 0, and a sequence's first is 0. It sees no later key
// unless attention is `bidirectional`, and then it sees as far forwards as back, within its document.
typedef struct {
    void *out;                // (B, T, NH * D)
    float *lse;               // (B, NH, Tp) log-sum-exp of the scores, in a form private to the back end
    const void *qkv;          // (B, T, W)
    const int32_t *positions; // (B, T)
    int B, T, NH, NKV, D, W, window, first;
    float scale, soft_cap;
    bool bidirectional;
} AttentionForward;

typedef struct {
    void *dqkv;               // (B, T, W)
    float *delta;             // (B, NH, Tp) scratch
    float *dq_sums;           // (B, T, NH * D) scratch, which only the CPU uses
    const void *dout, *out;   // (B, T, NH * D)
    const void *qkv;          // (B, T, W)
    const float *lse;         // from attention_forward with first = 0
    const int32_t *positions; // (B, T)
    int B, T, NH, NKV, D, W, window;
    float scale, soft_cap;
    bool bidirectional;
} AttentionBackward;

// Causal attention for the newest token of each of B sequences. A sequence's keys and values are consecutive
// rows of the cache, up to that token's own. Its result does not depend on the other sequences.
typedef struct {
    void *out;                // (B, NH * D)
    const void *queries;      // (B, NH * D) with the stride
    const void *cache;        // (any, 2 * NKV * D) keys, then values
    const int32_t *rows;      // (B) the tokens' own, in the cache
    const int32_t *positions; // (B) all below T
    int B, T, NH, NKV, D, stride, window;
    float scale, soft_cap;
} AttentionDecode;

// out = inp * sigmoid(gate)
typedef struct {
    void *out;        // (N, C)
    const void *inp;  // (N, C)
    const void *gate; // (N, C) with the stride
    int N, C, stride;
} OutputGateForward;

typedef struct {
    void *dinp;             // (N, C), which may be dout
    void *dgate;            // (N, C) with the stride
    const void *dout, *inp; // (N, C)
    const void *gate;       // (N, C) with the stride
    int N, C, stride;
} OutputGateBackward;

// out = f(gate) * inp. Its backward pass is linear_backward_input's, with inp as `pre`.
typedef struct {
    void *out;              // (N, C)
    const void *gate, *inp; // (N, C)
    int N, C;
    int activation; // f, an Activation
} Activate;

// out = inp, or out += inp. They may be different columns of the same rows.
typedef struct {
    void *out;       // (N, C) with out_stride
    const void *inp; // (N, C) with inp_stride
    int N, C, out_stride, inp_stride;
    bool accumulate;
    const int32_t *rows; // (N) of out, all different; or NULL for its first N
} CopyColumns;

// A causal convolution of each channel: out[n] = SiLU(bias + the sum over j of weight[:, j] * inp[n - 3 + j])
// Rows before a document count as zeros, so one at position p sees at most p earlier ones. Positions are as
// for attention, but that the first may be above 0 if there is a history.
typedef struct {
    void *out;                // (N, X)
    void *history;            // (3, X) the rows before the first, which become the latest three; or NULL
    const void *inp;          // (N, X) with the stride
    const void *weight;       // (X, CONV_TAPS)
    const void *bias;         // (X) or NULL
    const int32_t *positions; // (N)
    int N, X, stride;
} ConvForward;

typedef struct {
    void *dinp;               // (N, X) with the stride; neither dout nor inp
    float *dweight;           // (X, CONV_TAPS), or NULL if the convolution is frozen
    float *dbias;             // (X) or NULL; never without dweight
    const void *dout;         // (N, X)
    const void *inp;          // (N, X) with the stride
    const void *weight;       // (X, CONV_TAPS)
    const void *bias;         // (X) or NULL
    const int32_t *positions; // (N)
    int N, X, stride;
    bool accumulate;
} ConvBackward;

// out = norm(inp) * SiLU(gate) * weight, or if `gates_first`, norm(inp * SiLU(gate)) * weight. The norm
// divides each `group` consecutive channels by sqrt(their mean square + epsilon).
typedef struct {
    void *out;          // (N, C)
    const void *inp;    // (N, C) with inp_stride
    const void *gate;   // (N, C) with gate_stride; or NULL
    const void *weight; // (weight_size), which is C, or `group` if all groups share it; or NULL
    int N, C, group, weight_size, inp_stride, gate_stride;
    float epsilon;
    bool gates_first;
} GroupNormForward;

typedef struct {
    void *dinp;                      // (N, C) with inp_stride. If that is C, it may be dout.
    void *dgate;                     // (N, C) with gate_stride, if there is a gate
    float *dweight;                  // (weight_size), or NULL if the weight is frozen or absent
    const void *dout;                // (N, C)
    const void *inp, *gate, *weight; // as in the forward pass
    int N, C, group, weight_size, inp_stride, gate_stride;
    float epsilon;
    bool gates_first, accumulate;
} GroupNormBackward;

// The recurrence of Mamba-2 and of Gated DeltaNet. Each of H heads has an fp32 state S of K x V, and uses the
// queries and keys of group h / (H / G). For each row, with step = softplus(dt + step_bias):
//   S = exp(-exp(log_rate) * step) * S, or 0 where the position is 0
//   u = step * v; or with a beta, u = sigmoid(beta) * (v - S^T k)
//   S += k u^T,  out = query_scale * S^T q + skip * v
// k stands for key_scale times what is stored. Positions are as for attention, but for a first row that has a
// `state`, whose position may go on from the last call's. Rows of q, k, v, dt and beta lie within wider ones,
// so each has a stride.
typedef struct {
    const void *q, *k;                // (B, T, G, K)
    const void *v;                    // (B, T, H, V)
    const void *dt, *beta;            // (B, T, H); beta is NULL for Mamba-2
    const void *log_rate, *step_bias; // (H)
    const void *skip;                 // (H) or NULL
    const int32_t *positions;         // (B, T)
    void *scratch;                    // of scan_scratch_bytes, aligned to 16; it keeps nothing between calls
    int B, T, H, G, K, V;             // K and V are at most MAX_SCAN_SIZE
    int qk_stride, v_stride, dt_stride; // the last is beta's too
    float query_scale, key_scale;
} Scan;

typedef struct {
    void *out;    // (B, T, H, V)
    float *state; // H * K * V in the back end's own order, to carry one sequence from call to call; or NULL
    Scan scan;
} ScanForward;

typedef struct {
    void *dq, *dk, *dv, *ddt, *dbeta;      // with the strides of q, k, v, dt and beta
    float *dlog_rate, *dstep_bias, *dskip; // (H); all NULL if frozen, and the last without a skip
    const void *dout;                      // (B, T, H, V)
    Scan scan;
    bool accumulate;
} ScanBackward;

typedef enum { SHARED_NONE, SHARED_ADDED, SHARED_GATED } SharedExpert;

// Each token chooses the k of E experts with the largest logits; of equal ones, the first. Their weights are
// a softmax over the chosen if it `renormalizes`, and otherwise over all. A shared expert is one more choice,
// so that there are K. Its weight is 1, or if it is gated, the sigmoid of the logit after the E.
//
// Every choice gets a row. These are sorted by expert and then by token, with the shared expert's last.
// A token counts towards the load unless it is a document by itself, as padding is.
typedef struct {
    int32_t *chosen;          // (N, k) the experts, best first
    float *weights;           // (N, K)
    int32_t *places;          // (N, K) the rows
    int32_t *load;            // (E) how many tokens chose each; or NULL
    const int32_t *positions; // (N)
    int N, E, k;
    int W;      // the logits of a token, a multiple of 8
    int shared; // a SharedExpert
    bool renormalizes;
    const void *expert_scales; // (E) each multiplies its expert's weight, after any renormalizing; or NULL
} Routing;

typedef struct {
    int32_t *starts;    // (E + 1) each expert's first row
    const void *logits; // (N, W)
    Routing routing;
    bool accumulate; // of the load
} RouteForward;

// The logits become their gradient, with zeros in the padding. An expert's output is linear in its `pre`, so
// a weight times its own gradient is dpre . pre, and no expert's output has to be kept.
//
// With a load, the loss has one more term: balance * E * the sum over the experts of load / M * P / M, where
// M is the load's sum over k, and P is the sum of the softmax over all experts, over the tokens that count.
typedef struct {
    void *logits;                         // (N, W)
    const void *pre, *dpre;               // (N * k, F)
    const void *shared_pre, *shared_dpre; // (N, shared_F), if that is gated
    int F, shared_F;
    float balance;
    Routing routing;
    float *dexpert_scales; // (E), or NULL if they are frozen or absent. A scale of 0 gets a gradient of 0.
    const int32_t *starts; // from route_forward, if there is that gradient
    bool accumulate;
} RouteBackward;

// out[places[n, j]] = weights[n, j] * inp[n]
typedef struct {
    void *out;             // (N * K, C)
    const void *inp;       // (N, C)
    const int32_t *places; // (N, K)
    const float *weights;  // (N, K), or NULL for 1
    int N, K, C;
} Dispatch;

// out[n] = residual[n] + the sum, in the order of j, of weights[n, j] * inp[places[n, j]]
typedef struct {
    void *out;             // (N, C)
    const void *inp;       // (N * K, C)
    const void *residual;  // (N, C) or NULL
    const int32_t *places; // (N, K)
    const float *weights;  // (N, K), or NULL for 1
    int N, K, C;
} Combine;

// losses = -log softmax(cap(logits))[targets], over the first V columns, with cap as for attention. Unless
// dloss is 0, the logits become their gradient, times dloss and the row's weight, with zeros in the padding.
// A row with NO_TARGET has a loss and a gradient of 0.
typedef struct {
    void *logits;           // (N, Vp)
    float *losses;          // (N)
    const int32_t *targets; // (N)
    int N, V, Vp;
    float dloss, soft_cap;
    bool accumulate;      // of losses
    const float *weights; // (N), or NULL for 1
} CrossEntropy;

// *norm = sqrt(sum of values^2)
typedef struct {
    float *norm;
    const float *values;
    size_t count;
} GlobalNorm;

// With g = grads * min(1, max_norm / *norm):
//   m = beta1 m + (1 - beta1) g,  v = beta2 v + (1 - beta2) g^2
//   master -= learning_rate * (m / correction1 / (sqrt(v / correction2) + epsilon) + weight_decay * master)
// Changes nothing if *norm is not finite.
typedef struct {
    void *params; // master, rounded; in fp32 it is master itself
    float *master, *m, *v;
    const float *grads, *norm;
    size_t count;
    float learning_rate, beta1, beta2, correction1, correction2, epsilon, weight_decay, max_norm;
} AdamW;

// Moments in 8 bits. A scale is the largest magnitude in its block, or 0 if that is below LEAST_MOMENT_SCALE.
// The codes are spaced alike for m and for the root of v, so that their ratio keeps its size.
typedef struct {
    int8_t m[MOMENT_BLOCK];
    uint8_t v[MOMENT_BLOCK];
    float m_scale, v_scale;
} MomentBlock;
#define LEAST_MOMENT_SCALE 1e-24f

static inline float first_moment_at(const MomentBlock *block, int i) {
    float root = (float)block->m[i] / 127;
    return block->m_scale * (root * __builtin_fabsf(root));
}

static inline float second_moment_at(const MomentBlock *block, int i) {
    float root = (float)block->v[i] / 255;
    return block->v_scale * (root * root * (root * root));
}

// AdamW on such moments. The update uses the new ones before they are rounded. Their codes' magnitudes are
// rounded down after adding (byte + 0.5) / 256, since to the nearest, a small one would never decay. Element
// i takes the top byte of this for m, and the next for v:
//   x = (dice + i) * 0x9e3779b1,  x = (x ^ x >> 15) * 0x85ebca77, in 32 bits
// Unless v_scale is 0, v's code is at least 1, so that nothing is divided by epsilon alone. Codes past
// `count` have no meaning.
typedef struct {
    void *params; // as for AdamW
    float *master;
    MomentBlock *moments; // aligned to 8 bytes
    const float *grads, *norm;
    size_t count, dice;
    float learning_rate, beta1, beta2, correction1, correction2, epsilon, weight_decay, max_norm;
} AdamW8;

// Muon's Nesterov momentum. With g clipped as for AdamW:
//   m = beta m + (1 - beta) g,  and then grads = beta m + (1 - beta) g
// Changes nothing if *norm is not finite.
typedef struct {
    float *m, *grads;
    const float *norm;
    size_t count;
    float beta, max_norm;
} Momentum;

// out = factor * *scalar * inp / max(*divisor, 1e-7) + addend + diagonal * I
typedef struct {
    void *out;       // (rows, cols), square unless diagonal is 0. It may be inp or addend.
    const void *inp; // or NULL, for:
    const float *inp_fp32;
    const void *addend;   // or NULL
    const float *divisor; // or NULL
    int rows, cols;
    float factor, diagonal;
    const void *scalar; // (1) or NULL
} Rescale;

// master -= step_size * direction + decay * master
// Changes nothing if *norm is not finite.
typedef struct {
    void *params; // as for AdamW
    float *master;
    const void *direction;
    const float *norm;
    size_t count;
    float step_size, decay;
} Descend;

// clang-format off
#define FOR_EACH_OPERATION(X)                       \
    X(embedding_forward, EmbeddingForward)          \
    X(embedding_backward, EmbeddingBackward)        \
    X(layernorm_forward, LayerNormForward)          \
    X(layernorm_backward, LayerNormBackward)        \
    X(linear_forward, LinearForward)                \
    X(linear_backward_input, LinearBackwardInput)   \
    X(linear_backward_weight, LinearBackwardWeight) \
    X(adapter_forward, AdapterForward)              \
    X(adapter_backward, AdapterBackward)            \
    X(rotary_forward, RotaryForward)                \
    X(rotary_backward, RotaryBackward)              \
    X(attention_forward, AttentionForward)          \
    X(attention_backward, AttentionBackward)        \
    X(attention_decode, AttentionDecode)            \
    X(output_gate_forward, OutputGateForward)       \
    X(output_gate_backward, OutputGateBackward)     \
    X(activate, Activate)                           \
    X(copy_columns, CopyColumns)                    \
    X(conv_forward, ConvForward)                    \
    X(conv_backward, ConvBackward)                  \
    X(group_norm_forward, GroupNormForward)         \
    X(group_norm_backward, GroupNormBackward)       \
    X(scan_forward, ScanForward)                    \
    X(scan_backward, ScanBackward)                  \
    X(route_forward, RouteForward)                  \
    X(route_backward, RouteBackward)                \
    X(dispatch, Dispatch)                           \
    X(combine, Combine)                             \
    X(cross_entropy, CrossEntropy)                  \
    X(global_norm, GlobalNorm)                      \
    X(adamw, AdamW)                                 \
    X(adamw8, AdamW8)                               \
    X(momentum, Momentum)                           \
    X(rescale, Rescale)                             \
    X(descend, Descend)
// clang-format on

// With the operations' own that makes four, which is how many hardware queues HIP uses by default.
typedef enum { FIRST_COPY_QUEUE, SECOND_COPY_QUEUE, COLLECTIVE_QUEUE, QUEUES } Queue;

typedef struct {
    const char *name; // of the device, for people
    bool is_gpu;
    Precision precision;
    double peak_flops; // 0 if unknown

    void *(*allocate)(size_t bytes); // aligned to 256 bytes; NULL when memory runs out
    void (*release)(void *memory);
    void (*zero)(void *device, size_t bytes);
    void (*upload)(void *device, const void *host, size_t bytes);   // host may be reused on return
    void (*download)(void *host, const void *device, size_t bytes); // waits for all earlier work
    void (*guard)(void *gap, size_t bytes); // NULL, or watches a gap in an allocation for stray accesses

    // Queues beside that of the operations. From here to free_bytes, all are NULL on the CPU.
    void *(*fork_queue)(Queue queue); // returns its stream, which will first wait for all operations so far
    void (*join_queue)(Queue queue);  // later operations will wait for all that it has been given

    // Host memory that a GPU can copy to and from while the host goes on, and that kernels can read slowly.
    void *(*allocate_pinned)(size_t bytes); // exits when memory runs out
    void (*release_pinned)(void *memory);
    // Follows all operations so far, and runs beside later ones until its queue is joined.
    void (*copy_pinned)(Queue queue, void *to, const void *from, size_t bytes, bool to_device);

    size_t (*free_bytes)(void);

    // Scratch memory, to be given before any operation runs. Norms and convolutions may then be up to C
    // wide, and linear layers' biases up to 4 * C.
    size_t (*workspace_bytes)(int C);
    void (*use_workspace)(void *workspace, size_t bytes);

    // Enough for a scan of these sizes, or with a smaller B or T.
    size_t (*scan_scratch_bytes)(int B, int T, int H, int G, int K, int V, bool has_beta, bool for_backward);

    // Times the work between a start and its stop on the device. Reading waits for that work,
    // and frees the timer.
    void *(*start_timer)(void);
    void (*stop_timer)(void *timer);
    double (*read_timer)(void *timer); // in seconds

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define OPERATION_FIELD(name, Arguments) void (*name)(const Arguments *);
    FOR_EACH_OPERATION(OPERATION_FIELD)
} Backend;

// On `threads` threads; 0 means every core that this process may use. Returns NULL for bf16 on a CPU that
// has no instructions for it.
const Backend *cpu_open(int threads, Precision precision);
bool cpu_is_faster_in_bf16(void);
Backend cpu_portable(const Backend *cpu); // in fp32, without the instructions that only some CPUs have

// GPU number `index`, or the best one if that is -1. Returns NULL if the machine has none, and exits with
// the cause if it has one that cannot be used.
const Backend *gpu_open(int index, Precision precision);

#ifdef __cplusplus
}
#endif
