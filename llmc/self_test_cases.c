#include "self_test_cases.h"

#include <stdlib.h>

#include "fail.h"

// Set the field `name` of an operation to a new tensor of that name.
#define REALS(name, count) .name = trial_reals(trial, #name, count, -1, 1)
#define FLOATS(name, count) .name = trial_floats(trial, #name, count, -1, 1)

enum { BATCH = 2 };

// Each of V ids in turn, from the last.
static int32_t *token_ids(Trial *trial, int count, int V, bool as_targets) {
    int32_t *ids = host_allocate((size_t)count, sizeof *ids);
    for (int i = 0; i < count; i++) ids[i] = as_targets && i % 3 == 1 ? NO_TARGET : V - 1 - i % V;
    int32_t *on_device = trial_integers(trial, ids, count);
    free(ids);
    return on_device;
}

// The positions of token_ids, sorted by id.
static int32_t *token_order(Trial *trial, int count, int V) {
    int32_t *order = host_allocate((size_t)count, sizeof *order), *next = order;
    for (int first = V - 1; first >= 0; first--)
        for (int position = first; position < count; position += V) *next++ = position;
    int32_t *on_device = trial_integers(trial, order, count);
    free(order);
    return on_device;
}

static void embedding_forward(Trial *trial, const Backend *ops, Shape shape) {
    int T = shape.rows, C = shape.width, V = shape.other, N = BATCH * T;
    ops->embedding_forward(&(EmbeddingForward){REALS(out, N * C), .tokens = token_ids(trial, N, V, false),
                                               REALS(wte, V * C), REALS(wpe, T * C), BATCH, T, C});
}

static void embedding_backward(Trial *trial, const Backend *ops, Shape shape) {
    int T = shape.rows, C = shape.width, V = shape.other, N = BATCH * T;
    ops->embedding_backward(&(EmbeddingBackward){FLOATS(dwte, V * C), FLOATS(dwpe, T * C), REALS(dout, N * C),
                                                 .tokens = token_ids(trial, N, V, false),
                                                 .order = token_order(trial, N, V), BATCH, T, C, true});
}

static void layernorm_forward(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, C = shape.width;
    ops->layernorm_forward(&(LayerNormForward){REALS(out, N * C), FLOATS(mean, N), FLOATS(rstd, N),
                                               .inp = trial_reals(trial, "inp", N * C, -1, 2),
                                               REALS(weight, C), REALS(bias, C), N, C});
}

static void layernorm_backward(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, C = shape.width;
    ops->layernorm_backward(&(LayerNormBackward){
        REALS(dinp, N * C), FLOATS(dweight, C), FLOATS(dbias, C), REALS(dresidual, N * C), REALS(dout, N * C),
        REALS(inp, N * C), REALS(weight, C), FLOATS(mean, N), FLOATS(rstd, N), N, C, true});
}

// The three products share their shapes: the rows and columns of the result, and the depth.

static void linear_forward(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, OC = shape.width, C = shape.other;
    ops->linear_forward(&(LinearForward){REALS(out, N * OC), REALS(gelu, N * OC), REALS(inp, N * C),
                                         REALS(weight, OC * C), REALS(bias, OC), REALS(residual, N * OC), N,
                                         C, OC});
}

static void linear_backward_input(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, C = shape.width, OC = shape.other;
    ops->linear_backward_input(&(LinearBackwardInput){REALS(dinp, N * C), REALS(gelu, N * C),
                                                      REALS(dout, N * OC), REALS(weight, OC * C),
                                                      REALS(pre_gelu, N * C), N, C, OC});
}

static void linear_backward_weight(Trial *trial, const Backend *ops, Shape shape) {
    int OC = shape.rows, C = shape.width, N = shape.other;
    ops->linear_backward_weight(&(LinearBackwardWeight){
        FLOATS(dweight, OC * C), FLOATS(dbias, OC), REALS(dout, N * OC), REALS(inp, N * C), N, C, OC, true});
}

static float *query_statistics(Trial *trial, int T, int NH) {
    return trial_scratch(trial, NH * ((T + ATTENTION_PADDING - 1) / ATTENTION_PADDING * ATTENTION_PADDING));
}

// Scores of this size make the softmax uneven enough that a misplaced one shows.
static AttentionForward attend(Trial *trial, const Backend *ops, Shape shape) {
    int T = shape.rows, NH = shape.other, C = NH * shape.width;
    AttentionForward op = {REALS(out, T * C),
                           .lse = query_statistics(trial, T, NH),
                           .qkv = trial_reals(trial, "qkv", T * 3 * C, -1.5f, 1.5f),
                           1,
                           T,
                           C,
                           NH,
                           0};
    ops->attention_forward(&op);
    return op;
}

static void attention_forward(Trial *trial, const Backend *ops, Shape shape) { attend(trial, ops, shape); }

static void attention_backward(Trial *trial, const Backend *ops, Shape shape) {
    AttentionForward forward = attend(trial, ops, shape);
    int T = forward.T, C = forward.C, NH = forward.NH;
    ops->attention_backward(&(AttentionBackward){REALS(dqkv, T * 3 * C),
                                                 .delta = query_statistics(trial, T, NH), REALS(dout, T * C),
                                                 forward.out, forward.qkv, forward.lse, 1, T, C, NH});
}

static void cross_entropy(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, V = shape.other, Vp = V + shape.width;
    ops->cross_entropy(&(CrossEntropy){.logits = trial_reals(trial, "logits", N * Vp, -8, 8),
                                       FLOATS(losses, N),
                                       .targets = token_ids(trial, N, V, true),
                                       N,
                                       V,
                                       Vp,
                                       0.5f,
                                       true});
}

static void global_norm(Trial *trial, const Backend *ops, Shape shape) {
    ops->global_norm(&(GlobalNorm){FLOATS(norm, 1), FLOATS(values, shape.rows), (size_t)shape.rows});
}

// In fp32 the two are one tensor, so the result is copied to where a bf16 run leaves it.
static void mirror_master(const Backend *ops, void *params, const float *master, int count) {
    if (ops->precision != PRECISION_FP32) return;
    size_t bytes = (size_t)count * sizeof(float);
    float *values = host_allocate(bytes, 1);
    ops->download(values, master, bytes);
    ops->upload(params, values, bytes);
    free(values);
}

static void adamw(Trial *trial, const Backend *ops, Shape shape) {
    int count = shape.rows;
    AdamW op = {REALS(params, count),   FLOATS(master, count),
                FLOATS(m, count),       .v = trial_floats(trial, "v", count, 0.1f, 1),
                FLOATS(grads, count),   .norm = trial_floats(trial, "norm", 1, 2, 3),
                .count = (size_t)count, .learning_rate = 0.5f,
                .beta1 = 0.9f,          .beta2 = 0.95f,
                .correction1 = 0.3f,    .correction2 = 0.2f,
                .epsilon = 1e-8f,       .weight_decay = 0.1f,
                .max_norm = 1};
    void *params = op.params;
    if (ops->precision == PRECISION_FP32) op.params = op.master;
    ops->adamw(&op);
    mirror_master(ops, params, op.master, count);
}

static void momentum(Trial *trial, const Backend *ops, Shape shape) {
    int count = shape.rows;
    ops->momentum(&(Momentum){FLOATS(m, count), FLOATS(grads, count),
                              .norm = trial_floats(trial, "norm", 1, 2, 3), (size_t)count, 0.9f, 1});
}

static void rescale(Trial *trial, const Backend *ops, Shape shape) {
    int n = shape.rows;
    ops->rescale(&(Rescale){REALS(out, n * n), REALS(inp, n * n), .rows = n, n, 1.5f, 2});
    ops->rescale(&(Rescale){REALS(out, n * n), FLOATS(inp_fp32, n * n),
                            .divisor = trial_floats(trial, "divisor", 1, 2, 3), n, n, 1, 0});
}

static void descend(Trial *trial, const Backend *ops, Shape shape) {
    int count = shape.rows;
    Descend op = {REALS(params, count),
                  FLOATS(master, count),
                  REALS(direction, count),
                  FLOATS(norm, 1),
                  (size_t)count,
                  0.5f,
                  0.1f};
    void *params = op.params;
    if (ops->precision == PRECISION_FP32) op.params = op.master;
    ops->descend(&op);
    mirror_master(ops, params, op.master, count);
}

// Odd widths reach the kernels that take any alignment. No size is a whole number of tiles.
// clang-format off
#define EMBEDDINGS {{19, 1032, 7, 0}, {19, 37, 7, 0}}
#define LAYERNORMS {{67, 776, 0, 0}, {67, 37, 0, 0}, {3, 4104, 0, 0}, {3, 4101, 0, 0}}
#define PRODUCTS   {{392, 264, 104, 0},   /* rows choose the tile: 256x256 above 384, */   \
                    {264, 136, 104, 0},   /* 256x128 above 256, */                       \
                    {136, 136, 104, 0},   /* and otherwise 128x128 */                    \
                    {40, 24, 1096, 304},  /* cut along the depth */                      \
                    {67, 69, 37, 0}, {19, 21, 1091, 304}}
#define EACH_TILE  {{72, 72, 40, 0}, {264, 24, 40, 0}, {392, 24, 40, 0}}
#define ATTENTIONS {{150, 64, 2, 0}, {150, 80, 1, 0}, {150, 128, 1, 0}, {150, 37, 2, 0}}
#define LOGITS     {{3, 47, 50257, 0}, {2, 31, 60001, 0}, {5, 2, 67, 0}}
#define COUNTS     {{20008, 0, 0, 0}, {4099, 0, 0, 0}}
#define SQUARES    {{72, 0, 0, 0}, {5, 0, 0, 0}}

const Operation self_test_operations[] = {
    {"embedding_forward",      "T, C, V",             embedding_forward,      1, EMBEDDINGS, {{0}}},
    {"embedding_backward",     "T, C, V",             embedding_backward,     1, EMBEDDINGS, {{0}}},
    {"layernorm_forward",      "N, C",                layernorm_forward,      1, LAYERNORMS, {{0}}},
    {"layernorm_backward",     "N, C",                layernorm_backward,     1, LAYERNORMS, {{0}}},
    {"linear_forward",         "N, OC, C",            linear_forward,         2, PRODUCTS,   EACH_TILE},
    {"linear_backward_input",  "N, C, OC",            linear_backward_input,  1, PRODUCTS,   EACH_TILE},
    {"linear_backward_weight", "OC, C, N",            linear_backward_weight, 1, PRODUCTS,   EACH_TILE},
    {"attention_forward",      "T, head size, heads", attention_forward,      2, ATTENTIONS, {{0}}},
    {"attention_backward",     "T, head size, heads", attention_backward,     4, ATTENTIONS, {{32, 64, 1, 0}}},
    {"cross_entropy",          "N, padding, V",       cross_entropy,          1, LOGITS,     {{0}}},
    {"global_norm",            "count",               global_norm,            1, COUNTS,     {{0}}},
    {"adamw",                  "count",               adamw,                  1, COUNTS,     {{0}}},
    {"momentum",               "count",               momentum,               1, COUNTS,     {{0}}},
    {"rescale",                "side",                rescale,                1, SQUARES,    {{0}}},
    {"descend",                "count",               descend,                1, COUNTS,     {{0}}},
    {0},
};
// clang-format on
