// Fetches a matrix into the cache a few lines at a time, between stretches of arithmetic. The hardware does
// not follow short runs with long strides, and a burst of prefetches stalls just as the loads would.
#pragma once

#include "matrix.h"

typedef struct {
    const float *run; // the current row or column, whichever is contiguous
    Index offset, length, stride, runs_left;
} Prefetcher;

// For the rows by columns of m from (i, j), which may be none at all.
INLINE Prefetcher prefetcher(Matrix m, Index i, Index j, Index rows, Index columns) {
    if (rows <= 0 || columns <= 0) return (Prefetcher){0};
    if (m.column_stride == 1) return (Prefetcher){from(m, i, j).data, 0, columns, m.row_stride, rows};
    return (Prefetcher){from(m, i, j).data, 0, rows, m.column_stride, columns};
}

INLINE Index lines_left(Prefetcher p) { return p.runs_left * ceil_div(p.length, LINE_FLOATS); }

INLINE void prefetch_lines(Prefetcher *p, Index count) {
    for (; count > 0 && p->runs_left > 0; count--) {
        prefetch(p->run, p->offset);
        p->offset += LINE_FLOATS;
        if (p->offset >= p->length && --p->runs_left > 0) p->run += p->stride, p->offset = 0;
    }
}
