// The threaded matrix product behind all three products of a linear layer.
//
// The output is cut into blocks of rows and panels of TILE_COLUMNS columns. A thread keeps a block of the
// left operand in its second-level cache and sweeps panels of the right operand over it. It packs each panel
// just before use, and prefetches the next one meanwhile, so that weights stream in behind the arithmetic.
// Every element is summed in the same order however the work is cut, and threads share nothing.
#pragma once

#include "activation.h"
#include "pool.h"
#include "tile.h"

// out = a @ b + bias + addend. All but the first four fields are optional.
typedef struct {
    float *out; // (M, N)
    Matrix a;   // (M, K)
    Matrix b;   // (K, N)
    Index M, N, K;
    const float *bias;     // (N)
    const float *addend;   // (M, N), and may be out
    const float *pre_gelu; // (M, N): out is then multiplied by the slope of GELU there
    float *gelu;           // (M, N) set to GELU(pre_gelu), or without that to GELU(out)
    float *row_sums;       // (M) of a, which must be stored by columns; added to if there is an addend
} Gemm;

enum {
    BLOCK_ROWS = (256 + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS,
    MIN_BLOCK_ROWS = 32,
    BLOCK_DEPTH = 384,
};

typedef struct {
    float panel[BLOCK_DEPTH * TILE_COLUMNS];
    float block[BLOCK_DEPTH * BLOCK_ROWS]; // (tiles, depth, TILE_ROWS)
} GemmScratch;
_Static_assert(sizeof(GemmScratch) <= THREAD_SCRATCH_BYTES, "a thread's scratch is too small");

// Rows [i, i + rows) and columns [j, j + columns) of the output, summed over [k, k + depth).
typedef struct {
    Index i, j, k, rows, columns, depth;
} Piece;

// Walks over a matrix a few cache lines at a time.
typedef struct {
    const float *run; // a row or a column, whichever is contiguous
    Index offset, length, stride, runs_left, lines_per_step;
} Prefetcher;

INLINE Prefetcher prefetcher(Matrix m, Index rows, Index columns, Index steps) {
    Prefetcher p = m.column_stride == 1 ? (Prefetcher){m.data, 0, columns, m.row_stride, rows, 0}
                                        : (Prefetcher){m.data, 0, rows, m.column_stride, columns, 0};
    p.lines_per_step = ceil_div(p.runs_left * ceil_div(p.length, LINE_FLOATS), steps);
    return p;
}

INLINE void prefetch_step(Prefetcher *p) {
    for (Index line = 0; line < p->lines_per_step && p->runs_left > 0; line++) {
        prefetch(p->run, p->offset);
        p->offset += LINE_FLOATS;
        if (p->offset >= p->length && --p->runs_left > 0) p->run += p->stride, p->offset = 0;
    }
}

// Finishes `count` elements of the output, from offset `at`.
INLINE void apply_gelu(const Gemm *g, Index at, Index count) {
    for (Index end = at + count; at < end; at += LANES) {
        Vec out = load_up_to(g->out + at, end - at);
        Vec x = g->pre_gelu ? load_up_to(g->pre_gelu + at, end - at) : out, gate = gelu_gate(x);
        if (g->pre_gelu) store_up_to(g->out + at, out * gelu_slope(x, gate), end - at);
        if (g->gelu) store_up_to(g->gelu + at, x * gate, end - at);
    }
}

INLINE void store_tile(int vectors, Tile tile, float *out, const float *addend, const float *bias,
                       Index stride, Index rows, Index columns) {
    UNROLL for (int r = 0; r < TILE_ROWS; r++) {
        if (r >= rows) break;
        UNROLL for (int v = 0; v < vectors; v++) {
            Index j = (Index)v * LANES;
            Vec x = tile[r][v];
            if (bias) x += load_up_to(bias + j, columns - j);
            if (addend) x += load_up_to(addend + r * stride + j, columns - j);
            store_up_to(out + r * stride + j, x, columns - j);
        }
    }
}

INLINE void multiply_panel(int vectors, const Gemm *g, Piece p, const GemmScratch *scratch, bool packed,
                           Prefetcher next) {
    bool first = p.k == 0, last = p.k + p.depth == g->K;
    const float *addend = first ? g->addend : g->out, *bias = first && g->bias ? g->bias + p.j : NULL;
    const float *gelu = last ? g->gelu : NULL, *pre_gelu = last ? g->pre_gelu : NULL;
    Index N = g->N;
    for (Index i = 0; i < p.rows; i += TILE_ROWS) {
        Index rows = min(p.rows - i, TILE_ROWS), at = (p.i + i) * N + p.j;
        Matrix a = packed ? (Matrix){scratch->block + i * p.depth, 1, TILE_ROWS}
                          : by_rows(from(g->a, p.i + i, p.k).data, g->a.row_stride);
        Tile tile;
        clear_tile(vectors, tile);
        // A burst of prefetches would stall, so they are spread over the sum.
        for (Index r = 0; r < TILE_ROWS; r++) {
            UNROLL for (int j = 0; j < vectors * LANES; j += LINE_FLOATS) {
                Index ahead = at + (TILE_ROWS + r) * N + j;
                prefetch(g->out, ahead);
                if (first && addend) prefetch(addend, ahead);
                if (gelu) prefetch(gelu, ahead);
                if (pre_gelu) prefetch(pre_gelu, ahead);
            }
            prefetch_step(&next);
            multiply_tile(vectors, tile, a, packed ? TILE_ROWS : rows, scratch->panel, TILE_COLUMNS,
                          r * p.depth / TILE_ROWS, (r + 1) * p.depth / TILE_ROWS);
        }
        if (rows == TILE_ROWS && p.columns == vectors * LANES)
            store_tile(vectors, tile, g->out + at, addend ? addend + at : NULL, bias, N, TILE_ROWS,
                       vectors * LANES);
        else
            store_tile(vectors, tile, g->out + at, addend ? addend + at : NULL, bias, N, rows, p.columns);
        if (gelu || pre_gelu)
            for (Index r = 0; r < rows; r++) apply_gelu(g, at + r * N, p.columns);
    }
}

// A left operand that is stored by columns would touch a new cache line at every step of the sum.
static void pack_block(const Gemm *g, Piece p, float *block) {
    for (Index k = 0; k < p.depth; k++) {
        const float *column = from(g->a, p.i, p.k + k).data;
        float *to = block + k * TILE_ROWS;
        Index i = 0;
        for (Index x = 0; x < p.rows; x += LINE_FLOATS) prefetch(column, 4 * g->a.column_stride + x);
        for (; i + TILE_ROWS <= p.rows; i += TILE_ROWS)
            memcpy(to + i * p.depth, column + i, sizeof(float) * TILE_ROWS);
        if (i < p.rows)
            for (Index r = 0; r < TILE_ROWS; r++) to[i * p.depth + r] = i + r < p.rows ? column[i + r] : 0;
        if (g->row_sums && p.j == 0) write_row(g->row_sums + p.i, column, p.rows, g->addend || p.k + k > 0);
    }
}

// Columns [begin, end) of a block of rows.
static void multiply_block(const Gemm *g, Index i, Index rows, Index begin, Index end) {
    GemmScratch *scratch = thread_scratch();
    bool packed = g->a.column_stride != 1 || g->row_sums;
    Index depth = round_up(ceil_div(g->K, ceil_div(g->K, BLOCK_DEPTH)), LINE_FLOATS);
    for (Piece p = {i, begin, 0, rows, min(end - begin, TILE_COLUMNS), min(g->K, depth)}, next; p.depth > 0;
         p = next) {
        next = p;
        next.j += TILE_COLUMNS;
        if (next.j >= end) next.j = begin, next.k += depth;
        next.columns = min(end - next.j, TILE_COLUMNS);
        next.depth = min(g->K - next.k, depth);
        Prefetcher ahead = {0};
        if (next.depth > 0) ahead = prefetcher(from(g->b, next.k, next.j), next.depth, next.columns, rows);

        if (packed && p.j == begin) pack_block(g, p, scratch->block);
        pack(scratch->panel, TILE_COLUMNS, from(g->b, p.k, p.j), p.depth, p.columns);
        if (packed)
            WITH_CONSTANT_VECTORS(ceil_div(p.columns, LANES), multiply_panel, g, p, scratch, true, ahead);
        else
            WITH_CONSTANT_VECTORS(ceil_div(p.columns, LANES), multiply_panel, g, p, scratch, false, ahead);
    }
}

// Blocks are as tall as the cache allows, unless that would leave threads short of work.
static Index block_rows(const Gemm *g) {
    Index blocks = ceil_div(g->M, BLOCK_ROWS), panels = ceil_div(g->N, TILE_COLUMNS);
    while (blocks * panels < 3 * pool_threads() && g->M / (2 * blocks) >= MIN_BLOCK_ROWS) blocks *= 2;
    return round_up(ceil_div(g->M, blocks), TILE_ROWS);
}

// An item is one panel of one block.
static void multiply_items(const void *context, int begin, int end) {
    const Gemm *g = context;
    Index rows = block_rows(g), panels = ceil_div(g->N, TILE_COLUMNS);
    for (Index item = begin, count; item < end; item += count) {
        Index i = item / panels * rows, panel = item % panels;
        count = min(end - item, panels - panel);
        multiply_block(g, i, min(g->M - i, rows), panel * TILE_COLUMNS,
                       min((panel + count) * TILE_COLUMNS, g->N));
    }
}

static void gemm(const Gemm *g) {
    parallel_for((int)(ceil_div(g->M, block_rows(g)) * ceil_div(g->N, TILE_COLUMNS)), multiply_items, g);
}
