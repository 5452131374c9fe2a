// The block of registers at the heart of every matrix product.
#pragma once

#include "matrix.h"

enum { TILE_COLUMNS = TILE_VECTORS * LANES };

// Functions on a tile use the first `vectors` of each row. That must be a constant, or the tile will not stay
// in registers: WITH_CONSTANT_VECTORS(n, f, ...) calls f(n, ...) with n as one.
typedef Vec Tile[TILE_ROWS][TILE_VECTORS];

#define WITH_CONSTANT_VECTORS(vectors, function, ...)                                                        \
    do {                                                                                                     \
        UNROLL for (int constant = 1; constant <= TILE_VECTORS; constant++) {                                \
            if (constant == (vectors)) function(constant, __VA_ARGS__);                                      \
        }                                                                                                    \
    } while (0)

// Fixes a sum's place in the order of instructions. Left free, clang loads ahead and spills the tile.
#if defined(__clang__) && defined(__x86_64__)
#define PIN(x) __asm__ volatile("" : "+v"(x))
#else
#define PIN(x) (void)(x)
#endif

#ifndef MULTIPLY_ADD
#define MULTIPLY_ADD(sum, scalar, vector) ((sum) + (scalar) * (vector))
#endif

INLINE void clear_tile(int vectors, Tile tile) {
    UNROLL for (Index r = 0; r < TILE_ROWS; r++) {
        UNROLL for (Index v = 0; v < vectors; v++) tile[r][v] = (Vec){0};
    }
}

INLINE void add_to_tile(int vectors, Tile tile, const float *addend, Index stride) {
    UNROLL for (Index r = 0; r < TILE_ROWS; r++) {
        UNROLL for (Index v = 0; v < vectors; v++) tile[r][v] += load(addend + r * stride + v * LANES);
    }
}

INLINE void store_tile(int vectors, Tile tile, float *to, Index stride) {
    UNROLL for (Index r = 0; r < TILE_ROWS; r++) {
        UNROLL for (Index v = 0; v < vectors; v++) store(to + r * stride + v * LANES, tile[r][v]);
    }
}

// tile += a[:, begin:end] @ b[begin:end]. Where a has too few rows, its last one stands in for the rest.
INLINE void multiply_tile(int vectors, Tile tile, Matrix a, Index rows, const float *b, Index b_stride,
                          Index begin, Index end) {
    _Pragma("GCC unroll 4") for (Index k = begin; k < end; k++) {
        Vec right[TILE_VECTORS];
        UNROLL for (Index v = 0; v < vectors; v++) right[v] = load(b + k * b_stride + v * LANES);
        UNROLL for (Index r = 0; r < TILE_ROWS; r++) {
            float left = *from(a, min(r, rows - 1), k).data;
            UNROLL for (Index v = 0; v < vectors; v++) tile[r][v] = MULTIPLY_ADD(tile[r][v], left, right[v]);
            UNROLL for (Index v = 0; v < vectors; v++) PIN(tile[r][v]);
        }
    }
}
