// The table of a model's tensors. Allocation, the optimizer, ranks, files and error messages all walk it.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "lora_targets.h"

// With a rank, the model is frozen, and matrices of its blocks have adapters that are trained instead.
typedef struct {
    int rank;            // or 0
    float alpha;         // an adapter is scaled by alpha / rank
    int in_nf4;          // all its blocks' matrices are
    LoraTargets targets; // or 0 for all
} Lora;

enum { MAX_RANK = 1024 };
enum { BEFORE_BLOCKS = -1, AFTER_BLOCKS = -2 }; // in place of a layer

// Parameters from `first` up to `end`. It is empty unless first < end.
typedef struct {
    size_t first, end;
} Range;

static inline Range overlap(Range a, Range b) {
    return (Range){a.first > b.first ? a.first : b.first, a.end < b.end ? a.end : b.end};
}

// What a new tensor holds.
typedef struct {
    enum { START_CONSTANT, START_NORMAL, START_UNIFORM } kind;
    float value;  // the constant, the standard deviation, or how far a uniform one reaches
    float centre; // from this
} Start;

typedef struct Tensor Tensor;

// What the `up` half of an adapter goes with.
typedef struct {
    const Tensor *weight, *down;
    int second, third; // the rows at which further adapters begin along its diagonal; or the end of its rows
    LoraTargets targets; // one for each of those adapters, whether it was asked for or not
} Adapted;

struct Tensor {
    const char *series; // the name that it shares with its like in other layers, as in qkvw
    char name[24];      // as in qkvw[3]
    int layer, rows, columns;
    int experts;        // whose matrices it holds, one under the other; or 1
    int used_rows;      // fewer, where a vocabulary or a rank is padded
    bool is_matrix;     // and so is decayed
    bool is_projection; // a block multiplies by it, so it suits NF4 and Muon
    bool is_looked_up;  // a pass reads only its tokens' rows
    bool is_buffer;     // it lies among the parameters, but nothing gives it a gradient
    bool is_adapter, is_frozen, is_nf4;
    bool in_bf16; // though the precision is fp32
    Adapted adapted;
    uint32_t idle_adapters; // of those that a `down` stacks, a bit for each that is no target
    Start start;
    size_t offset;      // among the parameters, unless it is frozen
    Range series_range; // of the whole series, which lies end to end so that one call can update it

    void *value;   // on the device, in its precision or in NF4
    float *scales; // in NF4; or NULL
    float *grad;   // or NULL, if it is not trained
};

extern const Tensor no_tensor; // stands for one that a model lacks: it has no size, value or gradient

typedef struct {
    Tensor *items; // in the order of the forward pass
    int count;
    // What a model file holds: all of them, or under LoRA the adapters. They are sorted by series and then by
    // layer, which is llm.c's order, and stored files depend on it. The parameters are the values of those
    // that are not frozen, end to end.
    Tensor **stored;
    int stored_count;
    size_t parameters;
    size_t adapter_values; // less the zeros that they keep
    Lora lora;
    LoraTargets offered; // all that could have adapters
} Tensors;

Tensors tensors_begin(int most, Lora lora);
// From its series, layer, shape, kind and start. A vector has no columns.
const Tensor *tensors_add(Tensors *tensors, Tensor tensor);
void tensors_end(Tensors *tensors);
void tensors_freeze(Tensors *tensors, const char *name); // if there is one. It must be stored last.
void tensors_freeze_all(Tensors *tensors); // which can then be read from a file, but not written to one
void tensors_free(Tensors *tensors);

// The model's parameters as PyTorch counts them, with no padding and no adapters.
size_t count_parameters(const Tensors *tensors);
size_t count_trained_parameters(const Tensors *tensors); // under LoRA, those of the adapters

const Tensor *tensor_named(const Tensors *tensors, const char *name); // or NULL
const Tensor *tensor_holding(const Tensors *tensors, size_t offset);

static inline size_t tensor_size(const Tensor *tensor) {
    return (size_t)tensor->rows * (size_t)tensor->columns;
}

static inline int matrix_rows(const Tensor *tensor) { return tensor->rows / tensor->experts; }
static inline size_t matrix_size(const Tensor *tensor) {
    return tensor_size(tensor) / (size_t)tensor->experts;
}

// Is handed a tensor's values from `first` on, and may overwrite them. Pieces are whole blocks of NF4, but
// for a tensor's last.
typedef void WeightSink(void *context, const Tensor *tensor, size_t first, float *values, size_t count);
