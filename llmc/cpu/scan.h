// The scan of Mamba-2 and Gated DeltaNet, a chunk of rows at a time, as small matrix multiplies.
//
// In a chunk, L[i][j] is what is left at row i of what row j wrote, e[i] is what is left of the state S that
// entered, and f is L's last row. With * for elementwise and row by row:
//   Y = e * (Q S) + (Q K^T * L) U        S' = e[last] S + K^T (f * U)
// L and e are running products of each row's decay, which is 0 where a document starts. So nothing overflows
// or cancels, and documents need no mask.
//
// An item is a few heads of one group in one sequence. They share Q, K and the products of those two.
#pragma once

#include <math.h>

#include "ops.h"
#include "pool.h"
#include "scan_token.h"
#include "small_gemm.h"

enum { CHUNK_ROWS = 48, MOST_BUNDLED = 4 };
_Static_assert(CHUNK_ROWS % TILE_COLUMNS == 0 && CHUNK_ROWS % TILE_ROWS == 0, "tiles must fill a chunk");

typedef float ChunkRows[CHUNK_ROWS * MAX_SCAN_SIZE], ChunkSquare[CHUNK_ROWS * CHUNK_ROWS],
    HeadState[MAX_SCAN_SIZE * MAX_SCAN_SIZE];

// One item's place in the tensors, and its current chunk.
typedef struct {
    const Scan *op;
    Index head, heads;  // its first, and how many
    Index K, V, Kp, Vp; // the last two are padded to whole vectors, and are the strides of what follows
    Index row, n;       // the chunk's first of all B * T, and how many

    ChunkRows q, k, k_transposed;
    ChunkSquare qk, kk;

    // Of the head at hand:
    float raw_step[CHUNK_ROWS], step[CHUNK_ROWS], beta[CHUNK_ROWS], e[CHUNK_ROWS], rate;
    ChunkSquare L, square;
    ChunkRows v, u, rows;
    ChunkRows recalled, surprise; // DeltaNet's K S, and the u before its beta

    HeadState states[MOST_BUNDLED];
} Chunk;

static Index bundled_heads(Index H, Index G) {
    Index heads = MOST_BUNDLED;
    while (H / G % heads) heads--;
    return heads;
}

static Index count_bundles(const Scan *op) { return op->H / bundled_heads(op->H, op->G); } // in a sequence
static Index state_floats(Index K, Index V) { return K * round_up(V, LANES); }

// Returns its sequence's first row.
static Index begin_item(Chunk *c, const Scan *op, Index item) {
    c->op = op, c->heads = bundled_heads(op->H, op->G), c->head = item % count_bundles(op) * c->heads;
    c->K = op->K, c->V = op->V, c->Kp = round_up(op->K, LANES), c->Vp = round_up(op->V, LANES);
    for (Index h = 0; h < c->heads; h++)
        memset(c->states[h], 0, sizeof(float) * (size_t)state_floats(c->K, c->V));
    return item / count_bundles(op) * op->T;
}

// ---- Pieces, on rows that are whole vectors

// Each TERMS rows become a row of words.
static void round_down_columns(float *to, const float *from, Index stride, Index rows) {
    for (Index i = 0; i < rows; i += TERMS, to += stride)
        for (Index j = 0; j < stride; j += LANES) {
            Vec terms[TERMS] = {0};
            UNROLL for (Index t = 0; t < TERMS; t++) if (i + t < rows) terms[t] =
                load(from + (i + t) * stride + j);
            store(to + j, round_to_words(terms));
        }
}

static void round_along_rows(Real *to, const float *from, Index stride, Index rows, Index columns) {
    for (Index i = 0; i < rows; i++)
        for (Index j = 0; j < columns; j += LANES)
            store(to + i * stride + j, load_up_to(from + i * stride + j, columns - j));
}

// A chunk is kept in fp32. In bf16, as on a GPU, a matrix multiply takes rounded copies.
static void multiply_rounded(SmallGemm p) {
    _Alignas(Vec) float a[MAX_SCAN_SIZE * MAX_SCAN_SIZE / TERMS], b[MAX_SCAN_SIZE * MAX_SCAN_SIZE / TERMS];
    if (TERMS > 1) {
        round_down_columns(b, p.b, p.stride, p.K);
        if (p.a.row_stride == 1) {
            round_down_columns(a, (const float *)p.a.data, p.a.column_stride, p.K);
        } else {
            round_along_rows((Real *)a, (const float *)p.a.data, p.a.row_stride, p.M, p.K);
            p.a = as_words(p.a);
        }
        p.a.data = (char *)a, p.b = b;
    }
    multiply(p, (Prefetcher){0});
}

static void set_product(float *out, Matrix a, const float *b, Index stride, Index M, Index K) {
    multiply_rounded((SmallGemm){out, a, b, stride, M, stride, K, false});
}

static void add_product(float *out, Matrix a, const float *b, Index stride, Index M, Index K) {
    multiply_rounded((SmallGemm){out, a, b, stride, M, stride, K, true});
}

INLINE void set_scaled(float *to, float factor, const float *from, Index count) {
    for (Index i = 0; i < count; i += LANES) store(to + i, factor * load(from + i));
}

INLINE void add_scaled(float *to, float factor, const float *from, Index count) {
    for (Index i = 0; i < count; i += LANES) store(to + i, load(to + i) + factor * load(from + i));
}

static void scale_rows(float *to, const float *factors, const float *from, Index rows, Index width) {
    for (Index i = 0; i < rows; i++) set_scaled(to + i * width, factors[i], from + i * width, width);
}

static void times_L(const Chunk *c, float *to, const float *from) {
    for (Index i = 0; i < c->n * CHUNK_ROWS; i += LANES) store(to + i, load(from + i) * load(c->L + i));
}

// (rows, columns) becomes (columns, stride), with zeros after each row's `rows` numbers.
static void pack_transposed(float *to, Index stride, const float *from, Index from_stride, Index rows,
                            Index columns) {
    if (round_up(rows, LANES) < stride) memset(to, 0, sizeof(float) * (size_t)(columns * stride));
    pack(to, stride, by_columns(from, from_stride), columns, rows);
}

// ---- A chunk

static void load_chunk(Chunk *c, Index row, Index end) {
    const Scan *op = c->op;
    c->row = row, c->n = min(end - row, CHUNK_ROWS);
    Index at = row * op->qk_stride + c->head / (op->H / op->G) * c->K;
    pack(c->q, c->Kp, by_rows((const Real *)op->q + at, op->qk_stride), c->n, c->K);
    pack(c->k, c->Kp, by_rows((const Real *)op->k + at, op->qk_stride), c->n, c->K);
    set_scaled(c->q, op->query_scale, c->q, c->n * c->Kp);
    set_scaled(c->k, op->key_scale, c->k, c->n * c->Kp);
    pack_transposed(c->k_transposed, CHUNK_ROWS, c->k, c->Kp, c->n, c->K);
    set_product(c->qk, by_rows(c->q, c->Kp), c->k_transposed, CHUNK_ROWS, c->n, c->K);
    if (op->beta) set_product(c->kk, by_rows(c->k, c->Kp), c->k_transposed, CHUNK_ROWS, c->n, c->K);
}

static void load_decays(Chunk *c, Index head) {
    const Scan *op = c->op;
    c->rate = expf(get(op->log_rate, head));
    memset(c->L, 0, sizeof(float) * CHUNK_ROWS);
    for (Index i = 0; i < c->n; i++) {
        Index at = (c->row + i) * op->dt_stride + head;
        float x = c->raw_step[i] = get(op->dt, at) + get(op->step_bias, head);
        c->step[i] = softplus(x);
        if (op->beta) c->beta[i] = logistic(get(op->beta, at));
        float decay = op->positions[c->row + i] ? expf(-c->rate * c->step[i]) : 0;
        c->e[i] = i ? decay * c->e[i - 1] : decay;
        if (i) set_scaled(c->L + i * CHUNK_ROWS, decay, c->L + (i - 1) * CHUNK_ROWS, CHUNK_ROWS);
        c->L[i * CHUNK_ROWS + i] = 1;
    }
}

INLINE const float *last_row_of_L(const Chunk *c) { return c->L + (c->n - 1) * CHUNK_ROWS; }

// Up to U, which is what each row writes. In DeltaNet that depends on what the rows before it wrote.
static void load_head(Chunk *c, Index head, const float *S) {
    const Scan *op = c->op;
    Index Vp = c->Vp;
    load_decays(c, head);
    pack(c->v, Vp, by_rows((const Real *)op->v + c->row * op->v_stride + head * c->V, op->v_stride), c->n,
         c->V);
    if (!op->beta) {
        scale_rows(c->u, c->step, c->v, c->n, Vp);
        return;
    }
    set_product(c->recalled, by_rows(c->k, c->Kp), S, Vp, c->n, c->K);
    for (Index i = 0; i < c->n; i++) {
        float *surprise = c->surprise + i * Vp;
        memcpy(surprise, c->v + i * Vp, sizeof(float) * (size_t)Vp);
        add_scaled(surprise, -c->e[i], c->recalled + i * Vp, Vp);
        for (Index j = 0; j < i; j++)
            add_scaled(surprise, -c->kk[i * CHUNK_ROWS + j] * c->L[i * CHUNK_ROWS + j], c->u + j * Vp, Vp);
        set_scaled(c->u + i * Vp, c->beta[i], surprise, Vp);
    }
}

static void advance_state(Chunk *c, float *S) {
    set_scaled(S, c->e[c->n - 1], S, c->K * c->Vp);
    scale_rows(c->rows, last_row_of_L(c), c->u, c->n, c->Vp);
    add_product(S, by_rows(c->k_transposed, CHUNK_ROWS), c->rows, c->Vp, c->K, c->n);
}

// ---- Forward

static void write_outputs(Chunk *c, Index head, const float *S, Real *out) {
    const Scan *op = c->op;
    set_product(c->rows, by_rows(c->q, c->Kp), S, c->Vp, c->n, c->K);
    scale_rows(c->rows, c->e, c->rows, c->n, c->Vp);
    times_L(c, c->square, c->qk);
    add_product(c->rows, by_rows(c->square, CHUNK_ROWS), c->u, c->Vp, c->n, c->n);
    if (op->skip) add_scaled(c->rows, get(op->skip, head), c->v, c->n * c->Vp);
    for (Index i = 0; i < c->n; i++)
        write_row(out + ((c->row + i) * op->H + head) * c->V, c->rows + i * c->Vp, c->V, false);
}

static void scan_items(const void *context, int begin, int end) {
    const ScanForward *op = context;
    Chunk *c = thread_scratch();
    for (Index item = begin; item < end; item++) {
        Index first = begin_item(c, &op->scan, item), last = first + op->scan.T, size = c->K * c->V;
        for (Index h = 0; h < c->heads && op->state && op->scan.positions[first]; h++)
            pack(c->states[h], c->Vp, by_rows(op->state + (c->head + h) * size, c->V), c->K, c->V);
        for (Index row = first; row < last; row += CHUNK_ROWS) {
            load_chunk(c, row, last);
            for (Index h = 0; h < c->heads; h++) {
                load_head(c, c->head + h, c->states[h]);
                write_outputs(c, c->head + h, c->states[h], op->out);
                advance_state(c, c->states[h]);
            }
        }
        for (Index h = 0; h < c->heads && op->state; h++)
            for (Index i = 0; i < c->K; i++)
                write_row(op->state + (c->head + h) * size + i * c->V, c->states[h] + i * c->Vp, c->V, false);
    }
}

static void scan_forward(const ScanForward *op) {
    if (op->state && op->scan.T == 1)
        parallel_for(op->scan.H, scan_token, op);
    else
        parallel_for((int)(op->scan.B * count_bundles(&op->scan)), scan_items, op);
}
