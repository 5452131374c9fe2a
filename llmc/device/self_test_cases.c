#include "self_test_cases.h"

#include <math.h>
#include <stdlib.h>

#include "../base/fail.h"
#include "../model/precision.h"

// Set the field `name` of an operation to a new tensor of that name.
#define REALS(name, count) .name = trial_reals(trial, #name, count, -1, 1)
#define FLOATS(name, count) .name = trial_floats(trial, #name, count, -1, 1)

// Or to NULL, unless `wanted`.
#define REALS_IF(wanted, name, count) .name = (wanted) ? trial_reals(trial, #name, count, -1, 1) : NULL
#define FLOATS_IF(wanted, name, count) .name = (wanted) ? trial_floats(trial, #name, count, -1, 1) : NULL

// Each of V ids in turn, from the last.
static int32_t *token_ids(Trial *trial, int count, int V, bool as_targets) {
    int32_t *ids = host_allocate((size_t)count, sizeof *ids);
    for (int i = 0; i < count; i++) ids[i] = as_targets && i % 3 == 1 ? NO_TARGET : V - 1 - i % V;
    int32_t *on_device = trial_integers(trial, ids, count);
    free(ids);
    return on_device;
}

// The rows of token_ids, sorted by id.
static int32_t *token_order(Trial *trial, int count, int V) {
    int32_t *order = host_allocate((size_t)count, sizeof *order), *next = order;
    for (int first = V - 1; first >= 0; first--)
        for (int row = first; row < count; row += V) *next++ = row;
    int32_t *on_device = trial_integers(trial, order, count);
    free(order);
    return on_device;
}

// Of rows that are cut into documents of `length`.
static int32_t *positions(Trial *trial, int count, int length) {
    int32_t *values = host_allocate((size_t)count, sizeof *values);
    for (int i = 0; i < count; i++) values[i] = i % length;
    int32_t *on_device = trial_integers(trial, values, count);
    free(values);
    return on_device;
}

enum { SHORT_DOCUMENT = 11 };

static void embedding_forward(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, C = shape.width, V = shape.other;
    ops->embedding_forward(&(EmbeddingForward){
        REALS(out, N * C), .tokens = token_ids(trial, N, V, false),
        .positions = positions(trial, N, SHORT_DOCUMENT), REALS(wte, V * C),
        REALS_IF(!shape.modern, wpe, SHORT_DOCUMENT * C), .N = N, .C = C, .scale = shape.modern ? 3 : 1});
}

static void embedding_backward(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, C = shape.width, V = shape.other;
    ops->embedding_backward(
        &(EmbeddingBackward){FLOATS(dtable, V * C), REALS(dout, N * C), .ids = token_ids(trial, N, V, false),
                             .order = token_order(trial, N, V), .N = N, .C = C,
                             .frozen_id = shape.modern ? 2 : -1, .scale = shape.modern ? 3 : 1});
}

static void layernorm_forward(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, C = shape.width;
    ops->layernorm_forward(&(LayerNormForward){
        REALS(out, N * C), FLOATS_IF(!shape.modern, mean, N), FLOATS(rstd, N),
        .inp = trial_reals(trial, "inp", N * C, -1, 2), REALS(weight, C), REALS_IF(!shape.modern, bias, C),
        REALS_IF(shape.modern, residual, N * C), .N = N, .C = C, .epsilon = 0.1f, .offset = shape.modern});
}

static void layernorm_backward(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, C = shape.width;
    ops->layernorm_backward(&(LayerNormBackward){
        REALS(dinp, N * C), FLOATS(dweight, C), FLOATS_IF(!shape.modern, dbias, C), REALS(dresidual, N * C),
        REALS(dout, N * C), REALS(inp, N * C), REALS(weight, C), FLOATS_IF(!shape.modern, mean, N),
        FLOATS(rstd, N), .N = N, .C = C, .offset = shape.modern, .accumulate = true});
}

// The three GEMMs share their shapes: the rows and columns of the result, and the depth.

static int activation(Shape shape) {
    return shape.encodes ? ACTIVATION_EXACT_GELU : shape.modern ? ACTIVATION_SILU : ACTIVATION_GELU;
}

static int experts(Shape shape) { return shape.has_experts ? 3 : 1; }

// The second expert has no rows.
static Groups groups(Trial *trial, Shape shape, int N) {
    if (!shape.has_experts) return (Groups){0};
    return (Groups){trial_integers(trial, (int32_t[]){0, N / 9 + 1, N / 9 + 1, N}, 4), experts(shape)};
}

static void *weights(Trial *trial, Shape shape) {
    int count = experts(shape) * shape.width * shape.other;
    return shape.coded ? trial_bits(trial, (count + 1) / 2) : trial_reals(trial, "weight", count, -1, 1);
}

static float *scales(Trial *trial, Shape shape) {
    int count = (experts(shape) * shape.width * shape.other + NF4_BLOCK - 1) / NF4_BLOCK;
    return shape.coded ? trial_floats(trial, "scales", count, 0.5f, 1.5f) : NULL;
}

static void *unpacked(Trial *trial, Shape shape) {
    return shape.unpacks ? trial_scratch(trial, shape.width * shape.other) : NULL;
}

static void linear_forward(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, OC = shape.width, C = shape.other, R = shape.rank;
    ops->linear_forward(&(LinearForward){
        REALS(out, N * OC), REALS(activated, N * OC), REALS(inp, N * C), .weight = weights(trial, shape),
        .scales = scales(trial, shape), REALS_IF(R, low, N * R), REALS_IF(R, up, experts(shape) * OC * R),
        REALS_IF(!shape.has_experts, bias, OC), REALS(residual, N * OC), REALS_IF(shape.modern, gate, N * OC),
        .N = N, .C = C, .OC = OC, .R = R, .activation = activation(shape), .groups = groups(trial, shape, N),
        .unpacked = unpacked(trial, shape)});
}

static void linear_backward_input(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, C = shape.width, OC = shape.other, R = shape.rank;
    LinearBackwardInput op = {REALS(dinp, N * C),
                              REALS_IF(shape.modern, dgate, N * C),
                              REALS(activated, N * C),
                              REALS(dout, N * OC),
                              .weight = weights(trial, shape),
                              .scales = scales(trial, shape),
                              REALS_IF(R, dlow, N * R),
                              REALS_IF(R, down, experts(shape) * R * C),
                              REALS(pre, N * C),
                              .N = N,
                              .C = C,
                              .OC = OC,
                              .R = R,
                              .activation = activation(shape),
                              .groups = groups(trial, shape, N),
                              .unpacked = unpacked(trial, shape)};
    op.gate = op.dgate;
    ops->linear_backward_input(&op);
    if (!shape.modern) return;
    ops->linear_backward_input(&(LinearBackwardInput){REALS(dinp, N * C), .dout = op.dout,
                                                      .weight = op.weight, .scales = op.scales,
                                                      REALS(addend, N * C), .N = N, .C = C, .OC = OC});
}

static void linear_backward_weight(Trial *trial, const Backend *ops, Shape shape) {
    int OC = shape.rows, C = shape.width, N = shape.other;
    ops->linear_backward_weight(&(LinearBackwardWeight){
        FLOATS(dweight, experts(shape) * OC * C), FLOATS_IF(!shape.has_experts, dbias, OC),
        REALS(dout, N * OC), REALS(inp, N * C), .N = N, .C = C, .OC = OC, .accumulate = !shape.has_experts,
        .groups = groups(trial, shape, N)});
}

static void adapter_forward(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, R = shape.width, C = shape.other;
    ops->adapter_forward(&(AdapterForward){REALS(low, N * R), REALS(inp, N * C), REALS(down, R * C), .N = N,
                                           .C = C, .R = R, .scale = 1.5f});
}

static void adapter_backward(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, R = shape.width, OC = shape.other;
    ops->adapter_backward(&(AdapterBackward){REALS(dlow, N * R), FLOATS(dup, OC * R), REALS(dout, N * OC),
                                             REALS(low, N * R), REALS(up, OC * R), .N = N, .OC = OC, .R = R,
                                             .rank = R / 3, .second = OC / 2, .third = 3 * OC / 4,
                                             .scale = 1.5f, .accumulate = true});
}

// Of a tensor that is some columns of a wider one, as it is in modern models.
static int stride_of(Shape shape, int width) { return shape.modern ? width + 24 : width; }

// Two query heads share each head of keys, and the table need not hold true cosines. The norms are modern,
// and the widest heads have their values normed too.

static void rotary_forward(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, D = shape.width, NKV = shape.other, NH = 2 * NKV;
    int W = stride_of(shape, (NH + 2 * NKV) * D);
    ops->rotary_forward(&(RotaryForward){
        REALS(qkv, N * W), REALS_IF(shape.modern, raw, N * W), REALS_IF(shape.modern, q_weight, D),
        REALS_IF(shape.modern, k_weight, D), FLOATS(table, SHORT_DOCUMENT * D),
        .positions = positions(trial, N, SHORT_DOCUMENT), .N = N, .NH = NH, .NKV = NKV, .D = D, .W = W,
        .epsilon = 0.1f, .offset = 1, .norms_values = D == MAX_HEAD_SIZE});
}

static void rotary_backward(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, D = shape.width, NKV = shape.other, NH = 2 * NKV;
    int W = stride_of(shape, (NH + 2 * NKV) * D);
    ops->rotary_backward(&(RotaryBackward){
        REALS(dqkv, N * W), FLOATS_IF(shape.modern, dq_weight, D), FLOATS_IF(shape.modern, dk_weight, D),
        REALS_IF(shape.modern, raw, N * W), REALS_IF(shape.modern, q_weight, D),
        REALS_IF(shape.modern, k_weight, D), FLOATS(table, SHORT_DOCUMENT * D),
        .positions = positions(trial, N, SHORT_DOCUMENT), .N = N, .NH = NH, .NKV = NKV, .D = D, .W = W,
        .epsilon = 0.1f, .offset = 1, .accumulate = true, .norms_values = D == MAX_HEAD_SIZE});
}

static float *query_statistics(Trial *trial, int T, int NH) {
    return trial_scratch(trial, NH * ((T + ATTENTION_PADDING - 1) / ATTENTION_PADDING * ATTENTION_PADDING));
}

// Scores of this size make the softmax uneven enough that a misplaced one shows.
static AttentionForward attend(Trial *trial, const Backend *ops, Shape shape) {
    int T = shape.rows, D = shape.width, NH = shape.other, NKV = shape.modern ? 1 : NH;
    int W = stride_of(shape, (NH + 2 * NKV) * D);
    AttentionForward op = {
        REALS(out, T * NH * D),
        .lse = query_statistics(trial, T, NH),
        .qkv = trial_reals(trial, "qkv", T * W, -1.5f, 1.5f),
        .positions = positions(trial, T, shape.modern ? 2 * T / 3 : T),
        .B = 1,
        .T = T,
        .NH = NH,
        .NKV = NKV,
        .D = D,
        .W = W,
        .window = shape.modern ? T / 2 : 0,
        .scale = 1 / sqrtf((float)D),
        .soft_cap = shape.modern ? 2 : 0,
        .bidirectional = shape.encodes,
    };
    ops->attention_forward(&op);
    return op;
}

static void attention_forward(Trial *trial, const Backend *ops, Shape shape) { attend(trial, ops, shape); }

static void attention_backward(Trial *trial, const Backend *ops, Shape shape) {
    AttentionForward forward = attend(trial, ops, shape);
    int T = forward.T, NH = forward.NH, NKV = forward.NKV, D = forward.D, W = forward.W;
    ops->attention_backward(&(AttentionBackward){
        REALS(dqkv, T * W),
        .delta = query_statistics(trial, T, NH),
        .dq_sums = trial_scratch(trial, T * NH * D),
        REALS(dout, T * NH * D),
        .out = forward.out,
        .qkv = forward.qkv,
        .lse = forward.lse,
        .positions = forward.positions,
        .B = 1,
        .T = T,
        .NH = NH,
        .NKV = NKV,
        .D = D,
        .W = W,
        .window = forward.window,
        .scale = forward.scale,
        .soft_cap = forward.soft_cap,
        .bidirectional = forward.bidirectional,
    });
}

// Of two sequences, the second is the shorter, and comes first in the cache.
static void attention_decode(Trial *trial, const Backend *ops, Shape shape) {
    int T = shape.rows, D = shape.width, NH = shape.other, stride = stride_of(shape, NH * D);
    ops->attention_decode(&(AttentionDecode){
        REALS(out, 2 * NH * D), .queries = trial_reals(trial, "queries", 2 * stride, -1.5f, 1.5f),
        .cache = trial_reals(trial, "cache", (T + 5) * 2 * D, -1.5f, 1.5f),
        .rows = trial_integers(trial, (int32_t[]){T + 4, 4}, 2),
        .positions = trial_integers(trial, (int32_t[]){T - 1, 4}, 2), .B = 2, .T = T, .NH = NH, .NKV = 1,
        .D = D, .stride = stride, .window = T / 2, .scale = 1 / sqrtf((float)D), .soft_cap = 2});
}

static void output_gate_forward(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, C = shape.width, stride = stride_of(shape, C);
    ops->output_gate_forward(
        &(OutputGateForward){REALS(out, N * C), REALS(inp, N * C), REALS(gate, N * stride), N, C, stride});
}

static void output_gate_backward(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, C = shape.width, stride = stride_of(shape, C);
    ops->output_gate_backward(&(OutputGateBackward){REALS(dinp, N * C), REALS(dgate, N * stride),
                                                    REALS(dout, N * C), REALS(inp, N * C),
                                                    REALS(gate, N * stride), N, C, stride});
}

static void activate(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, C = shape.width;
    ops->activate(
        &(Activate){REALS(out, N * C), REALS(gate, N * C), REALS(inp, N * C), N, C, ACTIVATION_GELU});
}

// The first call reverses the rows. The second adds to the first columns of each row the next ones.
static void copy_columns(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, C = shape.width, stride = stride_of(shape, 2 * C);
    CopyColumns op = {REALS(out, N * stride),       REALS(inp, N * C), N, C, stride, C, false,
                      token_ids(trial, N, N, false)};
    ops->copy_columns(&op);
    const void *next = (char *)op.out + (size_t)C * precision_bytes(ops->precision);
    ops->copy_columns(&(CopyColumns){op.out, next, N, C, stride, stride, true, NULL});
}

// The second call goes on from the history that the first has left.
static void conv_forward(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, X = shape.width, stride = stride_of(shape, X);
    int32_t *row_positions = positions(trial, N + 1, SHORT_DOCUMENT);
    ConvForward op = {REALS(out, N * X),
                      REALS(history, (CONV_TAPS - 1) * X),
                      REALS(inp, N * stride),
                      REALS(weight, X * CONV_TAPS),
                      REALS(bias, X),
                      row_positions,
                      N,
                      X,
                      stride};
    ops->conv_forward(&op);
    ops->conv_forward(&(ConvForward){REALS(out, X), op.history, REALS(inp, X), op.weight, NULL,
                                     row_positions + N, 1, X, X});
}

static void conv_backward(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, X = shape.width, stride = stride_of(shape, X);
    ops->conv_backward(&(ConvBackward){
        REALS(dinp, N * stride), FLOATS(dweight, X * CONV_TAPS), FLOATS(dbias, X), REALS(dout, N * X),
        REALS(inp, N * stride), REALS(weight, X * CONV_TAPS), REALS(bias, X),
        positions(trial, N, SHORT_DOCUMENT), N, X, stride, .accumulate = true});
}

// Groups as small as a head share a weight and are gated last, as in DeltaNet. Wider ones are as in Mamba-2.
static GroupNormForward group_norm_inputs(Trial *trial, Shape shape) {
    int N = shape.rows, C = shape.width, group = shape.other, stride = stride_of(shape, C);
    bool is_wide = group > MAX_SCAN_SIZE;
    int weight_size = is_wide ? C : group;
    return (GroupNormForward){REALS(inp, N * C),
                              REALS(gate, N * stride),
                              REALS(weight, weight_size),
                              N,
                              C,
                              group,
                              weight_size,
                              .inp_stride = C,
                              .gate_stride = stride,
                              .epsilon = 0.1f,
                              .gates_first = is_wide};
}

static void group_norm_forward(Trial *trial, const Backend *ops, Shape shape) {
    GroupNormForward op = group_norm_inputs(trial, shape);
    op.out = trial_reals(trial, "out", op.N * op.C, -1, 1);
    ops->group_norm_forward(&op);
}

static void group_norm_backward(Trial *trial, const Backend *ops, Shape shape) {
    GroupNormForward f = group_norm_inputs(trial, shape);
    ops->group_norm_backward(&(GroupNormBackward){
        REALS(dinp, f.N * f.C), REALS(dgate, f.N * f.gate_stride), FLOATS(dweight, f.weight_size),
        REALS(dout, f.N * f.C), f.inp, f.gate, f.weight, f.N, f.C, f.group, f.weight_size, f.inp_stride,
        f.gate_stride, f.epsilon, f.gates_first, .accumulate = true});
}

// The heads share their keys, and decay slowly enough that a chunk's state counts in the next. There are
// enough of them that a gradient with one sum for each has a typical size, though some sums cancel. DeltaNet
// is the modern one. Each row of a view has a gap of 8 after it.
static Scan make_scan(Trial *trial, const Backend *ops, Shape shape, bool for_backward) {
    int T = shape.rows, K = shape.width, V = shape.other, H = 8;
    int qk_stride = K + 8, v_stride = H * V + 8, dt_stride = H + 8;
    size_t bytes = ops->scan_scratch_bytes(1, T, H, 1, K, V, shape.modern, for_backward);
    Scan scan = {.B = 1, T, H, 1, K, V, qk_stride, v_stride, dt_stride, 0.7f, 1 / sqrtf((float)K)};
    scan.q = trial_reals(trial, "q", T * qk_stride, -1, 1);
    scan.k = trial_reals(trial, "k", T * qk_stride, -1, 1);
    scan.v = trial_reals(trial, "v", T * v_stride, -1, 1);
    scan.dt = trial_reals(trial, "dt", T * dt_stride, -1, 1);
    scan.beta = shape.modern ? trial_reals(trial, "beta", T * dt_stride, -1, 1) : NULL;
    scan.log_rate = trial_reals(trial, "log_rate", H, -4, -3);
    scan.step_bias = trial_reals(trial, "step_bias", H, -1, 1);
    scan.skip = shape.modern ? NULL : trial_reals(trial, "skip", H, -1, 1);
    scan.positions = positions(trial, T, 3 * T / 5);
    scan.scratch = trial_scratch(trial, (int)((bytes + 3) / sizeof(float)));
    return scan;
}

// Its state goes on to one more token, as in decoding.
static void scan_forward(Trial *trial, const Backend *ops, Shape shape) {
    Scan scan = make_scan(trial, ops, shape, false);
    float *state = trial_scratch(trial, scan.H * scan.K * scan.V);
    ops->scan_forward(&(ScanForward){REALS(out, scan.T * scan.H * scan.V), state, scan});
    scan.T = 1, scan.positions++;
    ops->scan_forward(&(ScanForward){REALS(out, scan.H * scan.V), state, scan});
}

static void scan_backward(Trial *trial, const Backend *ops, Shape shape) {
    Scan scan = make_scan(trial, ops, shape, true);
    int T = scan.T, H = scan.H;
    ops->scan_backward(&(ScanBackward){
        REALS(dq, T * scan.qk_stride), REALS(dk, T * scan.qk_stride), REALS(dv, T * scan.v_stride),
        REALS(ddt, T * scan.dt_stride), REALS_IF(scan.beta, dbeta, T * scan.dt_stride),
        .dlog_rate = trial_sums(trial, "dlog_rate", H), .dstep_bias = trial_sums(trial, "dstep_bias", H),
        FLOATS_IF(scan.skip, dskip, H), REALS(dout, T * H * scan.V), .scan = scan, .accumulate = true});
}

enum { CHOSEN = 3, SLOTS = CHOSEN + 1 }; // the last slot is the shared expert's

static RouteForward route(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, E = shape.width, W = E / 8 * 8 + 8;
    Routing r = {.chosen = (int32_t *)trial_scratch(trial, N * CHOSEN),
                 FLOATS(weights, N * SLOTS),
                 .places = (int32_t *)trial_scratch(trial, N * SLOTS),
                 .load = (int32_t *)trial_scratch(trial, E),
                 .positions = positions(trial, N, SHORT_DOCUMENT),
                 .N = N,
                 .E = E,
                 .k = CHOSEN,
                 .W = W,
                 .shared = SHARED_GATED,
                 .renormalizes = shape.modern,
                 .expert_scales = trial_reals(trial, "expert_scales", E, 0.5f, 2)};
    void *logits = trial_reals(trial, "logits", N * W + 1, -3, 3);
    if (shape.other % 8) logits = (char *)logits + precision_bytes(ops->precision);
    RouteForward op = {(int32_t *)trial_scratch(trial, E + 1), logits, r, false};
    ops->route_forward(&op);
    return op;
}

static void route_forward(Trial *trial, const Backend *ops, Shape shape) { route(trial, ops, shape); }

// What each token chose shows in the rows that go to its experts and come back.
static void dispatch(Trial *trial, const Backend *ops, Shape shape) {
    Routing r = route(trial, ops, shape).routing;
    int N = r.N, C = shape.other;
    ops->dispatch(
        &(Dispatch){REALS(out, N * SLOTS * C), REALS(inp, N * C), r.places, r.weights, N, SLOTS, C});
}

static void combine(Trial *trial, const Backend *ops, Shape shape) {
    Routing r = route(trial, ops, shape).routing;
    int N = r.N, C = shape.other;
    ops->combine(&(Combine){REALS(out, N * C), REALS(inp, N * SLOTS * C), REALS(residual, N * C), r.places,
                            r.weights, N, SLOTS, C});
}

static void route_backward(Trial *trial, const Backend *ops, Shape shape) {
    RouteForward forward = route(trial, ops, shape);
    int N = shape.rows, C = shape.other;
    ops->route_backward(&(RouteBackward){(void *)forward.logits, REALS(pre, N * CHOSEN * C),
                                         REALS(dpre, N * CHOSEN * C), REALS(shared_pre, N * C),
                                         REALS(shared_dpre, N * C), C, C, 20, forward.routing,
                                         FLOATS(dexpert_scales, shape.width), forward.starts, true});
}

static void cross_entropy(Trial *trial, const Backend *ops, Shape shape) {
    int N = shape.rows, V = shape.other, Vp = V + shape.width;
    ops->cross_entropy(&(CrossEntropy){.logits = trial_reals(trial, "logits", N * Vp, -8, 8),
                                       FLOATS(losses, N),
                                       .targets = token_ids(trial, N, V, true),
                                       .N = N,
                                       .V = V,
                                       .Vp = Vp,
                                       .dloss = 0.5f,
                                       .soft_cap = shape.modern ? 6 : 0,
                                       .accumulate = true,
                                       FLOATS_IF(shape.modern, weights, N)});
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

// A GPU's roots may tip a rare code over to its neighbour, so each block's codes are compared as two sums.
// These are weighted by place, and come to about 1.
static void compare_moments(Trial *trial, const Backend *ops, const MomentBlock *moments, int count) {
    float *digests = trial_floats(trial, "moments", (count + MOMENT_BLOCK - 1) / MOMENT_BLOCK * 4, 0, 1);
    for (int first = 0; first < count; first += MOMENT_BLOCK) {
        MomentBlock block;
        ops->download(&block, moments + first / MOMENT_BLOCK, sizeof block);
        float digest[] = {0, 0, block.m_scale, block.v_scale};
        for (int i = 0; i < MOMENT_BLOCK && first + i < count; i++) {
            digest[0] += (float)((MOMENT_BLOCK + i) * (block.m[i] + 128)) * 0x1p-24f;
            digest[1] += (float)((MOMENT_BLOCK + i) * block.v[i]) * 0x1p-24f;
        }
        ops->upload(digests + (ptrdiff_t)first / MOMENT_BLOCK * 4, digest, sizeof digest);
    }
}

static void adamw8(Trial *trial, const Backend *ops, Shape shape) {
    int count = shape.rows, blocks = (count + MOMENT_BLOCK - 1) / MOMENT_BLOCK;
    AdamW8 op = {REALS(params, count),
                 FLOATS(master, count),
                 .moments = trial_bits(trial, blocks * (int)sizeof(MomentBlock)),
                 FLOATS(grads, count),
                 .norm = trial_floats(trial, "norm", 1, 2, 3),
                 .count = (size_t)count,
                 .dice = 0xffffff00,
                 .learning_rate = 0.5f,
                 .beta1 = 0.9f,
                 .beta2 = 0.95f,
                 .correction1 = 0.3f,
                 .correction2 = 0.2f,
                 .epsilon = 0.1f,
                 .weight_decay = 0.1f,
                 .max_norm = 1};
    for (int i = 0; i < blocks; i++)
        ops->upload(&op.moments[i].m_scale, (float[]){0.5f + 0.1f * (float)i, 1}, 2 * sizeof(float));
    void *params = op.params;
    if (ops->precision == PRECISION_FP32) op.params = op.master;
    ops->adamw8(&op);
    mirror_master(ops, params, op.master, count);
    compare_moments(trial, ops, op.moments, count);
}

static void momentum(Trial *trial, const Backend *ops, Shape shape) {
    int count = shape.rows;
    ops->momentum(&(Momentum){FLOATS(m, count), FLOATS(grads, count),
                              .norm = trial_floats(trial, "norm", 1, 2, 3), (size_t)count, 0.9f, 1});
}

static void rescale(Trial *trial, const Backend *ops, Shape shape) {
    int n = shape.rows;
    ops->rescale(&(Rescale){REALS(out, n * n), REALS(inp, n * n), REALS(addend, n * n), .rows = n, n, 1.5f, 2,
                            REALS(scalar, 1)});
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
#define PLAIN(...)  {__VA_ARGS__, .modern = false}
#define MODERN(...) {__VA_ARGS__, .modern = true}
#define QLORA(...)  {__VA_ARGS__, .modern = true, .coded = true, .rank = 40}
#define EXPERTS(...) {__VA_ARGS__, .modern = true, .has_experts = true}
#define EMBEDDINGS {PLAIN(38, 1032, 7), PLAIN(38, 37, 7), MODERN(38, 72, 7)}
#define LAYERNORMS {PLAIN(67, 776), PLAIN(67, 37), PLAIN(3, 4104), PLAIN(3, 4101),                 \
                    MODERN(67, 72), MODERN(5, 37), MODERN(3, 4104)}
#define GEMMS       PLAIN(392, 264, 104),     /* rows choose the tile: 256x256 above 384, */       \
                    PLAIN(264, 136, 104),     /* 256x128 above 256, */                             \
                    PLAIN(136, 136, 104),     /* and otherwise 128x128 */                          \
                    PLAIN(40, 24, 1096, 304), /* cut along the depth */                            \
                    PLAIN(72, 8, 520, 304),   /* likewise, and too tall for a thin tile */         \
                    PLAIN(67, 69, 37), PLAIN(19, 21, 1091, 304),                                   \
                    MODERN(72, 72, 40), MODERN(19, 21, 37), EXPERTS(152, 24, 72), EXPERTS(19, 21, 37)
#define BY_WEIGHTS  GEMMS, QLORA(392, 24, 72), QLORA(264, 24, 72), QLORA(40, 136, 104),         \
                    QLORA(19, 21, 37), PLAIN(40, 24, 776, 304, .rank = 16),                        \
                    QLORA(8, 136, 72, .unpacks = true), PLAIN(392, 8, 256) /* staggered */, \
                    PLAIN(24, 24, 40, .encodes = true)
#define FORWARDS   {BY_WEIGHTS, PLAIN(1, 24, 2056), QLORA(1, 24, 2080), /* one row, as in decoding */ \
                    EXPERTS(2, 24, 96, .coded = true, .rank = 8)}
#define TILES       PLAIN(72, 72, 40), PLAIN(264, 24, 40), PLAIN(392, 24, 40)
#define AND_NF4    {TILES, QLORA(24, 24, 40)}
#define ADAPTERS   {PLAIN(72, 16, 104), PLAIN(67, 72, 37), PLAIN(1, 16, 776),                      \
                    PLAIN(776, 8, 776, 3), /* only its last wave is cut */                         \
                    PLAIN(771, 8, 771, 304)}
#define ROTATIONS  {PLAIN(37, 64, 2), PLAIN(37, 38, 1),                                            \
                    MODERN(37, 96, 2), MODERN(19, 512, 1), MODERN(37, 38, 1)}
#define ATTENTIONS  PLAIN(150, 64, 2), PLAIN(150, 80, 1), PLAIN(150, 128, 1), PLAIN(150, 37, 2),   \
                    MODERN(150, 64, 2), MODERN(40, 96, 2), MODERN(40, 128, 2), MODERN(40, 256, 2), \
                    MODERN(40, 131, 2), MODERN(40, 512, 2), MODERN(150, 32, 2, .encodes = true)
#define DECODES    {MODERN(40, 512, 2), MODERN(230, 64, 6), MODERN(230, 37, 2),                    \
                    MODERN(1000, 8, 17, 1) /* several steps in a split */}
#define GATES      {MODERN(5, 2056), MODERN(5, 37)}
#define CONVS      {MODERN(135, 72), MODERN(135, 37), MODERN(5, 520)}
#define GROUPS     {MODERN(23, 384, 128), MODERN(23, 111, 37), MODERN(3, 3088, 1544), MODERN(3, 1062, 531)}
#define SCANS      {PLAIN(90, 128, 32), MODERN(90, 40, 80), MODERN(90, 37, 5)}
#define ROUTES     {MODERN(12, 37, 72), PLAIN(12, 8, 37)}
#define LOGITS     {PLAIN(3, 47, 50257), PLAIN(2, 31, 60001), PLAIN(5, 2, 67),                     \
                    MODERN(2, 31, 60001), MODERN(5, 2, 67)}
#define COUNTS     {PLAIN(20008), PLAIN(4099)}
#define BLOCKS     {PLAIN(2504), PLAIN(771)}
#define SQUARES    {PLAIN(72), PLAIN(5)}

const Operation self_test_operations[] = {
    {"embedding_forward",      "N, C, V",             embedding_forward,      1, EMBEDDINGS, {{0}}},
    {"embedding_backward",     "N, C, V",             embedding_backward,     1, EMBEDDINGS, {{0}}},
    {"layernorm_forward",      "N, C",                layernorm_forward,      1, LAYERNORMS, {{0}}},
    {"layernorm_backward",     "N, C",                layernorm_backward,     1, LAYERNORMS, {{0}}},
    {"linear_forward",         "N, OC, C",            linear_forward,         2, FORWARDS,   AND_NF4},
    {"linear_backward_input",  "N, C, OC",            linear_backward_input,  1, {BY_WEIGHTS}, AND_NF4},
    {"linear_backward_weight", "OC, C, N",            linear_backward_weight, 1, {GEMMS}, {TILES}},
    {"adapter_forward",        "N, R, C",             adapter_forward,        1, ADAPTERS,   {{0}}},
    {"adapter_backward",       "N, R, OC",            adapter_backward,       1, ADAPTERS,   {{0}}},
    {"rotary_forward",         "N, head size, NKV",   rotary_forward,         1, ROTATIONS,  {{0}}},
    {"rotary_backward",        "N, head size, NKV",   rotary_backward,        1, ROTATIONS,  {{0}}},
    {"attention_forward",      "T, head size, heads", attention_forward,      2, {ATTENTIONS}, {{0}}},
    {"attention_backward",     "T, head size, heads", attention_backward,     4, {ATTENTIONS}, {PLAIN(32, 64, 1)}},
    {"attention_decode",       "T, head size, heads", attention_decode,       2, DECODES,    {{0}}},
    {"output_gate_forward",    "N, C",                output_gate_forward,    1, GATES,      {{0}}},
    {"output_gate_backward",   "N, C",                output_gate_backward,   1, GATES,      {{0}}},
    {"activate",               "N, C",                activate,               1, GATES,      {{0}}},
    {"copy_columns",           "N, C",                copy_columns,           1, GATES,      {{0}}},
    {"conv_forward",           "N, X",                conv_forward,           1, CONVS,      {{0}}},
    {"conv_backward",          "N, X",                conv_backward,          1, CONVS,      {{0}}},
    {"group_norm_forward",     "N, C, group",         group_norm_forward,     1, GROUPS,     {{0}}},
    {"group_norm_backward",    "N, C, group",         group_norm_backward,    1, GROUPS,     {{0}}},
    {"scan_forward",           "T, K, V",             scan_forward,           3, SCANS,      {{0}}},
    {"scan_backward",          "T, K, V",             scan_backward,          4, SCANS,      {{0}}},
    {"route_forward",          "N, experts, C",       route_forward,          1, ROUTES,     {{0}}},
    {"dispatch",               "N, experts, C",       dispatch,               1, ROUTES,     {{0}}},
    {"combine",                "N, experts, C",       combine,                1, ROUTES,     {{0}}},
    {"route_backward",         "N, experts, C",       route_backward,         1, ROUTES,     {{0}}},
    {"cross_entropy",          "N, padding, V",       cross_entropy,          1, LOGITS,     {{0}}},
    {"global_norm",            "count",               global_norm,            1, COUNTS,     {{0}}},
    {"adamw",                  "count",               adamw,                  1, COUNTS,     {{0}}},
    {"adamw8",                 "count",               adamw8,                 1, BLOCKS,     {{0}}},
    {"momentum",               "count",               momentum,               1, COUNTS,     {{0}}},
    {"rescale",                "side",                rescale,                1, SQUARES,    {{0}}},
    {"descend",                "count",               descend,                1, COUNTS,     {{0}}},
    {0},
};
// clang-format on
