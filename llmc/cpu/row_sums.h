// Gradients of parameters that every row adds to. The rows are cut into parts, whatever the number of
// threads, and the parts' sums are added in order.
#pragma once

#include "isa.h"
#include "pool.h"
#include "vector.h"

typedef struct {
    void (*visit)(const void *op, Index row, float *sums); // adds the row's terms to sums: (2, C) or NULL
    const void *op;
    float *totals[2]; // (C) or NULL
    Index N, C;
    bool accumulate;
} RowSums;

enum { PART_ROWS = 4, SUM_COLUMNS = LINE_FLOATS };

static Index count_parts(const RowSums *job) { return min(ceil_div(job->N, PART_ROWS), MAX_PARTS); }
static float *sums_of_part(const RowSums *job, Index part) {
    return (float *)shared_scratch() + part * 2 * job->C;
}

static void visit_parts(const void *context, int begin, int end) {
    const RowSums *job = context;
    for (Index part = begin, parts = count_parts(job); part < end; part++) {
        float *sums = job->totals[0] ? sums_of_part(job, part) : NULL;
        if (sums) memset(sums, 0, sizeof(float) * 2 * (size_t)job->C);
        for (Index n = part * job->N / parts; n < (part + 1) * job->N / parts; n++)
            job->visit(job->op, n, sums);
    }
}

static void add_parts(const void *context, int begin, int end) {
    const RowSums *job = context;
    Index C = job->C, c = (Index)begin * SUM_COLUMNS, count = min((Index)end * SUM_COLUMNS, C) - c;
    for (Index part = 0; part < count_parts(job); part++)
        for (Index i = 0; i < 2; i++)
            if (job->totals[i])
                write_row(job->totals[i] + c, sums_of_part(job, part) + i * C + c, count,
                          job->accumulate || part > 0);
}

static void sum_over_rows(const RowSums *job) {
    parallel_for((int)count_parts(job), visit_parts, job);
    if (job->totals[0]) parallel_for((int)ceil_div(job->C, SUM_COLUMNS), add_parts, job);
}
