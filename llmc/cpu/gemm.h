// The threaded matrix multiply behind the three GEMMs of a linear layer.
//
// The output is cut into blocks of rows and panels of TILE_COLUMNS columns. A thread keeps a short block of
// the left operand in its second-level cache and sweeps panels of the right operand over it. A tall block
// streams past a few panels instead, which are then packed once for all its rows. Panels are packed just
// before use, and the next are prefetched meanwhile, so that weights stream in behind the arithmetic.
// Threads share nothing, and an element is summed in the same order however the work is cut.
#pragma once

#include "nf4.h"
#include "panels.h"
#include "pool.h"
#include "prefetcher.h"

// a (M, K) @ b (K, N)
typedef struct {
    Matrix a, b;
    Index K;
    Nf4 nf4; // may hold b, which then has only its strides
} Factors;

// out = scale * (main + adapter) + bias + addend, rounded once. What follows `main` may be left out.
typedef struct {
    Matrix out;
    Index M, N;
    Factors main, adapter;
    Matrix bias, addend; // the first has a row stride of 0, and the second may be out
    const float *scale;  // never with a bias or an addend
    float *row_sums;     // (M) of main.a, which must be stored by columns; added to if there is an addend
} Gemm;

// Depths are in words. The CPUs with bf16 have 1 MiB of second-level cache, and some others half of that.
enum {
    BLOCK_DEPTH = 416,                    // at most: 384, which divides usual widths, and an adapter
    PACKED_DEPTH = TERMS > 1 ? 256 : 192, // a packed block is less deep, since it is read faster in long runs
    CACHED_ROWS = 256,                    // a block this short stays in the cache
    PACKED_ROWS = 512,                    // and so does a packed one
    TALL_ROWS = 1024,                     // a block is never taller
    SHORT_COLUMNS = TERMS * TILE_COLUMNS, // the panels that sweep over a short block: whole cache lines
    TALL_COLUMNS = 192,                   // those that a tall block streams past
    MOST_SUMS = TALL_ROWS * TALL_COLUMNS,
    PANEL_COST = 24,        // to fetch and pack a panel takes about as long as to multiply this many rows
    BLOCK_COST = 2 * LANES, // and to pack a block, this many columns
};
_Static_assert(CACHED_ROWS % TILE_ROWS == 0 && TALL_COLUMNS % TILE_COLUMNS == 0, "tiles must fill a block");

typedef struct {
    float panels[BLOCK_DEPTH * TALL_COLUMNS]; // (panels, depth, TILE_COLUMNS)
    float block[PACKED_DEPTH * PACKED_ROWS];  // (tiles, depth, TILE_ROWS)
    float sums[MOST_SUMS];                    // so far, of an output that is not in fp32
    Real decoded[TERMS * BLOCK_DEPTH * TILE_COLUMNS];
} GemmScratch;
_Static_assert(sizeof(GemmScratch) <= THREAD_SCRATCH_BYTES, "a thread's scratch is too small");

// A left operand that is stored by columns would touch a new cache line with every word. One of an odd width
// has words that lie in two rows.
static bool is_packed(Matrix a) { return a.row_stride == 1 || a.row_stride % TERMS; }

// ---- Parts of a GEMM

// From row i, term k and column j on.
INLINE Factors factors_from(Factors f, Index i, Index k, Index j) {
    f.a = from_if_any(f.a, i, k), f.b = from_if_any(f.b, k, j), f.K -= k;
    f.nf4.first += k * f.b.row_stride + j * f.b.column_stride;
    return f;
}

INLINE Gemm part_of(Gemm g, Index i, Index j, Index rows, Index columns) {
    g.out = from(g.out, i, j), g.M = min(g.M - i, rows), g.N = min(g.N - j, columns);
    g.main = factors_from(g.main, i, 0, j), g.adapter = factors_from(g.adapter, i, 0, j);
    g.bias = from_if_any(g.bias, 0, j), g.addend = from_if_any(g.addend, i, j);
    g.row_sums = g.row_sums && j == 0 ? g.row_sums + i : NULL;
    return g;
}

INLINE Index words_of(Factors f) { return ceil_div(f.K, TERMS); }
INLINE Index depth_of(const Gemm *g) { return words_of(g->main) + words_of(g->adapter); }

INLINE Factors words_between(Factors f, Index begin, Index end) {
    f.K = min(f.K, max(end, 0) * TERMS);
    return factors_from(f, 0, min(max(begin, 0) * TERMS, f.K), 0);
}

// So many words of the sums, in which the adapter's follow the main ones. The first slice takes the bias and
// the addend, and the last the scale. Between them, what has been summed waits in `sums`.
static Gemm slice_of(const Gemm *g, Index first, Index words, Matrix sums) {
    Gemm slice = *g;
    Index before = words_of(g->main);
    slice.main = words_between(g->main, first, first + words);
    slice.adapter = words_between(g->adapter, first - before, first + words - before);
    if (first > 0) slice.bias.data = NULL, slice.addend = sums;
    if (first + words < depth_of(g)) slice.out = sums, slice.scale = NULL;
    return slice;
}

// ---- A tile

// The sums of `count` elements from (i, j) on, or of a whole vector.
INLINE void finish_vector(const Gemm *g, Vec out, Index i, Index j, Index count) {
    if (g->bias.data) out += load_from(g->bias, 0, j, count);
    if (g->addend.data) out += load_from(g->addend, i, j, count);
    if (g->scale) out *= *g->scale;
    store_sized(from(g->out, i, j).data, g->out.size, out, count);
}

// Of any size, at (i, j).
static void finish_tile(const Gemm *g, Tile tile, Index i, Index j) {
    for (Index r = 0; r < min(g->M - i, TILE_ROWS); r++)
        for (Index v = 0, c = j; c < min(g->N, j + TILE_COLUMNS); v++, c += LANES)
            finish_vector(g, tile[r][v], i + r, c, g->N - c);
}

INLINE void prefetch_tile_row(Matrix m, Index i, Index j) {
    Index row = (i * m.row_stride + j) * m.size;
    UNROLL for (Index at = 0; at < (Index)sizeof(float) * TILE_COLUMNS; at += LINE_BYTES)
        prefetch_byte(m.data, row + min(at, m.size * TILE_COLUMNS - 1));
}

// The tile at (i, j). Its left operand is in the packed `block`; or with none, where it lies.
INLINE void multiply_at(int vectors, const Gemm *g, Index i, Index j, const float *block, const float *panel,
                        Prefetcher *next, Index lines) {
    Index rows = min(g->M - i, TILE_ROWS), words = words_of(g->main);
    Matrix a = block ? by_columns(block, TILE_ROWS) : as_words(from(g->main.a, i, 0));
    Tile tile;
    clear_tile(vectors, tile);
    for (Index r = 0; r < TILE_ROWS; r++) { // the sum in stretches, with some prefetching before each
        prefetch_tile_row(g->out, i + TILE_ROWS + r, j);
        if (g->addend.data && g->addend.data != g->out.data)
            prefetch_tile_row(g->addend, i + TILE_ROWS + r, j);
        prefetch_lines(next, lines);
        multiply_tile(vectors, tile, a, block ? TILE_ROWS : rows, panel, TILE_COLUMNS, r * words / TILE_ROWS,
                      (r + 1) * words / TILE_ROWS);
    }
    if (g->adapter.K)
        multiply_tile(vectors, tile, as_words(from(g->adapter.a, i, 0)), rows, panel + words * TILE_COLUMNS,
                      TILE_COLUMNS, 0, words_of(g->adapter));
    if (rows == TILE_ROWS && j + (Index)vectors * LANES <= g->N) {
        if (g->bias.data) add_to_tile(vectors, tile, from(g->bias, 0, j));
        if (g->addend.data) add_to_tile(vectors, tile, from(g->addend, i, j));
        if (g->scale) scale_tile(vectors, tile, *g->scale);
        store_tile(vectors, tile, from(g->out, i, j));
    } else {
        Tile copy; // passing the tile itself would keep it out of registers
        store_tile(vectors, tile, by_rows((float *)copy, TILE_COLUMNS));
        finish_tile(g, copy, i, j);
    }
}

// A row of tiles at a time. The next panels arrive during the last rows, so as to stay in the cache.
INLINE void multiply_tiles(const Gemm *g, const float *block, const float *panels, Prefetcher next) {
    Index lines = ceil_div(lines_left(next), min(g->M, CACHED_ROWS) * ceil_div(g->N, TILE_COLUMNS));
    for (Index i = 0; i < g->M; i += TILE_ROWS)
        for (Index j = 0; j < g->N; j += TILE_COLUMNS)
            WITH_CONSTANT_VECTORS(ceil_div(min(g->N - j, TILE_COLUMNS), LANES), multiply_at, g, i, j,
                                  block ? block + i * words_of(g->main) : NULL, panels + j * depth_of(g),
                                  &next, g->M - i > CACHED_ROWS ? 0 : lines);
}

// ---- A block

// So many columns of b. NF4 is first decoded into `scratch`.
static void pack_panel(float *panel, Factors f, Index columns, Real *scratch) {
    if (f.nf4.scales) {
        bool is_by_rows = f.b.column_stride == 1;
        Index runs = is_by_rows ? f.K : columns, length = is_by_rows ? columns : f.K;
        for (Index i = 0; i < runs; i++)
            decode_nf4(scratch + i * length, f.nf4, i * max(f.b.row_stride, f.b.column_stride), length);
        f.b = is_by_rows ? by_rows(scratch, length) : by_columns(scratch, length);
    }
    pack_right(panel, TILE_COLUMNS, f.b, f.K, columns);
}

// For those columns. An odd stride in NF4 only makes it miss a few.
static Prefetcher prefetcher_of_b(Factors f, Index columns) {
    if (!f.nf4.scales || f.K <= 0) return prefetcher(f.b, 0, 0, f.K, columns);
    bool is_by_rows = f.b.column_stride == 1;
    return prefetcher_of_runs((const char *)f.nf4.codes + f.nf4.first / 2, (is_by_rows ? columns : f.K) / 2,
                              max(f.b.row_stride, f.b.column_stride) / 2, is_by_rows ? f.K : columns);
}

// `following` is the next slice's.
static void multiply_slice(const Gemm *slice, Factors following) {
    GemmScratch *s = thread_scratch();
    Index width = slice->M <= CACHED_ROWS ? SHORT_COLUMNS : TALL_COLUMNS;
    if (is_packed(slice->main.a))
        pack_block(s->block, slice->main.a, slice->M, slice->main.K, slice->row_sums, slice->addend.data);
    for (Index j = 0; j < slice->N; j += width) {
        const Gemm g = part_of(*slice, 0, j, slice->M, width);
        for (Index at = 0; at < g.N; at += TILE_COLUMNS) {
            float *panel = s->panels + at * depth_of(&g);
            Index columns = min(g.N - at, TILE_COLUMNS);
            pack_panel(panel, factors_from(g.main, 0, 0, at), columns, s->decoded);
            if (g.adapter.K)
                pack_panel(panel + words_of(g.main) * TILE_COLUMNS, factors_from(g.adapter, 0, 0, at),
                           columns, NULL);
        }
        Index left = slice->N - j - width;
        Prefetcher next = left > 0 ? prefetcher_of_b(factors_from(g.main, 0, 0, width), min(left, width))
                                   : prefetcher_of_b(following, min(slice->N, width));
        if (is_packed(g.main.a))
            multiply_tiles(&g, s->block, s->panels, next);
        else
            multiply_tiles(&g, NULL, s->panels, next);
    }
}

// Cuts `size` into the fewest parts of at most `most`, and returns an even part's size in whole `units`.
static Index even_part(Index size, Index most, Index unit) {
    return round_up(ceil_div(size, ceil_div(size, most)), unit);
}

static void multiply_block(const Gemm *block) {
    GemmScratch *s = thread_scratch();
    Index words = depth_of(block),
          depth = even_part(words, is_packed(block->main.a) ? PACKED_DEPTH : BLOCK_DEPTH, LINE_FLOATS);
    bool needs_room = words > depth && block->out.size != sizeof(float);
    Index width = needs_room ? MOST_SUMS / block->M / TALL_COLUMNS * TALL_COLUMNS : block->N;
    for (Index j = 0; j < block->N; j += width) {
        const Gemm g = part_of(*block, 0, j, block->M, width);
        for (Index first = 0; first < words; first += depth) {
            const Gemm slice = slice_of(&g, first, depth, needs_room ? by_rows(s->sums, g.N) : g.out);
            multiply_slice(&slice, words_between(g.main, first + depth, first + 2 * depth));
        }
    }
}

// ---- The threads

// An item is `rows` by `columns` of the output, and a block of rows has `across` of them.
typedef struct {
    const Gemm *g;
    Index rows, columns, across;
} Grid;

static void multiply_items(const void *context, int begin, int end) {
    const Grid *grid = context;
    for (Index item = begin, count; item < end; item += count) {
        Index place = item % grid->across;
        count = min(end - item, grid->across - place);
        const Gemm block = part_of(*grid->g, item / grid->across * grid->rows, place * grid->columns,
                                   grid->rows, count * grid->columns);
        multiply_block(&block);
    }
}

static Index count_items(Grid grid) { return ceil_div(grid.g->M, grid.rows) * grid.across; }

// The busiest thread's work for one term of the sums, times the number of threads. One more item is charged
// for the end of the loop, since threads seldom keep pace.
static Index estimate_time(Grid grid) {
    Index threads = pool_threads(), rounds = ceil_div(count_items(grid), threads);
    Index ranges = 64 - __builtin_clzll((unsigned long long)rounds); // each packs the block anew
    Index packing = is_packed(grid.g->main.a) ? ranges * grid.rows * BLOCK_COST : 0;
    return (rounds * threads + 1) * (grid.rows + PANEL_COST) * grid.columns + threads * packing;
}

// Large items pack each operand fewer times, and small ones keep more threads busy.
static Grid choose_grid(const Gemm *g) {
    Grid best = {0};
    bool packs = is_packed(g->main.a);
    Index best_time = PTRDIFF_MAX;
    for (Index columns = TILE_COLUMNS; columns <= (packs ? TALL_COLUMNS : TILE_COLUMNS); columns *= 2) {
        for (Index rows = packs ? PACKED_ROWS : TALL_ROWS; rows > 0; rows -= TILE_ROWS) {
            rows = even_part(g->M, rows, TILE_ROWS);
            Grid grid = {g, rows, columns, ceil_div(g->N, columns)};
            Index time = estimate_time(grid);
            if (time < best_time) best = grid, best_time = time;
        }
    }
    return best;
}

static void gemm(const Gemm *g) {
    Grid grid = choose_grid(g);
    parallel_for((int)count_items(grid), multiply_items, &grid);
}
