// A few rows times a weight that is stored by columns, as when generating. The time goes into reading the
// weights, and packing them would only add to it. A row's result has the same bits however many others there
// are, so a prompt gets the same reply in a batch as alone.
#pragma once

#include "gemm.h"

enum { FEW_ROWS = 32, COLUMNS_TOGETHER = 4, ROWS_TOGETHER = LANES / COLUMNS_TOGETHER, BYTES_AHEAD = 1024 };
_Static_assert((int)ROWS_TOGETHER <= (int)MOST_NF4_ROWS, "NF4 must take as many rows");

// Up to LANES elements of the output, each summed in a vector of its own: `rows` from i, by `columns` that
// are `step` apart from j. Those two counts are constants. Past an edge, the last row or column stands in.
typedef struct {
    Index i, rows, j, columns, step;
} Elements;

// Where in each column to prefetch, and how far that moves with each vector of terms. Both are in bytes.
typedef struct {
    Index offset, pace;
} Ahead;

INLINE Index row_in(const Gemm *g, Elements e, Index r) { return min(e.i + r, g->M - 1); }
INLINE Index column_in(const Gemm *g, Elements e, Index c) { return min(e.j + c * e.step, g->N - 1); }

// `count` terms from k on.
INLINE void add_terms(Vec *sums, const Gemm *g, Elements e, Factors f, Index k, Index count, Index ahead) {
    Vec x[ROWS_TOGETHER];
    UNROLL for (Index r = 0; r < e.rows; r++) x[r] = load_words(TERMS, f.a, row_in(g, e, r), k, count);
    UNROLL for (Index c = 0; c < e.columns; c++) {
        Matrix column = from(f.b, column_in(g, e, c), 0);
        prefetch_byte(column.data, ahead);
        Vec w = load_words(TERMS, column, 0, k, count);
        UNROLL for (Index r = 0; r < e.rows; r++) sums[r * e.columns + c] =
            multiply_add(sums[r * e.columns + c], x[r], w);
    }
}

INLINE void add_products(Vec *sums, const Gemm *g, Elements e, Factors f, Index weight_size, Ahead ahead) {
    f.a = rows_of(f.a.data, f.K), f.b = (Matrix){f.b.data, f.K, 1, weight_size};
    Index k = 0;
    for (; k + VECTOR_TERMS <= f.K; k += VECTOR_TERMS, ahead.offset += ahead.pace)
        add_terms(sums, g, e, f, k, VECTOR_TERMS, ahead.offset);
    if (k < f.K) add_terms(sums, g, e, f, k, f.K - k, ahead.offset);
}

// From the main sums.
INLINE void finish_elements(Vec *sums, const Gemm *g, Elements e) {
    if (g->adapter.K) add_products(sums, g, e, g->adapter, sizeof(Real), (Ahead){BYTES_AHEAD, sizeof(Vec)});
    float totals[2 * LANES] = {0};
    store(totals, sum_each(sums));
    Index run = e.step == 1 ? e.columns : 1;
    for (Index r = 0; r < min(e.rows, g->M - e.i); r++)
        for (Index c = 0, j = e.j; c < e.columns && j < g->N; c += run, j += run * e.step)
            finish_vector(g, load(totals + r * e.columns + c), e.i + r, j, min(run, g->N - j));
}

INLINE void multiply_elements(const Gemm *g, Elements e, Index weight_size, Ahead ahead) {
    Vec sums[LANES] = {0};
    add_products(sums, g, e, g->main, weight_size, ahead);
    finish_elements(sums, g, e);
}

// One row reads its columns as several long streams side by side, which keeps the most loads in flight.
INLINE void multiply_row(const Gemm *g, Index first, Index end, Index weight_size) {
    Index length = (end - first) / COLUMNS_TOGETHER;
    for (Index j = first; j < first + length; j++)
        multiply_elements(g, (Elements){0, 1, j, COLUMNS_TOGETHER, length}, weight_size,
                          (Ahead){BYTES_AHEAD, VECTOR_TERMS * weight_size});
}

// Each group of rows prefetches its share of the next columns, so that those arrive during all the
// arithmetic.
INLINE void multiply_rows(const Gemm *g, Index first, Index end, Index weight_size) {
    Index groups = ceil_div(g->M, ROWS_TOGETHER), bytes = g->main.K * weight_size;
    Index share = bytes / groups, pace = ceil_div(VECTOR_TERMS * weight_size, groups);
    for (Index j = first; j < end; j += COLUMNS_TOGETHER)
        for (Index group = 0; group < groups; group++)
            multiply_elements(g, (Elements){group * ROWS_TOGETHER, ROWS_TOGETHER, j, COLUMNS_TOGETHER, 1},
                              weight_size, (Ahead){2 * bytes * COLUMNS_TOGETHER + group * share, pace});
}

INLINE void multiply_columns_of(const Gemm *g, Index first, Index end, Index weight_size) {
    if (g->M == 1)
        multiply_row(g, first, end, weight_size);
    else
        multiply_rows(g, first, end, weight_size);
}

// An item is the columns that are taken together.
static void multiply_few_rows(const void *context, int begin, int end) {
    const Gemm g = *(const Gemm *)context; // a copy, which the stores cannot alias
    Index first = (Index)begin * COLUMNS_TOGETHER, stop = (Index)end * COLUMNS_TOGETHER;
    if (g.main.b.size == sizeof(Real))
        multiply_columns_of(&g, first, stop, sizeof(Real));
    else if (TERMS == 1)
        multiply_columns_of(&g, first, stop, sizeof(Bf16));
}

INLINE void multiply_elements_by_nf4(const Gemm *g, Elements p) {
    Vec sums[LANES];
    const Real *x[ROWS_TOGETHER];
    UNROLL for (Index r = 0; r < p.rows; r++) x[r] = (const Real *)from(g->main.a, row_in(g, p, r), 0).data;
    for (Index c = 0; c < p.columns; c++)
        multiply_by_nf4(sums + c, p.columns, x, p.rows, g->main.nf4, column_in(g, p, c) * g->main.K,
                        g->main.K);
    finish_elements(sums, g, p);
}

// There are so few bytes of NF4 that decoding them takes the time. An item is a vector of columns.
static void multiply_few_rows_by_nf4(const void *context, int begin, int end) {
    const Gemm g = *(const Gemm *)context;
    for (Index first = (Index)begin * LANES; first < (Index)end * LANES; first += LANES) {
        for (Index i = 0; i < g.M; i += ROWS_TOGETHER) {
            if (i + 1 == g.M) multiply_elements_by_nf4(&g, (Elements){i, 1, first, LANES, 1});
            for (Index j = first; j < first + LANES && i + 1 < g.M; j += COLUMNS_TOGETHER)
                multiply_elements_by_nf4(&g, (Elements){i, ROWS_TOGETHER, j, COLUMNS_TOGETHER, 1});
        }
    }
}

static void multiply_by_weights(const Gemm *g) {
    if (g->M > FEW_ROWS)
        gemm(g);
    else if (g->main.nf4.scales)
        parallel_for((int)ceil_div(g->N, LANES), multiply_few_rows_by_nf4, g);
    else
        parallel_for((int)ceil_div(g->N, COLUMNS_TOGETHER), multiply_few_rows, g);
}
