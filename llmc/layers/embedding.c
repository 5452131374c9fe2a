#include "embedding.h"

#include <math.h>

// Rounded like a weight, as it was when these models were trained.
float root_scale(const Model *model, int channels) {
    float scale = model->config.scales_embedding ? sqrtf((float)channels) : 1;
    narrow_from_fp32(model->ops->precision, &scale, 1);
    widen_to_fp32(model->ops->precision, &scale, 1);
    return scale;
}

const void *learned_positions(const Model *model) {
    const Config *c = &model->config;
    return model->wpe->value ? at_row(model, model->wpe->value, c->first_position, c->C) : NULL;
}

void token_type_forward(const Pass *pass, void *rows) {
    const Model *model = pass->model;
    if (!model->wtt->value) return;
    void *looked_up = model->final_norm.rows; // which is free until the stack has run
    int N = pass->N, C = model->config.C;
    model->ops->embedding_forward(&(EmbeddingForward){.out = looked_up,
                                                      .tokens = model->token_types,
                                                      .wte = model->wtt->value,
                                                      .N = N,
                                                      .C = C,
                                                      .scale = 1});
    model->ops->rescale(
        &(Rescale){.out = rows, .inp = rows, .addend = looked_up, .rows = N, .cols = C, .factor = 1});
}

// Only `rows` of it, from `first` on, can have a gradient.
static void table_backward(const Pass *pass, const Tensor *table, int first, int rows, bool accumulate,
                           EmbeddingBackward op) {
    const Backend *ops = pass->model->ops;
    if (!table->grad) return;
    op.dtable = table->grad + (size_t)first * (size_t)table->columns, op.N = pass->N, op.C = table->columns;
    if (!accumulate) ops->zero(op.dtable, (size_t)rows * (size_t)op.C * sizeof(float));
    ops->embedding_backward(&op);
}

void tokens_backward(const Pass *pass, const Tensor *table, const void *dout, float scale, bool accumulate) {
    const Model *model = pass->model;
    table_backward(pass, table, 0, table->used_rows, accumulate,
                   (EmbeddingBackward){.dout = dout,
                                       .ids = model->tokens,
                                       .order = model->by_token,
                                       .frozen_id = model->config.pad_token,
                                       .scale = scale});
}

void positions_backward(const Pass *pass, const Tensor *table, const void *dout) {
    const Model *model = pass->model;
    table_backward(
        pass, table, model->config.first_position, model->T, pass->accumulate,
        (EmbeddingBackward){
            .dout = dout, .ids = model->positions, .order = model->by_position, .frozen_id = -1, .scale = 1});
}

// All rows have one id, so any order is sorted.
void token_type_backward(const Pass *pass, const void *dout) {
    const Model *model = pass->model;
    table_backward(
        pass, model->wtt, 0, 1, pass->accumulate,
        (EmbeddingBackward){
            .dout = dout, .ids = model->token_types, .order = model->by_token, .frozen_id = -1, .scale = 1});
}
