#include "tensors.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../base/fail.h"

// A vector has no columns.
typedef struct {
    const char *name;
    bool is_there;
    int rows, columns;
} Shape;

int adapters_in(const Config *config, Role role) {
    return (role == QKV_DOWN || role == QKV_UP) && !config_is_gpt2(config) ? 3 : 1;
}

// Ranks are padded, so that any takes the kernels' fast forms. Padding is zero on both sides, and so stays
// zero.
static Shape shape_of(const Config *c, Lora lora, Role role) {
    int C = c->C, F = c->F, W = qkv_width(c), R = (adapters_in(c, role) * lora.rank + 7) / 8 * 8;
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

        [QKV_DOWN]     = {"qkvdown", R, R, C},              [QKV_UP]     = {"qkvup", R, W, R},
        [ATTPROJ_DOWN] = {"attprojdown", R, R, attention_width(c)}, [ATTPROJ_UP] = {"attprojup", R, C, R},
        [GATE_DOWN]    = {"gatedown", R && c->gated, R, C}, [GATE_UP]    = {"gateup", R && c->gated, F, R},
        [FC_DOWN]      = {"fcdown", R, R, C},               [FC_UP]      = {"fcup", R, F, R},
        [FCPROJ_DOWN]  = {"fcprojdown", R, R, F},           [FCPROJ_UP]  = {"fcprojup", R, C, R},
    };
    // clang-format on
    return shapes[role];
}

static Tensor describe(const Config *config, Lora lora, Role role, Shape shape) {
    bool is_frozen = lora.rank && !is_adapter(role);
    return (Tensor){.role = role,
                    .rows = shape.rows,
                    .columns = shape.columns ? shape.columns : 1,
                    .used_rows = role == WTE || role == HEAD_W ? config->V
                                 : is_down(role)               ? adapters_in(config, role) * lora.rank
                                                               : shape.rows,
                    .is_matrix = shape.columns,
                    .is_frozen = is_frozen,
                    .is_nf4 = is_frozen && lora.in_nf4 && shape.columns && is_in_block(role)};
}

Tensors tensors_of(const Config *config, Lora lora) {
    Tensors tensors = {.items = host_allocate((size_t)ROLES * (size_t)config->L, sizeof(Tensor)),
                       .lora = lora};
    for (Role role = WTE; role < ROLES; role++) {
        Shape shape = shape_of(config, lora, role);
        tensors.first[role] = tensors.count;
        for (int layer = 0; shape.is_there && layer < (is_in_block(role) ? config->L : 1); layer++) {
            Tensor *tensor = &tensors.items[tensors.count++];
            *tensor = describe(config, lora, role, shape);
            tensor->layer = layer, tensor->offset = tensors.parameters;
            snprintf(tensor->name, sizeof tensor->name, is_in_block(role) ? "%s[%d]" : "%s", shape.name,
                     layer);
            *(tensor->is_frozen ? &tensors.frozen_values : &tensors.parameters) += tensor_size(tensor);
        }
    }
    tensors.first[NONE] = tensors.first[NONE + 1] = tensors.count;
    tensors.first_trained = lora.rank ? tensors.first[FIRST_ADAPTER] : 0;
    return tensors;
}

// Without adapters it is the last tensor, so the others keep their places.
void tensors_freeze_head(Tensors *tensors) {
    Tensor *last = &tensors->items[tensors->count - 1];
    if (last->role != HEAD_W) return;
    last->is_frozen = true;
    tensors->parameters = last->offset, tensors->frozen_values = tensor_size(last);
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
    Role role = ROLES - 1;
    while (!tensor_at(tensors, role, 0)->rows || tensor_at(tensors, role, 0)->offset > offset) role--;
    const Tensor *first = tensor_at(tensors, role, 0);
    return first + (offset - first->offset) / tensor_size(first);
}

Range role_range(const Tensors *tensors, Role role) {
    const Tensor *first = tensor_at(tensors, role, 0);
    size_t layers = (size_t)(tensors->first[role + 1] - tensors->first[role]);
    return (Range){first->offset, first->offset + (first->is_frozen ? 0 : layers * tensor_size(first))};
}

size_t count_trained(const Config *config, const Tensors *tensors) {
    if (!tensors->lora.rank) return tensors->parameters;
    size_t count = 0;
    for (const Tensor *each = tensors->items + tensors->first_trained; each < tensors->items + tensors->count;
         each++)
        count += (size_t)tensors->lora.rank *
                 (size_t)(is_down(each->role) ? adapters_in(config, each->role) * each->columns : each->rows);
    return count;
}
