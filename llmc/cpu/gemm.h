// The threaded matrix product behind all three products of a linear layer.
//
// The output is cut into blocks of rows and panels of TILE_COLUMNS columns. A thread keeps a block of the
// left operand in its second-level cache and sweeps panels of the right operand over it. It packs each panel
// just before use, and prefetches the next one meanwhile, so that weights stream in behind the arithmetic.
// Threads share nothing, and an element is summed in the same order however the work is cut.
#pragma once

#include "pool.h"
#include "prefetcher.h"
#include "tile.h"

// out = a @ b + bias + addend. The fields from bias on may be NULL.
typedef struct {
    float *out; // (M, N)
    Matrix a;   // (M, K)
    Matrix b;   // (K, N)
    Index M, N, K;
    const float *bias;   // (N)
    const float *addend; // (M, N), and may be out
    float *row_sums;     // (M) of a, which must be stored by columns; added to if there is an addend
} Gemm;

enum {
    BLOCK_ROWS = 256,  // at most, where the left operand is not packed
    BLOCK_DEPTH = 384, // likewise; a block and a panel then fit in 512 KiB of cache
    PACK_DEPTH = 8,    // columns of a block that are packed together
    PANEL_COST = 24,   // to fetch and pack a panel takes about as long as to multiply this many rows
};
_Static_assert(BLOCK_ROWS % TILE_ROWS == 0, "tiles must fill a block");

typedef struct {
    float panel[BLOCK_DEPTH * TILE_COLUMNS];
    float block[BLOCK_DEPTH * BLOCK_ROWS]; // (tiles, depth, TILE_ROWS)
} GemmScratch;
_Static_assert(sizeof(GemmScratch) <= THREAD_SCRATCH_BYTES, "a thread's scratch is too small");

// The terms [k, k + depth) of the output's rows [i, i + rows) and columns [j, j + columns).
typedef struct {
    Index i, j, k, rows, columns, depth;
} Piece;

// What becomes of a piece's sums: the first terms take the bias and the addend, and later ones add to those
// before them.
INLINE Gemm epilogue_of(const Gemm *g, Piece p) {
    Gemm epilogue = *g;
    if (p.k > 0) epilogue.bias = NULL, epilogue.addend = g->out;
    return epilogue;
}

// The epilogue for a tile of any size at (i, j).
static void finish_tile(const Gemm *g, Tile tile, Index i, Index j, Index rows, Index columns) {
    for (Index r = 0; r < rows; r++) {
        for (Index v = 0; v * LANES < columns; v++) {
            Index at = (i + r) * g->N + j + v * LANES, left = columns - v * LANES;
            Vec out = tile[r][v];
            if (g->bias) out += load_up_to(g->bias + j + v * LANES, left);
            if (g->addend) out += load_up_to(g->addend + at, left);
            store_up_to(g->out + at, out, left);
        }
    }
}

// Prefetches what the epilogue will touch in a row of a tile.
INLINE void prefetch_epilogue(const Gemm *g, Index at) {
    UNROLL for (Index j = 0; j < TILE_COLUMNS; j += LINE_FLOATS) {
        prefetch(g->out, at + j);
        if (g->addend && g->addend != g->out) prefetch(g->addend, at + j);
    }
}

// A piece, from its packed panel and its packed block; or with no block, from g->a where it lies.
INLINE void multiply_panel(int vectors, const Gemm *g, Piece p, const float *block, const float *panel,
                           Prefetcher next) {
    Index N = g->N, lines = ceil_div(lines_left(next), p.rows);
    for (Index i = 0; i < p.rows; i += TILE_ROWS) {
        Index rows = min(p.rows - i, TILE_ROWS), at = (p.i + i) * N + p.j;
        Matrix a = block ? by_columns(block + i * p.depth, TILE_ROWS)
                         : by_rows(from(g->a, p.i + i, p.k).data, g->a.row_stride);
        Tile tile;
        clear_tile(vectors, tile);
        for (Index r = 0; r < TILE_ROWS; r++) { // the sum in stretches, with some prefetching before each
            prefetch_epilogue(g, at + (TILE_ROWS + r) * N);
            prefetch_lines(&next, lines);
            multiply_tile(vectors, tile, a, block ? TILE_ROWS : rows, panel, TILE_COLUMNS,
                          r * p.depth / TILE_ROWS, (r + 1) * p.depth / TILE_ROWS);
        }
        if (rows == TILE_ROWS && p.columns % LANES == 0) {
            if (g->bias) add_to_tile(vectors, tile, g->bias + p.j, 0);
            if (g->addend) add_to_tile(vectors, tile, g->addend + at, N);
            store_tile(vectors, tile, g->out + at, N);
        } else {
            Tile copy; // passing the tile itself would keep it out of registers
            store_tile(vectors, tile, (float *)copy, TILE_COLUMNS);
            finish_tile(g, copy, p.i + i, p.j, rows, p.columns);
        }
    }
}

// A left operand that is stored by columns would touch a new cache line with every term, so it is packed.
// Its blocks are twice as tall and half as deep, since it is read faster in long runs.
static bool is_packed(Matrix a) { return a.row_stride == 1; }
static Index most_rows(Matrix a) { return is_packed(a) ? 2 * BLOCK_ROWS : BLOCK_ROWS; }
static Index most_depth(Matrix a) { return is_packed(a) ? BLOCK_DEPTH / 2 : BLOCK_DEPTH; }

static void pack_block(const Gemm *g, Piece p, float *block) {
    Matrix a = by_columns(from(g->a, p.i, p.k).data, g->a.column_stride);
    for (Index begin = 0; begin < p.depth; begin += PACK_DEPTH) {
        Index end = min(begin + PACK_DEPTH, p.depth);
        for (Index i = 0; i < p.rows; i += TILE_ROWS) {
            for (Index k = begin; k < end; k++) {
                float *to = block + i * p.depth + k * TILE_ROWS;
                prefetch(from(a, i, k).data, PACK_DEPTH * a.column_stride);
                if (i + TILE_ROWS <= p.rows)
                    memcpy(to, from(a, i, k).data, sizeof(float) * TILE_ROWS);
                else
                    for (Index r = 0; r < TILE_ROWS; r++)
                        to[r] = i + r < p.rows ? *from(a, i + r, k).data : 0;
            }
        }
        for (Index k = begin; k < end && g->row_sums && p.j == 0; k++)
            write_row(g->row_sums + p.i, from(a, 0, k).data, p.rows, g->addend || p.k + k > 0);
    }
}

// Columns [begin, end) of a block of rows.
static void multiply_block(const Gemm *g, Index i, Index rows, Index begin, Index end) {
    GemmScratch *s = thread_scratch();
    Index depth = round_up(ceil_div(g->K, ceil_div(g->K, most_depth(g->a))), LINE_FLOATS); // in even parts
    for (Index k = 0; k < g->K; k += depth) {
        for (Index j = begin; j < end; j += TILE_COLUMNS) {
            Piece p = {i, j, k, rows, min(end - j, TILE_COLUMNS), min(g->K - k, depth)};
            Index next_j = j + p.columns < end ? j + p.columns : begin, next_k = next_j > j ? k : k + depth;
            Prefetcher next =
                prefetcher(g->b, next_k, next_j, min(g->K - next_k, depth), min(end - next_j, TILE_COLUMNS));
            Gemm epilogue = epilogue_of(g, p);
            Index vectors = ceil_div(p.columns, LANES);

            pack(s->panel, TILE_COLUMNS, from(g->b, k, j), p.depth, p.columns);
            if (is_packed(g->a)) {
                if (j == begin) pack_block(g, p, s->block);
                WITH_CONSTANT_VECTORS(vectors, multiply_panel, &epilogue, p, s->block, s->panel, next);
            } else {
                WITH_CONSTANT_VECTORS(vectors, multiply_panel, &epilogue, p, NULL, s->panel, next);
            }
        }
    }
}

typedef struct {
    const Gemm *g;
    Index block_rows, panels;
} Grid;

// An item is one panel of one block.
static void multiply_items(const void *context, int begin, int end) {
    const Grid *grid = context;
    const Gemm *g = grid->g;
    for (Index item = begin, count; item < end; item += count) {
        Index i = item / grid->panels * grid->block_rows, panel = item % grid->panels;
        count = min(end - item, grid->panels - panel);
        multiply_block(g, i, min(g->M - i, grid->block_rows), panel * TILE_COLUMNS,
                       min((panel + count) * TILE_COLUMNS, g->N));
    }
}

// Tall blocks pack each panel fewer times, and short ones keep more threads busy. This finds the height at
// which the busiest thread ends soonest.
static Index choose_block_rows(const Gemm *g, Index panels) {
    Index best_rows = 0, best_time = PTRDIFF_MAX;
    for (Index rows = most_rows(g->a); rows > 0; rows -= TILE_ROWS) {
        Index rounds = ceil_div(ceil_div(g->M, rows) * panels, pool_threads());
        Index time = rounds * (rows + PANEL_COST);
        if (time <= best_time) best_rows = rows, best_time = time;
    }
    return best_rows;
}

static void gemm(const Gemm *g) {
    Index panels = ceil_div(g->N, TILE_COLUMNS), rows = choose_block_rows(g, panels);
    parallel_for((int)(ceil_div(g->M, rows) * panels), multiply_items, &(Grid){g, rows, panels});
}
