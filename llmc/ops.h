// The table of operations that a back end fills: the only door to a device.
//
// Tensors are dense and row-major. `void *` is device memory in the back end's precision; `float *` and
// `int32_t *` are device memory of that type. A pointer is aligned to its element and no further.
// Operations run in order and may return before they finish. The same arguments give the same bits.
// A gradient of parameters is overwritten, or added to if `accumulate` is set, so nothing needs zeroing.
//
// B sequences of T tokens, N rows (B * T, or fewer), C channels, NH heads, V vocabulary, Vp padded V.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { PRECISION_FP32, PRECISION_BF16 } Precision;

enum {
    MAX_CHANNELS = 16384,
    MAX_HEAD_SIZE = 128,
    ATTENTION_PADDING = 128, // per-query statistics have T rounded up to this: Tp
    NO_TARGET = -1,          // a row that is not scored
};

// out[b, t] = wte[tokens[b, t]] + wpe[t]
typedef struct {
    void *out;             // (B, T, C)
    const int32_t *tokens; // (B, T)
    const void *wte, *wpe; // (V, C), (T, C)
    int B, T, C;
} EmbeddingForward;

typedef struct {
    float *dwte;           // (V, C), always added to: the LM head, which shares it, has written it
    float *dwpe;           // (T, C)
    const void *dout;      // (B, T, C)
    const int32_t *tokens; // (B * T)
    const int32_t *order;  // (B * T) positions, sorted by token and then by position
    int B, T, C;
    bool accumulate;
} EmbeddingBackward;

// out = (inp - mean) * rstd * weight + bias, where rstd = 1 / sqrt(variance + 1e-5)
typedef struct {
    void *out;                 // (N, C)
    float *mean, *rstd;        // (N)
    const void *inp;           // (N, C)
    const void *weight, *bias; // (C)
    int N, C;
} LayerNormForward;

typedef struct {
    void *dinp;               // (N, C)
    float *dweight, *dbias;   // (C)
    const void *dresidual;    // (N, C) added to dinp, and may be dinp; or NULL
    const void *dout, *inp;   // (N, C)
    const void *weight;       // (C)
    const float *mean, *rstd; // (N)
    int N, C;
    bool accumulate;
} LayerNormBackward;

// out = inp @ weight^T + bias + residual, and gelu = GELU(out), in the tanh form
typedef struct {
    void *out;            // (N, OC)
    void *gelu;           // (N, OC) or NULL
    const void *inp;      // (N, C)
    const void *weight;   // (OC, C)
    const void *bias;     // (OC) or NULL
    const void *residual; // (N, OC) or NULL
    int N, C, OC;
} LinearForward;

// dinp = dout @ weight. Where the layer's input was GELU(pre_gelu), this goes on through the GELU, and can
// restore that input on the way for the weight gradient.
typedef struct {
    void *dinp;           // (N, C)
    void *gelu;           // (N, C) set to GELU(pre_gelu); or NULL
    const void *dout;     // (N, OC)
    const void *weight;   // (OC, C)
    const void *pre_gelu; // (N, C) or NULL
    int N, C, OC;
} LinearBackwardInput;

// dweight = dout^T @ inp, and dbias = the sum of dout's rows
typedef struct {
    float *dweight;   // (OC, C)
    float *dbias;     // (OC) or NULL
    const void *dout; // (N, OC)
    const void *inp;  // (N, C)
    int N, C, OC;
    bool accumulate;
} LinearBackwardWeight;

// Causal softmax(Q K^T / sqrt(C / NH)) V for the queries from `first` on. Earlier rows of out stay as they
// are, which makes qkv the cache when sampling.
typedef struct {
    void *out;       // (B, T, C)
    float *lse;      // (B, NH, Tp) log-sum-exp of the scores, in a form private to the back end
    const void *qkv; // (B, T, 3, NH, C / NH)
    int B, T, C, NH, first;
} AttentionForward;

typedef struct {
    void *dqkv;             // (B, T, 3 * C)
    float *delta;           // (B, NH, Tp) scratch
    const void *dout, *out; // (B, T, C)
    const void *qkv;        // (B, T, 3 * C)
    const float *lse;       // from attention_forward with first = 0
    int B, T, C, NH;
} AttentionBackward;

// losses = -log softmax(logits)[targets], over the first V columns. Unless dloss is 0, the logits become
// their gradient, dloss * (softmax - one hot), with zeros in the padding. A row with NO_TARGET has a loss and
// a gradient of 0.
typedef struct {
    void *logits;           // (N, Vp)
    float *losses;          // (N)
    const int32_t *targets; // (N)
    int N, V, Vp;
    float dloss;
    bool accumulate; // of losses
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

// Muon's Nesterov momentum. With g clipped as for AdamW:
//   m = beta m + (1 - beta) g,  and then grads = beta m + (1 - beta) g
// Changes nothing if *norm is not finite.
typedef struct {
    float *m, *grads;
    const float *norm;
    size_t count;
    float beta, max_norm;
} Momentum;

// out = factor * inp / max(*divisor, 1e-7) + diagonal * I
typedef struct {
    void *out;       // (rows, cols), square unless diagonal is 0
    const void *inp; // or NULL, for:
    const float *inp_fp32;
    const float *divisor; // or NULL
    int rows, cols;
    float factor, diagonal;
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
    X(attention_forward, AttentionForward)          \
    X(attention_backward, AttentionBackward)        \
    X(cross_entropy, CrossEntropy)                  \
    X(global_norm, GlobalNorm)                      \
    X(adamw, AdamW)                                 \
    X(momentum, Momentum)                           \
    X(rescale, Rescale)                             \
    X(descend, Descend)
// clang-format on

typedef struct {
    const char *name; // of the device, for people
    Precision precision;
    double peak_flops; // 0 if unknown

    void *(*allocate)(size_t bytes); // aligned to 256 bytes; NULL when memory runs out
    void (*release)(void *memory);
    void (*zero)(void *device, size_t bytes);
    void (*upload)(void *device, const void *host, size_t bytes);   // host may be reused on return
    void (*download)(void *host, const void *device, size_t bytes); // waits for all earlier work
    void (*guard)(void *gap, size_t bytes); // NULL, or watches a gap in an allocation for stray accesses

    // Host memory that a GPU can copy to and from in its turn, while the host goes on. NULL on the CPU.
    void *(*allocate_pinned)(size_t bytes); // exits when memory runs out
    void (*release_pinned)(void *memory);
    void (*copy_pinned)(void *to, const void *from, size_t bytes, bool to_device);

    // A second queue, on which collectives run beside the operations. These three are NULL on the CPU.
    void *(*fork_queue)(void); // returns its stream, which will first wait for all operations so far
    void (*join_queue)(void);  // later operations will wait for all that it has been given
    size_t (*free_bytes)(void);

    // Scratch memory, to be given before any operation runs. Layer norms may then be up to C wide and
    // biases up to 4 * C.
    size_t (*workspace_bytes)(int C);
    void (*use_workspace)(void *workspace, size_t bytes);

    // Times the work between a start and its stop on the device. Reading waits for that work,
    // and frees the timer.
    void *(*start_timer)(void);
    void (*stop_timer)(void *timer);
    double (*read_timer)(void *timer); // in seconds

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define OPERATION_FIELD(name, Arguments) void (*name)(const Arguments *);
    FOR_EACH_OPERATION(OPERATION_FIELD)
} Backend;

// fp32 on `threads` threads; 0 means every core that this process may use.
const Backend *cpu_open(int threads);

// GPU number `index`, or the best one if that is -1. Returns NULL if the machine has none, and exits with
// the cause if it has one that cannot be used.
const Backend *gpu_open(int index, Precision precision);

#ifdef __cplusplus
}
#endif
