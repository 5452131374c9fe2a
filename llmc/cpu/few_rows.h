// A few rows times a weight that is stored by columns, as when generating. The time goes into reading the
// weights, and packing them would only add to it. A row's result has the same bits however many others there
// are, so a prompt gets the same reply in a batch as alone.
#pragma once

#include "gemm.h"

enum { FEW_ROWS = 32, WEIGHT_STREAMS = 4, ROWS_TOGETHER = LANES / WEIGHT_STREAMS, BYTES_AHEAD = 1024 };
_Static_assert((int)ROWS_TOGETHER <= (int)MOST_NF4_ROWS, "NF4 must take as many rows");

// Up to LANES elements of the output, each summed in a vector of its own: `rows` from i, by `columns` that
// are `step` apart from j. Those two counts are constants. Past an edge, the last row or column stands in.
typedef struct {
    Index i, rows, j, columns, step;
} Elements;

INLINE Index row_in(const Gemm *g, Elements p, Index r) { return min(p.i + r, g->M - 1); }
INLINE Index column_in(const Gemm *g, Elements p, Index c) { return min(p.j + c * p.step, g->N - 1); }

// `count` terms from k on. Each column is prefetched `ahead` bytes from its start.
INLINE void add_terms(Vec *sums, const Gemm *g, Elements p, Matrix a, Matrix weights, Index k, Index count,
                      Index ahead) {
    Vec x[ROWS_TOGETHER];
    UNROLL for (Index r = 0; r < p.rows; r++) x[r] = load_words(TERMS, a, row_in(g, p, r), k, count);
    UNROLL for (Index c = 0; c < p.columns; c++) {
        Matrix column = from(weights, column_in(g, p, c), 0);
        prefetch_byte(column.data, ahead);
        Vec w = load_words(TERMS, column, 0, k, count);
        UNROLL for (Index r = 0; r < p.rows; r++) sums[r * p.columns + c] =
            multiply_add(sums[r * p.columns + c], x[r], w);
    }
}

// The groups of rows share the prefetching of the next column, so that it arrives during all their
// arithmetic.
INLINE void add_products(Vec *sums, const Gemm *g, Elements p, Factors f, Index weight_size) {
    Matrix a = rows_of(f.a.data, f.K), weights = {f.b.data, f.K, 1, weight_size};
    Index pace = ceil_div(VECTOR_TERMS * weight_size, ceil_div(g->M, ROWS_TOGETHER)), k = 0;
    Index ahead = (g->M > ROWS_TOGETHER) * f.K * weight_size + BYTES_AHEAD +
                  p.i / ROWS_TOGETHER * pace * f.K / VECTOR_TERMS;
    for (; k + VECTOR_TERMS <= f.K; k += VECTOR_TERMS, ahead += pace)
        add_terms(sums, g, p, a, weights, k, VECTOR_TERMS, ahead);
    if (k < f.K) add_terms(sums, g, p, a, weights, k, f.K - k, ahead);
}

// From the main sums.
INLINE void finish_elements(Vec *sums, const Gemm *g, Elements p) {
    if (g->adapter.K) add_products(sums, g, p, g->adapter, sizeof(Real));
    float totals[LANES];
    store(totals, sum_each(sums));
    for (Index r = 0, i = p.i; r < p.rows && i < g->M; r++, i++) {
        for (Index c = 0, j = p.j; c < p.columns && j < g->N; c++, j += p.step) {
            float sum = totals[r * p.columns + c];
            if (g->bias.data) sum += get(g->bias.data, j);
            if (g->addend.data) sum += get(g->addend.data, i * g->N + j);
            set(g->out.data, i * g->N + j, g->scale ? sum * *g->scale : sum);
        }
    }
}

INLINE void multiply_elements(const Gemm *g, Elements p, Index weight_size) {
    Vec sums[LANES] = {0};
    add_products(sums, g, p, g->main, weight_size);
    finish_elements(sums, g, p);
}

// A range of columns is read as several long streams side by side, which keeps the most loads in flight. An
// item is one column for each stream.
INLINE void multiply_streams(const Gemm *g, int begin, int end, Index weight_size) {
    Index length = end - begin, first = (Index)begin * WEIGHT_STREAMS;
    for (Index j = first; j < first + length; j++) {
        for (Index i = 0; i < g->M; i += ROWS_TOGETHER) {
            if (i + 1 < g->M)
                multiply_elements(g, (Elements){i, ROWS_TOGETHER, j, WEIGHT_STREAMS, length}, weight_size);
            else
                multiply_elements(g, (Elements){i, 1, j, WEIGHT_STREAMS, length}, weight_size);
        }
    }
}

static void multiply_few_rows(const void *context, int begin, int end) {
    const Gemm g = *(const Gemm *)context;
    if (g.main.b.size == sizeof(Real))
        multiply_streams(&g, begin, end, sizeof(Real));
    else if (TERMS == 1)
        multiply_streams(&g, begin, end, sizeof(Bf16));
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
            for (Index j = first; j < first + LANES && i + 1 < g.M; j += WEIGHT_STREAMS)
                multiply_elements_by_nf4(&g, (Elements){i, ROWS_TOGETHER, j, WEIGHT_STREAMS, 1});
        }
    }
}

static void multiply_by_weights(const Gemm *g) {
    if (g->M > FEW_ROWS)
        gemm(g);
    else if (g->main.nf4.scales)
        parallel_for((int)ceil_div(g->N, LANES), multiply_few_rows_by_nf4, g);
    else
        parallel_for((int)ceil_div(g->N, WEIGHT_STREAMS), multiply_few_rows, g);
}
