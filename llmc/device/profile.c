#include "profile.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../model/precision.h"
#include "../report/profile_report.h"

enum { MOST_ROWS = 128, MOST_PENDING = 1024 };

static const Backend *timed;
static ProfileRow rows[MOST_ROWS];
static int row_count, steps;
static bool in_step;

// Timers are read in bulk, so that the device never waits for the host between two operations.
static struct {
    ProfileRow *row;
    void *timer;
} pending[MOST_PENDING];
static int pending_count;

static void read_pending(void) {
    for (int i = 0; i < pending_count; i++) pending[i].row->seconds += timed->read_timer(pending[i].timer);
    pending_count = 0;
}

// The arithmetic of the algorithm, and the bytes of its arguments:
// what recomputing or re-reading adds is not work.
typedef struct {
    double flops, reals, floats;
    int shape[3]; // of a GEMM
} Work;

static void *start(const char *operation, Work work) {
    if (!in_step) return NULL;
    ProfileRow *row = rows, wanted = {.operation = operation};
    if (work.shape[0])
        snprintf(wanted.shape, sizeof wanted.shape, "%dx%dx%d", work.shape[0], work.shape[1], work.shape[2]);
    while (row < rows + row_count && (row->operation != operation || strcmp(row->shape, wanted.shape) != 0))
        row++;
    if (row == rows + MOST_ROWS) return NULL;
    if (row == rows + row_count) rows[row_count++] = wanted;
    row->calls++;
    row->flops += work.flops;
    row->bytes += work.reals * (double)precision_bytes(timed->precision) + work.floats * sizeof(float);
    if (pending_count == MOST_PENDING) read_pending();
    pending[pending_count].row = row;
    return pending[pending_count++].timer = timed->start_timer();
}

// `narrow` counts the tensors of N x C, and `wide` those of N x OC.
static Work gemm(Groups groups, int N, int C, int OC, int narrow, int wide, double weight_reals,
                 double weight_floats) {
    double weights = (double)C * OC * (!groups.starts ? 1 : N < groups.E ? N : groups.E);
    return (Work){2.0 * C * OC * N,
                  (double)N * (narrow * C + wide * OC) + weight_reals * weights,
                  weight_floats * weights,
                  {N, C, OC}};
}

static const double NF4_FLOATS = 1.0 / 8 + 1.0 / NF4_BLOCK; // that take as much memory as one such weight

static Work with_adapter(Work work, int N, int R, int width) {
    work.flops += 2.0 * N * R * width;
    work.reals += (double)R * (N + width);
    return work;
}

// Two GEMMs of the same tensors.
static Work twice(Work work) {
    work.flops *= 2;
    return work;
}

// Each multiply has a term for every key that a query sees, were each sequence one document. Each of `passes`
// moves a qkv and an out, or their gradients.
static Work attention(int B, int T, int NH, int NKV, int D, int window, bool bidirectional, int gemms,
                      int passes) {
    double seen = window && window < T ? window : T, pairs = seen * (seen + 1) / 2 + (T - seen) * seen;
    if (bidirectional) pairs = 2 * pairs - T;
    return (Work){.flops = 2 * pairs * gemms * B * NH * D, .reals = 2.0 * passes * B * T * (NH + NKV) * D};
}

// Were all sequences as long as the longest.
static Work decoding(const AttentionDecode *op) {
    double seen = (double)op->B * (op->window && op->window < op->T ? op->window : op->T) * op->D;
    return (Work){.flops = 4 * seen * op->NH, .reals = 2 * seen * op->NKV};
}

// A token writes to each head's state and reads it, in DeltaNet twice. Each of `passes` moves q, k, v and
// out, or their gradients.
static Work scan(const Scan *op, int passes) {
    double rows = (double)passes * op->B * op->T;
    return (Work){.flops = 2 * rows * (op->beta ? 3 : 2) * op->H * op->K * op->V,
                  .reals = 2 * rows * (op->G * op->K + op->H * op->V)};
}

// `reals` and `floats` for each of `count` elements.
static Work streaming(double count, double reals, double floats) {
    return (Work){.reals = count * reals, .floats = count * floats};
}
static int separate_params(void) { return timed->precision != PRECISION_FP32; }

#define TIMED(name, Arguments, work)                                                                         \
    static void name(const Arguments *op) {                                                                  \
        static const char operation[] = #name;                                                               \
        void *timer = start(operation, work);                                                                \
        timed->name(op);                                                                                     \
        if (timer) timed->stop_timer(timer);                                                                 \
    }

TIMED(embedding_forward, EmbeddingForward, streaming((double)op->N * op->C, 2 + !!op->wpe, 0))
TIMED(embedding_backward, EmbeddingBackward, streaming((double)op->N * op->C, 1, 2))
TIMED(layernorm_forward, LayerNormForward, streaming((double)op->N * op->C, 2 + !!op->residual, 0))
TIMED(layernorm_backward, LayerNormBackward, streaming((double)op->N * op->C, 3 + !!op->dresidual, 0))
TIMED(linear_forward, LinearForward,
      with_adapter(gemm(op->groups, op->N, op->C, op->OC, 1,
                        1 + !!op->activated + !!op->residual + !!op->gate, !op->scales,
                        op->scales ? NF4_FLOATS : 0),
                   op->N, op->R, op->OC))
TIMED(linear_backward_input, LinearBackwardInput,
      with_adapter(gemm(op->groups, op->N, op->C, op->OC,
                        1 + !!op->activated + !!op->addend + !!op->pre + 2 * !!op->gate, 1, !op->scales,
                        op->scales ? NF4_FLOATS : 0),
                   op->N, op->R, op->C))
TIMED(linear_backward_weight, LinearBackwardWeight,
      gemm(op->groups, op->N, op->C, op->OC, 1, 1, 0, 1 + op->accumulate))
TIMED(adapter_forward, AdapterForward, gemm(op->groups, op->N, op->C, op->R, 1, 1, 1, 0))
TIMED(adapter_backward, AdapterBackward,
      twice(gemm(op->groups, op->N, op->R, op->OC, 2, 1, 1, 1 + op->accumulate)))
TIMED(rotary_forward, RotaryForward,
      streaming((double)op->N * op->D * ROTARY_HEADS(op), 2 + !!op->q_weight, 0))
TIMED(rotary_backward, RotaryBackward,
      streaming((double)op->N * op->D * ROTARY_HEADS(op), 2 + !!op->q_weight, 0))
TIMED(attention_forward, AttentionForward,
      attention(op->B, op->T, op->NH, op->NKV, op->D, op->window, op->bidirectional, 2, 1))
TIMED(attention_backward, AttentionBackward,
      attention(op->B, op->T, op->NH, op->NKV, op->D, op->window, op->bidirectional, 5, 2))
TIMED(attention_decode, AttentionDecode, decoding(op))
TIMED(output_gate_forward, OutputGateForward, streaming((double)op->N * op->C, 3, 0))
TIMED(output_gate_backward, OutputGateBackward, streaming((double)op->N * op->C, 5, 0))
TIMED(activate, Activate, streaming((double)op->N * op->C, 3, 0))
TIMED(copy_columns, CopyColumns, streaming((double)op->N * op->C, 2 + op->accumulate, 0))
TIMED(conv_forward, ConvForward, streaming((double)op->N * op->X, 2, 0))
TIMED(conv_backward, ConvBackward, streaming((double)op->N * op->X, 3, 0))
TIMED(group_norm_forward, GroupNormForward, streaming((double)op->N * op->C, 2 + !!op->gate, 0))
TIMED(group_norm_backward, GroupNormBackward, streaming((double)op->N * op->C, 3 + 2 * !!op->gate, 0))
TIMED(scan_forward, ScanForward, scan(&op->scan, 1))
TIMED(scan_backward, ScanBackward, scan(&op->scan, 2))
TIMED(route_forward, RouteForward, streaming((double)op->routing.N * op->routing.W, 1, 0))
TIMED(route_backward, RouteBackward,
      streaming((double)op->routing.N *(op->routing.W + op->routing.k * op->F), 2, 0))
TIMED(dispatch, Dispatch, streaming((double)op->N * op->C, 1 + op->K, 0))
TIMED(combine, Combine, streaming((double)op->N * op->C, 1 + op->K + !!op->residual, 0))
TIMED(cross_entropy, CrossEntropy, streaming((double)op->N * op->Vp, 2, 0))
TIMED(global_norm, GlobalNorm, streaming((double)op->count, 0, 1))
TIMED(adamw, AdamW, streaming((double)op->count, separate_params(), 7))
TIMED(adamw8, AdamW8, streaming((double)op->count, separate_params(), 4))
TIMED(momentum, Momentum, streaming((double)op->count, 0, 4))
TIMED(rescale, Rescale, streaming((double)op->rows * op->cols, 1 + !!op->inp + !!op->addend, !op->inp))
TIMED(descend, Descend, streaming((double)op->count, 1 + separate_params(), 2))

const Backend *profile_wrap(const Backend *backend) {
    static Backend wrapper;
    timed = backend;
    wrapper = *backend;
#define WRAP(name, Arguments) wrapper.name = name;
    FOR_EACH_OPERATION(WRAP)
    return &wrapper;
}

void profile_begin_step(void) { in_step = timed; }

void profile_end_step(void) {
    read_pending();
    steps += in_step;
    in_step = false;
}

static int slowest_first(const void *a, const void *b) {
    double difference = ((const ProfileRow *)b)->seconds - ((const ProfileRow *)a)->seconds;
    return (difference > 0) - (difference < 0);
}

void profile_report(void) {
    qsort(rows, (size_t)row_count, sizeof *rows, slowest_first);
    if (!steps) return;
    bool has_roofline = timed->peak_flops && timed->precision == PRECISION_BF16;
    const Card *card = has_roofline ? card_of(&active_gpu.info) : NULL;
    if (timed->is_gpu) report_card(&active_gpu, card);
    report_profile(rows, row_count, steps, card);
}

void profile_report_rooflines(int64_t tokens) { report_rooflines(rows, row_count, tokens); }
