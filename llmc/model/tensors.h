// The table of a model's tensors. Allocation, the optimizer, ranks, files and error messages all walk it.
#pragma once

#include <stdint.h>

#include "config.h"

// With a rank, the model is frozen, and each matrix of its blocks has an adapter that is trained instead.
typedef struct {
    int rank;    // or 0
    float alpha; // an adapter is scaled by alpha / rank
    int in_nf4;  // those matrices are
} Lora;

enum { MAX_RANK = 1024 };

// In the order of the forward pass, and then the adapters. A model has those that its features call for.
typedef enum {
    WTE,
    WPE,
    LN1_W,
    LN1_B,
    QKV_W,
    QKV_B,
    QNORM_W,
    KNORM_W,
    ATTPROJ_W,
    ATTPROJ_B,
    LN1POST_W,
    LN2_W,
    LN2_B,
    GATE_W,
    GATE_B,
    FC_W,
    FC_B,
    FCPROJ_W,
    FCPROJ_B,
    LN2POST_W,
    LNF_W,
    LNF_B,
    HEAD_W,
    QKV_DOWN,
    QKV_UP,
    ATTPROJ_DOWN,
    ATTPROJ_UP,
    GATE_DOWN,
    GATE_UP,
    FC_DOWN,
    FC_UP,
    FCPROJ_DOWN,
    FCPROJ_UP,
    ROLES,
    NONE = ROLES,
    FIRST_IN_BLOCK = LN1_W,
    LAST_IN_BLOCK = LN2POST_W,
    FIRST_ADAPTER = QKV_DOWN,
    LAST_ADAPTER = FCPROJ_UP,
} Role;

typedef struct {
    char name[24]; // as in qkvw[3]
    Role role;
    int layer, rows, columns;
    int used_rows;  // fewer, where a vocabulary or a rank is padded
    bool is_matrix; // and so is decayed
    bool is_frozen, is_nf4;
    size_t offset; // among the parameters, unless it is frozen

    void *value;   // on the device, in its precision or in NF4
    float *scales; // in NF4; or NULL
    float *grad;   // or NULL, if it is not trained
} Tensor;

// Sorted by role and then by layer. The parameters are the values of those that are not frozen. They lie end
// to end in that order, so that one call can update all of a role.
typedef struct {
    Tensor *items;
    int count;
    int first[ROLES + 2]; // of each role, and then their end
    int first_trained;
    size_t parameters, frozen_values;
    Lora lora;
} Tensors;

Tensors tensors_of(const Config *config, Lora lora); // with no memory yet
void tensors_freeze_head(Tensors *tensors);          // if it is untied: for a model that only embeds
void tensors_free(Tensors *tensors);

// One that the model lacks has no size, value or gradient.
const Tensor *tensor_at(const Tensors *tensors, Role role, int layer);
const Tensor *tensor_named(const Tensors *tensors, const char *name); // or NULL
const Tensor *tensor_holding(const Tensors *tensors, size_t offset);

static inline size_t tensor_size(const Tensor *tensor) {
    return (size_t)tensor->rows * (size_t)tensor->columns;
}
static inline bool is_adapter(Role role) { return role >= FIRST_ADAPTER && role <= LAST_ADAPTER; }
static inline bool is_down(Role role) { return is_adapter(role) && (role - FIRST_ADAPTER) % 2 == 0; }
static inline bool is_in_block(Role role) {
    return (role >= FIRST_IN_BLOCK && role <= LAST_IN_BLOCK) || is_adapter(role);
}

// Queries, keys and values have one each, unless they are GPT-2's, which PEFT too takes as one matrix. The
// three are stacked in `down`, and lie along the diagonal of `up`.
int adapters_in(const Config *config, Role role);
size_t count_trained(const Config *config, const Tensors *tensors); // less the zeros that adapters keep

// Parameters from `first` up to `end`. It is empty unless first < end.
typedef struct {
    size_t first, end;
} Range;

static inline Range overlap(Range a, Range b) {
    return (Range){a.first > b.first ? a.first : b.first, a.end < b.end ? a.end : b.end};
}
Range role_range(const Tensors *tensors, Role role); // over all its layers; empty if it is frozen

// Is handed a tensor's values from `first` on, and may overwrite them. Pieces are whole blocks of NF4, but
// for a tensor's last.
typedef void WeightSink(void *context, const Tensor *tensor, size_t first, float *values, size_t count);
