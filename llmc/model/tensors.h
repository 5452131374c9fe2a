// The table of a model's tensors. Allocation, the optimizer, ranks, files and error messages all walk it.
#pragma once

#include <stdint.h>

#include "config.h"

// In the order of the forward pass. A model has those that its features call for.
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
    ROLES,
    NO_BIAS = ROLES,
    FIRST_IN_BLOCK = LN1_W,
    LAST_IN_BLOCK = LN2POST_W,
} Role;

typedef struct {
    char name[24]; // as in qkvw[3]
    Role role;
    int rows, columns;
    int used_rows;  // fewer, where a vocabulary is padded
    bool is_matrix; // and so is decayed
    size_t offset;  // among all the parameters

    void *value; // on the device, in its precision
    float *grad; // or NULL, if it is not trained
} Tensor;

// Sorted by role and then by layer, and stored in that order, so that one call can update all of a role.
typedef struct {
    Tensor *items;
    int count;
    int first[ROLES + 2]; // of each role, and then their end
    size_t parameters;
} Tensors;

Tensors tensors_of(const Config *config); // with no memory yet
void tensors_free(Tensors *tensors);

// One that the model lacks has no size, value or gradient.
const Tensor *tensor_at(const Tensors *tensors, Role role, int layer);
const Tensor *tensor_named(const Tensors *tensors, const char *name); // or NULL
const Tensor *tensor_holding(const Tensors *tensors, size_t offset);

static inline size_t tensor_size(const Tensor *tensor) {
    return (size_t)tensor->rows * (size_t)tensor->columns;
}
static inline bool is_in_block(Role role) { return role >= FIRST_IN_BLOCK && role <= LAST_IN_BLOCK; }

// Parameters from `first` up to `end`. It is empty unless first < end.
typedef struct {
    size_t first, end;
} Range;

static inline Range overlap(Range a, Range b) {
    return (Range){a.first > b.first ? a.first : b.first, a.end < b.end ? a.end : b.end};
}
Range role_range(const Tensors *tensors, Role role); // over all its layers

// Is handed every parameter once, a piece at a time, and may overwrite the piece.
typedef void WeightSink(void *context, size_t offset, float *values, size_t count);

void initial_weights(const Config *config, const Tensors *tensors, uint32_t seed, WeightSink *sink,
                     void *context);
