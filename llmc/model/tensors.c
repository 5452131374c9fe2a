#include "tensors.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../base/fail.h"
#include "../base/random.h"

// A vector has no columns.
typedef struct {
    const char *name;
    bool is_there;
    int rows, columns;
} Shape;

static Shape shape_of(const Config *c, Role role) {
    int C = c->C, F = c->F, W = qkv_width(c);
    bool centred = c->norm == NORM_LAYER;
    // clang-format off
    const Shape shapes[ROLES] = {
        [WTE]       = {"wte", true, c->Vp, C},        [WPE]       = {"wpe", learns_positions(c), c->max_T, C},
        [LN1_W]     = {"ln1w", true, C, 0},           [LN1_B]     = {"ln1b", centred, C, 0},
        [QKV_W]     = {"qkvw", true, W, C},           [QKV_B]     = {"qkvb", c->qkv_bias, W, 0},
        [QNORM_W]   = {"qnormw", c->qk_norm, c->D, 0}, [KNORM_W]  = {"knormw", c->qk_norm, c->D, 0},
        [ATTPROJ_W] = {"attprojw", true, C, attention_width(c)},
        [ATTPROJ_B] = {"attprojb", c->out_bias, C, 0}, [LN1POST_W] = {"ln1postw", c->post_norms, C, 0},
        [LN2_W]     = {"ln2w", true, C, 0},           [LN2_B]     = {"ln2b", centred, C, 0},
        [GATE_W]    = {"gatew", c->gated, F, C},      [GATE_B]    = {"gateb", c->gated && c->mlp_bias, F, 0},
        [FC_W]      = {"fcw", true, F, C},            [FC_B]      = {"fcb", c->mlp_bias, F, 0},
        [FCPROJ_W]  = {"fcprojw", true, C, F},        [FCPROJ_B]  = {"fcprojb", c->mlp_bias, C, 0},
        [LN2POST_W] = {"ln2postw", c->post_norms, C, 0},
        [LNF_W]     = {"lnfw", true, C, 0},           [LNF_B]     = {"lnfb", centred, C, 0},
        [HEAD_W]    = {"headw", !c->tied, c->Vp, C},
    };
    // clang-format on
    return shapes[role];
}

Tensors tensors_of(const Config *config) {
    Tensors tensors = {.items = host_allocate((size_t)ROLES * (size_t)config->L, sizeof(Tensor))};
    for (Role role = WTE; role < ROLES; role++) {
        Shape shape = shape_of(config, role);
        tensors.first[role] = tensors.count;
        for (int layer = 0; shape.is_there && layer < (is_in_block(role) ? config->L : 1); layer++) {
            Tensor *tensor = &tensors.items[tensors.count++];
            *tensor = (Tensor){.role = role,
                               .rows = shape.rows,
                               .columns = shape.columns ? shape.columns : 1,
                               .used_rows = role == WTE || role == HEAD_W ? config->V : shape.rows,
                               .is_matrix = shape.columns,
                               .offset = tensors.parameters};
            snprintf(tensor->name, sizeof tensor->name, is_in_block(role) ? "%s[%d]" : "%s", shape.name,
                     layer);
            tensors.parameters += tensor_size(tensor);
        }
    }
    tensors.first[NO_BIAS] = tensors.first[NO_BIAS + 1] = tensors.count;
    return tensors;
}

void tensors_free(Tensors *tensors) { free(tensors->items); }

const Tensor *tensor_at(const Tensors *tensors, Role role, int layer) {
    static const Tensor absent;
    int index = tensors->first[role] + layer;
    return index < tensors->first[role + 1] ? &tensors->items[index] : &absent;
}

const Tensor *tensor_named(const Tensors *tensors, const char *name) {
    long layer = strchr(name, '[') ? strtol(strchr(name, '[') + 1, NULL, 10) : 0;
    for (Role role = WTE; role < ROLES && layer >= 0 && layer < MAX_LAYERS; role++) {
        const Tensor *tensor = tensor_at(tensors, role, (int)layer);
        if (tensor->rows && strcmp(tensor->name, name) == 0) return tensor;
    }
    return NULL;
}

const Tensor *tensor_holding(const Tensors *tensors, size_t offset) {
    const Tensor *tensor = &tensors->items[tensors->count - 1];
    while (tensor->offset > offset) tensor--;
    return tensor;
}

Range role_range(const Tensors *tensors, Role role) {
    const Tensor *first = tensor_at(tensors, role, 0);
    size_t layers = (size_t)(tensors->first[role + 1] - tensors->first[role]);
    return (Range){first->offset, first->offset + layers * tensor_size(first)};
}

static bool is_norm_weight(Role role) {
    return role == LN1_W || role == LN2_W || role == LNF_W || role == QNORM_W || role == KNORM_W ||
           role == LN1POST_W || role == LN2POST_W;
}

// A layer at a time, which for GPT-2 makes the same draws as llm.c and PyTorch.
void initial_weights(const Config *config, const Tensors *tensors, uint32_t seed, WeightSink *sink,
                     void *context) {
    // The two projections of every layer add up in the residual stream, so they start smaller.
    const float deviation = 0.02f, projection_deviation = deviation * (1 / sqrtf(2 * (float)config->L));
    Mersenne generator = mersenne_seed(seed);
    for (int layer = 0; layer < config->L; layer++)
        for (Role role = WTE; role < ROLES; role++) {
            const Tensor *tensor = tensor_at(tensors, role, layer);
            size_t size = tensor_size(tensor);
            if (!size) continue;
            float *values = host_allocate(size, sizeof *values);
            if (tensor->is_matrix)
                fill_normal(&generator, values, (size_t)tensor->used_rows * (size_t)tensor->columns,
                            role == ATTPROJ_W || role == FCPROJ_W ? projection_deviation : deviation);
            for (size_t i = 0; i < size && is_norm_weight(role); i++)
                values[i] = (float)(1 - config->norm_offset);
            sink(context, tensor->offset, values, size);
            free(values);
        }
}
