#include "kv_cache.h"

#include <math.h>

// Between the steps of a training run, a layer's own rows are its cache.
void *rows_for_qkv(const Pass *pass, const Attention *a) {
    return pass->slots && pass->model->trains ? pass->model->dwide : a->qkv;
}

void exchange_with_cache(const Pass *pass, const Attention *a, void *rows) {
    const Model *model = pass->model;
    int W = a->shape.W, width = 2 * a->shape.keys;
    void *keys = at_column(pass, rows, W - width);
    if (!a->borrows)
        model->ops->copy_columns(&(CopyColumns){a->cache, at_row(model, keys, pass->cached, W), pass->N,
                                                width, width, W, .rows = model->cache_rows});
    if (pass->cached)
        model->ops->copy_columns(&(CopyColumns){keys, at_row(model, a->cache, *pass->slots * model->T, width),
                                                pass->cached, width, W, width, .rows = NULL});
}

void attend_to_cache(const Pass *pass, const Attention *a, void *rows) {
    const Model *model = pass->model;
    Heads h = a->shape;
    model->ops->attention_decode(&(AttentionDecode){
        .out = a->heads,
        .queries = at_column(pass, rows, h.gates),
        .cache = a->cache,
        .rows = model->cache_rows,
        .positions = model->positions,
        .B = pass->B,
        .T = pass->longest,
        .NH = h.NH,
        .NKV = h.NKV,
        .D = h.D,
        .stride = h.W,
        .window = h.window,
        .scale = 1 / sqrtf(model->config.score_divisor),
        .soft_cap = model->config.attention_cap,
    });
}
