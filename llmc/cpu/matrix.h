// Views of matrices, and the copy that lays one out for a product.
#pragma once

#include "vector.h"

// Element (i, j) is data[i * row_stride + j * column_stride], so a transpose costs nothing.
typedef struct {
    const float *data;
    Index row_stride, column_stride;
} Matrix;

INLINE Matrix by_rows(const float *data, Index stride) { return (Matrix){data, stride, 1}; }
INLINE Matrix by_columns(const float *data, Index stride) { return (Matrix){data, 1, stride}; }

// The part of m whose first element is (i, j).
INLINE Matrix from(Matrix m, Index i, Index j) {
    return (Matrix){m.data + i * m.row_stride + j * m.column_stride, m.row_stride, m.column_stride};
}

INLINE void pack_transposing(float *to, Index stride, Matrix m, Index rows, Index columns) {
    Vec square[LANES];
    UNROLL for (int j = 0; j < LANES; j++) square[j] =
        j < columns ? load_up_to(from(m, 0, j).data, rows) : (Vec){0};
    transpose(square);
    UNROLL for (int i = 0; i < LANES; i++) if (i < rows) store(to + i * stride, square[i]);
}

// Copies m, by rows or by columns, into rows that are padded with zeros to whole vectors.
static inline void pack(float *to, Index stride, Matrix m, Index rows, Index columns) {
    if (m.column_stride == 1) {
        for (Index i = 0; i < rows; i++)
            for (Index j = 0; j < columns; j += LANES)
                store(to + i * stride + j, load_up_to(from(m, i, j).data, columns - j));
        return;
    }
    for (Index j = 0; j < columns; j += LANES) {
        for (Index i = 0; i < rows; i += LANES) {
            if (i + LANES <= rows && j + LANES <= columns) // constants remove every test
                pack_transposing(to + i * stride + j, stride, from(m, i, j), LANES, LANES);
            else
                pack_transposing(to + i * stride + j, stride, from(m, i, j), rows - i, columns - j);
        }
    }
}
