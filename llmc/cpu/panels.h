// The GEMM's operands as its tiles read them, in fp32.
#pragma once

#include "tile.h"

enum { TERMS = 1 };      // of a sum, in each word
enum { PACK_DEPTH = 8 }; // columns of a block that are packed together

// A left operand that is stored by columns would touch a new cache line with every term.
static bool is_packed(Matrix a) { return a.row_stride == 1; }

// To (depth, TILE_COLUMNS).
static void pack_panel(float *panel, Matrix b, Index depth, Index columns) {
    pack(panel, TILE_COLUMNS, b, depth, columns);
}

// To (tiles, depth, TILE_ROWS). Any `row_sums` get the sums of a's rows too, or have them added.
static void pack_block(float *block, Matrix a, Index rows, Index depth, float *row_sums, bool accumulate) {
    a = by_columns(a.data, a.column_stride);
    for (Index begin = 0; begin < depth; begin += PACK_DEPTH) {
        Index end = min(begin + PACK_DEPTH, depth);
        for (Index i = 0; i < rows; i += TILE_ROWS) {
            for (Index k = begin; k < end; k++) {
                float *to = block + i * depth + k * TILE_ROWS;
                prefetch(from(a, i, k).data, PACK_DEPTH * a.column_stride);
                if (i + TILE_ROWS <= rows)
                    memcpy(to, from(a, i, k).data, sizeof(float) * TILE_ROWS);
                else
                    for (Index r = 0; r < TILE_ROWS; r++) to[r] = i + r < rows ? *from(a, i + r, k).data : 0;
            }
        }
        for (Index k = begin; k < end && row_sums; k++)
            write_row(row_sums, from(a, 0, k).data, rows, accumulate || k > 0);
    }
}
