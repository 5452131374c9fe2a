// A layer's matrix may give only the queries and the keys, or only the queries. The rest of each row is then
// copied in, so attention itself reads the same layout in every model.
#include "qkv.h"

#include "linear.h"

// Some columns of a tensor.
typedef struct {
    void *first;
    int stride;
} Columns;

static void copy(const Pass *pass, Columns to, Columns from, int count, bool accumulate) {
    pass->model->ops->copy_columns(
        &(CopyColumns){to.first, from.first, pass->N, count, to.stride, from.stride, accumulate, NULL});
}

static Columns keys_in(const Pass *pass, Heads h, void *rows) {
    return (Columns){at_column(pass, rows, h.gates + h.queries), h.W};
}

static Columns values_in(const Pass *pass, Heads h, void *rows) {
    return (Columns){at_column(pass, rows, h.W - h.keys), h.W};
}

static void rotary_forward(const Pass *pass, const Attention *a, void *rows) {
    const Config *c = &pass->model->config;
    pass->model->ops->rotary_forward(&(RotaryForward){
        .qkv = at_column(pass, rows, a->shape.gates),
        .raw = a->raw,
        .q_weight = a->q_norm->value,
        .k_weight = a->k_norm->value,
        .table = a->rope,
        .positions = positions_of(pass),
        .N = pass->N,
        .NH = a->shape.NH,
        .NKV = a->borrows ? 0 : a->shape.NKV,
        .D = a->shape.D,
        .W = a->shape.W,
        .epsilon = c->epsilon,
        .offset = (float)c->norm_offset,
        .norms_values = c->value_norm,
    });
}

static void rotary_backward(const Pass *pass, const Attention *a, void *drows) {
    const Config *c = &pass->model->config;
    pass->model->ops->rotary_backward(&(RotaryBackward){
        .dqkv = at_column(pass, drows, a->shape.gates),
        .dq_weight = a->q_norm->grad,
        .dk_weight = a->k_norm->grad,
        .raw = a->raw,
        .q_weight = a->q_norm->value,
        .k_weight = a->k_norm->value,
        .table = a->rope,
        .positions = positions_of(pass),
        .N = pass->N,
        .NH = a->shape.NH,
        .NKV = a->borrows ? 0 : a->shape.NKV,
        .D = a->shape.D,
        .W = a->shape.W,
        .epsilon = c->epsilon,
        .offset = (float)c->norm_offset,
        .accumulate = pass->accumulate,
        .norms_values = c->value_norm,
    });
}

void qkv_forward(const Pass *pass, const Attention *a, const void *inp, void *rows) {
    Heads h = a->shape;
    Columns keys = keys_in(pass, h, rows), lent = {a->lent, 2 * h.keys};
    linear_forward(pass, &a->in, (LinearForward){.out = a->projected ?: rows, .inp = inp});
    if (a->projected)
        copy(pass, (Columns){rows, h.W}, (Columns){a->projected, h.projected}, h.projected, false);
    if (a->projected && !a->borrows) copy(pass, values_in(pass, h, rows), keys, h.keys, false);
    if (a->rope || a->raw) rotary_forward(pass, a, rows);
    if (a->lent) copy(pass, a->borrows ? keys : lent, a->borrows ? lent : keys, 2 * h.keys, false);
}

void qkv_backward(const Pass *pass, const Attention *a, const void *inp, void *drows, void *dinp) {
    Heads h = a->shape;
    Columns dkeys = keys_in(pass, h, drows), dlent = {a->dlent, 2 * h.keys};
    if (a->lent)
        copy(pass, a->borrows ? dlent : dkeys, a->borrows ? dkeys : dlent, 2 * h.keys, !a->is_last_borrower);
    if (a->rope || a->raw) rotary_backward(pass, a, drows);
    if (a->projected && !a->borrows) copy(pass, dkeys, values_in(pass, h, drows), h.keys, true);
    if (a->projected)
        copy(pass, (Columns){a->projected, h.projected}, (Columns){drows, h.W}, h.projected, false);
    linear_backward(pass, &a->in, inp, (LinearBackwardInput){.dinp = dinp, .dout = a->projected ?: drows});
}
