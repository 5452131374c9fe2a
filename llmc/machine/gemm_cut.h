// How a GEMM's blocks share out a GPU. Plain arithmetic, so that it can be checked for any card.
//
// Blocks run in waves, one on each compute unit. A ragged last wave would leave units idle, so its rows are
// cut along the depth into more and shorter blocks, whose sums are added in order afterwards.
#pragma once

#include "gpu_info.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    int rows, cols, depth;
} GemmShape;

typedef struct {
    int rows, cols;
} TileShape;
TileShape gemm_tile_shape(GemmTile tile);

// Rows that are launched together, in `slices`, all but the last of which are `slice` deep.
typedef struct {
    int first_row, rows, slices, slice;
} GemmPiece;

enum { MOST_GEMM_PIECES = 4 };
typedef struct {
    int count;
    GemmPiece pieces[MOST_GEMM_PIECES];
} GemmCut;

// The share of the units that have a block, over all waves, each of which counts for its depth.
double gemm_fill(GemmShape shape, GemmCut cut, TileShape tile, int units);

// No cut if the waves are nearly full, nor one that would lose time, nor a piece whose sums would not fit in
// `room` floats. Of the others, the quickest with a good fill, or else the quickest. It suits `tile`, and
// every tile that divides it.
GemmCut gemm_cut(GemmShape shape, TileShape tile, int units, size_t room);

// The tuner tries the tiles up to this one: those with a good fill or, if there are none, all.
GemmTile gemm_last_candidate(GemmShape shape, GemmCut cut, GemmTile largest, int units);

#ifdef __cplusplus
}
#endif
