// What the self-test runs. A case is written once, against a Trial, and is run on each back end.
#pragma once

#include "../ops.h"

typedef struct Trial Trial;

// Tensors on the trial's device. They start as the same noise on every device, whether input or output, and
// those with a name are compared afterwards.
void *trial_reals(Trial *trial, const char *name, int count, float least, float most);
float *trial_floats(Trial *trial, const char *name, int count, float least, float most);
float *trial_sums(Trial *trial, const char *name, int count); // of terms that are rounded like reals
float *trial_scratch(Trial *trial, int count);
void *trial_bits(Trial *trial, int bytes); // in a whole number of words
int32_t *trial_integers(Trial *trial, const int32_t *values, int count);

typedef struct {
    int rows, width, other; // the Operation's `sizes` names them
    int compute_units;      // that the launchers are told of, to make them split a GEMM; 0 is the truth
    bool modern;            // with the features that GPT-2 lacks, and without those that only it has
    bool coded;             // with weights in NF4
    bool unpacks;           // those, first
    int rank;               // of an adapter, or 0
    bool has_experts;
    bool encodes; // as BERT does: with exact GELU, and attention in both directions
} Shape;

enum { MOST_SHAPES = 24 };

typedef struct {
    const char *name, *sizes;
    void (*run)(Trial *trial, const Backend *ops, Shape shape);
    int roundings;             // to bf16, on the longest way from an input to a result
    Shape shapes[MOST_SHAPES]; // between them, they reach every form of the operation's kernels
    Shape brief[5];            // for the start of every run, if it uses the matrix instruction
} Operation;

extern const Operation self_test_operations[]; // until one with no name
