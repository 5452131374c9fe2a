#include "gemm_cut.h"

#include <math.h>

static const double GOOD_FILL = 0.85;
static const double FULL = 0.95; // a cut could gain less than the estimates below are off

enum {
    LINE = 64, // of bf16: slices begin on a cache line
    LEAST_SLICE = 256,
    FEW_SLICES = 3, // the most that is tried for a piece before the last
    // Estimates, as the depth that a wave multiplies in the same time:
    SUMS_COST = 256, // for every unit to write a tile of sums, and read it back
    LAUNCH_COST = 48,
};

static long ceil_div(long a, long b) { return (a + b - 1) / b; }

TileShape gemm_tile_shape(GemmTile tile) {
    return (TileShape){tile == TILE_128X128 ? 128 : 256, tile == TILE_256X256 ? 256 : 128};
}

static long count_tiles(int rows, int cols, TileShape tile) {
    return ceil_div(rows, tile.rows) * ceil_div(cols, tile.cols);
}

// The depth that the busiest unit goes through.
static double span(GemmShape shape, GemmCut cut, TileShape tile, int units) {
    long depth = 0;
    for (const GemmPiece *piece = cut.pieces; piece < cut.pieces + cut.count; piece++)
        depth += ceil_div(count_tiles(piece->rows, shape.cols, tile) * piece->slices, units) * piece->slice;
    return (double)depth;
}

double gemm_fill(GemmShape shape, GemmCut cut, TileShape tile, int units) {
    return (double)count_tiles(shape.rows, shape.cols, tile) * shape.depth / units /
           span(shape, cut, tile, units);
}

typedef struct {
    GemmShape shape;
    TileShape tile;
    int units, wave; // it takes several small blocks to keep a unit busy, so a wave may have more
    size_t room;
    double uncut_time, best_rank;
    GemmCut best;
} Search;

static GemmCut with_piece(GemmCut cut, int first_row, int rows, int depth, int most_slices) {
    int slice = most_slices > 1 ? (int)ceil_div(depth, (long)most_slices * LINE) * LINE : depth;
    cut.pieces[cut.count++] = (GemmPiece){first_row, rows, (int)ceil_div(depth, slice), slice};
    return cut;
}

static bool can_slice(const Search *s, int rows, int slices) {
    return slices == 1 || (slices <= s->shape.depth / LEAST_SLICE &&
                           (size_t)slices * (size_t)rows * (size_t)s->shape.cols <= s->room);
}

static void consider(Search *s, GemmCut cut) {
    double time = span(s->shape, cut, s->tile, s->wave) + LAUNCH_COST * (cut.count - 1);
    for (const GemmPiece *piece = cut.pieces; piece < cut.pieces + cut.count; piece++) {
        double sums = (double)piece->slices * piece->rows * s->shape.cols / (s->tile.rows * s->tile.cols);
        if (piece->slices > 1) time += SUMS_COST * sums / s->wave + LAUNCH_COST;
    }
    double rank = gemm_fill(s->shape, cut, s->tile, s->units) >= GOOD_FILL ? time - s->uncut_time : time;
    if (time <= s->uncut_time && rank < s->best_rank) s->best_rank = rank, s->best = cut;
}

// The rows from `first` on are the last piece, or they begin with one that is just enough for its waves.
static void search(Search *s, GemmCut cut, int first) {
    int left = s->shape.rows - first, depth = s->shape.depth;
    for (int slices = 1; can_slice(s, left, slices); slices++)
        consider(s, with_piece(cut, first, left, depth, slices));
    for (int slices = 1; slices <= FEW_SLICES && cut.count + 1 < MOST_GEMM_PIECES; slices++) {
        long waves = slices > 1 ? 1 : count_tiles(left, s->shape.cols, s->tile) / s->wave;
        int rows = (int)(waves * s->wave / slices / ceil_div(s->shape.cols, s->tile.cols)) * s->tile.rows;
        if (rows > 0 && rows < left && can_slice(s, rows, slices))
            search(s, with_piece(cut, first, rows, depth, slices), first + rows);
    }
}

GemmCut gemm_cut(GemmShape shape, TileShape tile, int units, size_t room) {
    int wave = units * (tile.rows < 128 ? 4 : tile.rows < 256 ? 2 : 1);
    GemmCut none = {0}, whole = with_piece(none, 0, shape.rows, shape.depth, 1);
    Search s = {shape, tile, units, wave, room, span(shape, whole, tile, wave), INFINITY, whole};
    if (gemm_fill(shape, whole, tile, wave) < FULL) search(&s, none, 0);
    return s.best;
}

GemmTile gemm_last_candidate(GemmShape shape, GemmCut cut, GemmTile largest, int units) {
    GemmTile tile = TILE_128X128;
    while (tile <= largest && gemm_fill(shape, cut, gemm_tile_shape(tile), units) >= GOOD_FILL) tile++;
    return tile == TILE_128X128 ? largest : tile - 1;
}
