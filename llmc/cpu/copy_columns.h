// Copies or adds some columns of one tensor to some of another.
#pragma once

#include "ops.h"
#include "pool.h"
#include "vector.h"

static void copy_columns_of_rows(const void *context, int begin, int end) {
    const CopyColumns *op = context;
    for (Index n = begin; n < end; n++)
        write_row((Real *)op->out + (op->rows ? op->rows[n] : n) * op->out_stride,
                  (const Real *)op->inp + n * op->inp_stride, op->C, op->accumulate);
}

static void copy_columns(const CopyColumns *op) { parallel_for(op->N, copy_columns_of_rows, op); }
