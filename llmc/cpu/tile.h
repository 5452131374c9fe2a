// The register tile at the heart of every matrix product, and the copies that lay out its right operand.
#pragma once

#include "vector.h"

enum { TILE_COLUMNS = TILE_VECTORS * LANES };

// Element (i, j) is data[i * row_stride + j * column_stride], so a transpose costs nothing.
typedef struct {
    const float *data;
    Index row_stride, column_stride;
} Matrix;

INLINE Matrix by_rows(const float *data, Index stride) { return (Matrix){data, stride, 1}; }
INLINE Matrix transposed(Matrix m) { return (Matrix){m.data, m.column_stride, m.row_stride}; }
INLINE Matrix from(Matrix m, Index i, Index j) {
    return (Matrix){m.data + i * m.row_stride + j * m.column_stride, m.row_stride, m.column_stride};
}

// Functions on a tile use its first `vectors` vectors of each row. That must be a constant, or the tile
// will not stay in registers: WITH_CONSTANT_VECTORS(n, f, ...) calls f(n, ...) with n as one.
typedef Vec Tile[TILE_ROWS][TILE_VECTORS];

#define WITH_CONSTANT_VECTORS(vectors, function, ...)                                                        \
    do {                                                                                                     \
        UNROLL for (int constant = 1; constant <= TILE_VECTORS; constant++) if (constant == (vectors))       \
            function(constant, __VA_ARGS__);                                                                 \
    } while (0)

INLINE void clear_tile(int vectors, Tile tile) {
    UNROLL for (int r = 0; r < TILE_ROWS; r++) {
        UNROLL for (int v = 0; v < vectors; v++) tile[r][v] = (Vec){0};
    }
}

// tile += a[:, begin:end] @ b[begin:end]. Where a has too few rows, its last one stands in for the rest.
INLINE void multiply_tile(int vectors, Tile tile, Matrix a, Index rows, const float *b, Index b_stride,
                          Index begin, Index end) {
    _Pragma("GCC unroll 4") for (Index k = begin; k < end; k++) {
        Vec right[TILE_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) right[v] = load(b + k * b_stride + v * LANES);
        UNROLL for (int r = 0; r < TILE_ROWS; r++) {
            float left = *from(a, min(r, rows - 1), k).data;
            UNROLL for (int v = 0; v < vectors; v++) tile[r][v] += left * right[v];
        }
    }
}

INLINE void pack_transposing(float *to, Index stride, Matrix m, Index rows, Index columns) {
    Vec block[LANES];
    UNROLL for (int j = 0; j < LANES; j++) block[j] =
        j < columns ? load_up_to(from(m, 0, j).data, rows) : (Vec){0};
    transpose(block);
    UNROLL for (int i = 0; i < LANES; i++) if (i < rows) store(to + i * stride, block[i]);
}

// Copies a matrix, whose rows or columns are contiguous, into rows that are padded with zeros to whole
// vectors.
static void pack(float *to, Index stride, Matrix m, Index rows, Index columns) {
    if (m.column_stride == 1) {
        for (Index i = 0; i < rows; i++)
            for (Index j = 0; j < columns; j += LANES)
                store(to + i * stride + j, load_up_to(m.data + i * m.row_stride + j, columns - j));
        return;
    }
    for (Index j = 0; j < columns; j += LANES) {
        for (Index i = 0; i < rows; i += LANES) {
            if (i + LANES <= rows && j + LANES <= columns)
                pack_transposing(to + i * stride + j, stride, from(m, i, j), LANES, LANES);
            else
                pack_transposing(to + i * stride + j, stride, from(m, i, j), rows - i, columns - j);
        }
    }
}
