// What happens before attention: an RMSNorm of each head, and a turn of queries and keys by their position.
// A head stays in fp32 between the two.
#pragma once

#include "layernorm.h"

// `angles` are D / 2 cosines and then the sines. A direction of -1 turns back, which is also the transpose.
static void turn(float *head, const float *angles, Index D, float direction) {
    for (Index i = 0, half = D / 2; i < half; i += LANES) {
        Index left = half - i;
        Vec cosine = load_up_to(angles + i, left), sine = load_up_to(angles + half + i, left) * direction;
        Vec x = load_up_to(head + i, left), y = load_up_to(head + half + i, left);
        store_up_to(head + i, x * cosine - y * sine, left);
        store_up_to(head + half + i, y * cosine + x * sine, left);
    }
}

// Of head h, in either pass. The values' norm has none.
#define WEIGHT_OF(op, h)                                                                                     \
    ((h) < (op)->NH ? (op)->q_weight : (h) < (op)->NH + (op)->NKV ? (op)->k_weight : NULL)

INLINE Vec factor_at(const Real *weight, float offset, Index i, Index D) {
    return weight ? offset + load_up_to(weight + i, D - i) : broadcast(1);
}

static void rotate_rows(const void *context, int begin, int end) {
    const RotaryForward op = *(const RotaryForward *)context;
    Index D = op.D, heads = ROTARY_HEADS(&op), turned = op.NH + op.NKV;
    float *head = thread_scratch();
    for (Index n = begin; n < end; n++) {
        for (Index h = 0; h < heads; h++) {
            Real *stored = (Real *)op.qkv + n * op.W + h * D;
            write_row(head, stored, D, false);
            if (op.q_weight) {
                write_row((Real *)op.raw + (n * heads + h) * D, stored, D, false);
                const Real *weight = WEIGHT_OF(&op, h);
                float rstd = row_rstd(stored, D, 0, op.epsilon);
                for (Index i = 0; i < D; i += LANES)
                    store(head + i, load_up_to(head + i, D - i) * rstd * factor_at(weight, op.offset, i, D));
            }
            if (op.table && h < turned) turn(head, op.table + op.positions[n] * D, D, 1);
            write_row(stored, head, D, false);
        }
    }
}

static void rotary_forward(const RotaryForward *op) { parallel_for(op->N, rotate_rows, op); }

// In place. Its terms of the weight's gradient go into any `sums`.
static void head_norm_backward(const RotaryBackward *op, float *dhead, const Real *raw, const Real *weight,
                               float *sums) {
    Index D = op->D;
    float rstd = row_rstd(raw, D, 0, op->epsilon);
    Vec projection = {0};
    for (Index i = 0; i < D; i += LANES) {
        Vec normalized = load_up_to(raw + i, D - i) * rstd, d = load_up_to(dhead + i, D - i);
        if (sums) store_up_to(sums + i, load_up_to(sums + i, D - i) + d * normalized, D - i);
        store(dhead + i, d *= factor_at(weight, op->offset, i, D));
        projection += d * normalized;
    }
    float pull = sum_lanes(projection) / (float)D * rstd;
    for (Index i = 0; i < D; i += LANES)
        store(dhead + i, (load(dhead + i) - load_up_to(raw + i, D - i) * pull) * rstd);
}

// Any `sums` are those of dq_weight and then of dk_weight.
static void rotary_backward_row(const void *context, Index n, float *sums) {
    const RotaryBackward *op = context;
    Index D = op->D, heads = ROTARY_HEADS(op), turned = op->NH + op->NKV;
    float *dhead = thread_scratch();
    for (Index h = 0; h < heads; h++) {
        Real *stored = (Real *)op->dqkv + n * op->W + h * D;
        write_row(dhead, stored, D, false);
        if (op->table && h < turned) turn(dhead, op->table + op->positions[n] * D, D, -1);
        if (op->q_weight)
            head_norm_backward(op, dhead, (const Real *)op->raw + (n * heads + h) * D, WEIGHT_OF(op, h),
                               sums && h < turned ? sums + (h < op->NH ? 0 : D) : NULL);
        write_row(stored, dhead, D, false);
    }
}

static void rotary_backward(const RotaryBackward *op) {
    RowSums job = {
        .visit = rotary_backward_row, .op = op, .N = op->N, .C = op->D, .accumulate = op->accumulate};
    if (op->q_weight) job.totals[0] = op->dq_weight, job.totals[1] = op->dk_weight;
    sum_over_rows(&job);
}
