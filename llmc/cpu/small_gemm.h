// A matrix multiply on one thread, for the blocks of attention and the chunks of the scan.
#pragma once

#include "panels.h"
#include "prefetcher.h"

// out (M, N) = a (M, K) @ b (K, N), or += that, with everything in the cache. out and b share a stride and
// are padded to whole vectors. a and b are words, and K counts their terms. Rows of out past M, up to a whole
// tile, are spoiled.
typedef struct {
    float *out;
    Matrix a;
    const float *b;
    Index stride, M, N, K;
    bool accumulate;
} SmallGemm;

INLINE void multiply_columns(int vectors, SmallGemm p, Index j, Prefetcher *ahead, Index lines) {
    for (Index i = 0; i < p.M; i += TILE_ROWS) {
        Matrix out = by_rows(p.out + i * p.stride + j, p.stride);
        Tile tile;
        clear_tile(vectors, tile);
        prefetch_lines(ahead, lines);
        multiply_tile(vectors, tile, from(p.a, i, 0), p.M - i, p.b + j, p.stride, 0, ceil_div(p.K, TERMS));
        if (p.accumulate) add_to_tile(vectors, tile, out);
        store_tile(vectors, tile, out);
    }
}

static void multiply(SmallGemm p, Prefetcher ahead) {
    Index panels = ceil_div(p.N, TILE_COLUMNS),
          lines = ceil_div(lines_left(ahead), panels * ceil_div(p.M, TILE_ROWS));
    for (Index j = 0, vectors; panels > 0; panels--, j += vectors * LANES) {
        vectors = ceil_div(ceil_div(p.N - j, LANES), panels); // even widths: a narrow tile is slow
        WITH_CONSTANT_VECTORS(vectors, multiply_columns, p, j, &ahead, lines);
    }
}
