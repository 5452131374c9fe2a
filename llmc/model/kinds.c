#include "kinds.h"

#include <math.h>

// ---- Tensors

const Tensor *declare(Declaring d, Tensor tensor) {
    tensor.layer = d.layer;
    return tensor.series ? tensors_add(d.tensors, tensor) : &no_tensor;
}

const Tensor *declare_table(Declaring d, const char *name, int rows, int used_rows) {
    return declare(d, (Tensor){name, .rows = rows, .columns = d.config->C, .used_rows = used_rows,
                               .start = {START_NORMAL, .value = DEVIATION}});
}

Norm declare_norm(Declaring d, const char *weight, const char *bias, int C) {
    Start one = {START_CONSTANT, .value = (float)(1 - d.config->norm_offset)};
    Norm norm = {.weight = declare(d, (Tensor){weight, .rows = C, .start = one}),
                 .epsilon = d.config->epsilon};
    norm.bias = declare(d, (Tensor){d.config->norm == NORM_LAYER ? bias : NULL, .rows = C});
    return norm;
}

static bool is_target(const Tensors *tensors, LoraTargets any) {
    return tensors->lora.targets ? tensors->lora.targets & any : any;
}

// Counts the values of a linear layer's adapters. Returns a bit for each of them that is no target.
static uint32_t choose_adapters(Tensors *tensors, LinearShape shape) {
    int edges[] = {0, shape.second ?: shape.OC, shape.third ?: shape.OC, shape.OC};
    uint32_t idle = 0;
    LoraTargets rest = shape.targets;
    for (int i = 0; edges[i] < shape.OC; i++, rest &= rest - 1) {
        int sides = edges[i + 1] - edges[i] + (shape.down ? 0 : shape.C);
        if (is_target(tensors, rest & -rest))
            tensors->adapter_values +=
                (size_t)max(shape.experts, 1) * (size_t)tensors->lora.rank * (size_t)sides;
        else
            idle |= 1u << i;
    }
    return idle;
}

// As in PEFT, `down` starts uniform and `up` at zero, so that the model starts as it was. Several adapters
// are stacked in `down`, and lie along the diagonal of `up`. The rank is padded so that any takes the
// kernels' fast forms. Padding is zero on both sides, and so stays zero, as does an adapter that is no
// target.
static void declare_adapter(Declaring d, Linear *linear, LinearNames names, LinearShape shape) {
    int rank = d.tensors->lora.rank,
        ranks = rank * (shape.third    ? 3
                        : shape.second ? 2
                                       : 1),
        R = (ranks + 7) / 8 * 8;
    int E = max(shape.experts, 1);
    // Experts' padding rows are stored and start like the others, but have no effect.
    Tensor down = {names.down,
                   .rows = E * R,
                   .columns = shape.C,
                   .experts = E,
                   .used_rows = E > 1 ? 0 : ranks,
                   .is_projection = true,
                   .is_adapter = true,
                   .start = {START_UNIFORM, .value = 1 / sqrtf((float)shape.C)},
                   .idle_adapters = choose_adapters(d.tensors, shape)};
    linear->down = shape.down ?: declare(d, down);
    Adapted adapted = {linear->weight, linear->down, shape.second ?: E * shape.OC,
                       shape.third ?: E * shape.OC, shape.targets};
    linear->up = declare(d, (Tensor){names.up, .rows = E * shape.OC, .columns = R, .experts = E,
                                     .is_projection = true, .is_adapter = true, .adapted = adapted});
}

Linear declare_linear(Declaring d, LinearNames names, LinearShape shape) {
    float deviation = shape.joins_stream ? DEVIATION * (1 / sqrtf(2 * (float)d.config->L)) : DEVIATION;
    Linear linear = {.down = &no_tensor, .up = &no_tensor};
    linear.weight = declare(d, (Tensor){names.weight, .rows = max(shape.experts, 1) * shape.OC,
                                        .columns = shape.C, .experts = shape.experts, .is_projection = true,
                                        .start = {START_NORMAL, .value = deviation}});
    linear.bias = declare(d, (Tensor){shape.has_bias ? names.bias : NULL, .rows = shape.OC});
    d.tensors->offered |= shape.targets;
    if (d.tensors->lora.rank && is_target(d.tensors, shape.targets))
        declare_adapter(d, &linear, names, shape);
    linear.rows_for_token = shape.experts ? d.config->experts.k : 1;
    return linear;
}

Mlp declare_mlp(Declaring d, LinearNames gate, LinearNames up, LinearShape shape, bool is_fused) {
    Mlp mlp = {0};
    LoraTargets both = shape.experts ? EXPERTS_GATE_UP_PROJ : GATE_UP_PROJ;
    shape.targets = is_fused ? both : GATE_PROJ;
    if (d.config->gated) mlp.gate = declare_linear(d, gate, shape);
    if (is_fused) shape.down = mlp.gate.down, mlp.gate.adds_to_down = true;
    shape.targets = is_fused ? both : UP_PROJ;
    mlp.up = declare_linear(d, up, shape);
    return mlp;
}

// ---- Activations

void *keep_bytes(Layout *layout, size_t bytes, Recompute recomputed_at) {
    Buffer *buffer = layout->next++;
    if (!bytes) return NULL;
    bool is_shared = !layout->model->trains || layout->recompute >= recomputed_at;
    if (!is_shared || buffer->bytes < bytes) *buffer = (Buffer){arena_take(layout->arena, bytes), bytes};
    return buffer->memory;
}

size_t bytes_of_rows(const Model *model, int width) {
    return bytes_of(model, most_rows(model) * (size_t)width);
}

void *keep_rows(Layout *layout, int width) {
    return keep_bytes(layout, bytes_of_rows(layout->model, width), RECOMPUTE_BLOCKS);
}

void keep_norm(Layout *layout, Norm *norm, bool is_recomputed) {
    const Model *model = layout->model;
    size_t statistic = norm->weight->rows ? most_rows(model) * sizeof(float) : 0;
    norm->rows = keep_rows(layout, is_recomputed ? 0 : norm->weight->rows);
    if (is_recomputed && norm->weight->rows) norm->rows = model->final_norm.rows; // which is free by then
    if (model->config.norm == NORM_LAYER) norm->mean = keep_bytes(layout, statistic, RECOMPUTE_BLOCKS);
    norm->rstd = keep_bytes(layout, statistic, RECOMPUTE_BLOCKS);
}

void keep_adapter(Layout *layout, Linear *linear) {
    int width = linear->rows_for_token * linear->up->columns;
    linear->low = keep_rows(layout, width);
    layout->most_low = max(layout->most_low, width);
}

void keep_mlp(Layout *layout, Mlp *mlp) {
    int width = mlp->up.rows_for_token * matrix_rows(mlp->up.weight);
    if (layout->model->config.gated) {
        keep_adapter(layout, &mlp->gate);
        mlp->gates = keep_rows(layout, width);
    }
    keep_adapter(layout, &mlp->up);
    mlp->pre = keep_rows(layout, width);
    mlp->activated = keep_bytes(layout, bytes_of_rows(layout->model, width), RECOMPUTE_ACTIVATION);
}

void *layer_scratch(Layout *layout, size_t bytes) {
    layout->arena->kind = SCRATCH;
    void *memory = keep_bytes(layout, bytes, RECOMPUTE_NOTHING);
    layout->arena->kind = ACTIVATIONS;
    return memory;
}

void *backward_scratch(Layout *layout, size_t bytes) {
    return layer_scratch(layout, layout->model->trains ? bytes : 0);
}
