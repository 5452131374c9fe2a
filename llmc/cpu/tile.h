// The block of registers at the heart of every matrix multiply.
#pragma once

#include "words.h"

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

INLINE void clear_tile(int vectors, Tile tile) {
    UNROLL for (Index r = 0; r < TILE_ROWS; r++) {
        UNROLL for (Index v = 0; v < vectors; v++) tile[r][v] = (Vec){0};
    }
}

INLINE void scale_tile(int vectors, Tile tile, float scale) {
    UNROLL for (Index r = 0; r < TILE_ROWS; r++) {
        UNROLL for (Index v = 0; v < vectors; v++) tile[r][v] *= scale;
    }
}

// Adds to the tile, or else stores it. m is stored by rows.
INLINE void transfer_tile(int vectors, Tile tile, Matrix m, Index size, bool adds) {
    UNROLL for (Index r = 0; r < TILE_ROWS; r++) {
        UNROLL for (Index v = 0; v < vectors; v++) {
            char *at = m.data + (r * m.row_stride + v * LANES) * size;
            if (adds)
                tile[r][v] += load_whole(at, size);
            else
                store_whole(at, size, tile[r][v]);
        }
    }
}

INLINE void add_to_tile(int vectors, Tile tile, Matrix addend) {
    if (addend.size == sizeof(Real))
        transfer_tile(vectors, tile, addend, sizeof(Real), true);
    else if (TERMS > 1)
        transfer_tile(vectors, tile, addend, sizeof(float), true);
}

INLINE void store_tile(int vectors, Tile tile, Matrix to) {
    if (to.size == sizeof(Real))
        transfer_tile(vectors, tile, to, sizeof(Real), false);
    else if (TERMS > 1)
        transfer_tile(vectors, tile, to, sizeof(float), false);
}

// tile += a[:, begin:end] @ b[begin:end], in words. Where a has too few rows, its last stands in for the
// rest.
INLINE void multiply_tile(int vectors, Tile tile, Matrix a, Index rows, const float *b, Index b_stride,
                          Index begin, Index end) {
    _Pragma("GCC unroll 4") for (Index k = begin; k < end; k++) {
        Vec right[TILE_VECTORS];
        UNROLL for (Index v = 0; v < vectors; v++) right[v] = load(b + k * b_stride + v * LANES);
        UNROLL for (Index r = 0; r < TILE_ROWS; r++) {
            Vec left = broadcast_word(from(known_as(a, sizeof(float)), min(r, rows - 1), k).data);
            UNROLL for (Index v = 0; v < vectors; v++) tile[r][v] = multiply_add(tile[r][v], left, right[v]);
            UNROLL for (Index v = 0; v < vectors; v++) PIN(tile[r][v]);
        }
    }
}
