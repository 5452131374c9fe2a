// Causal attention in blocks of queries and keys, with nothing T x T (Dao et al., FlashAttention).
//
// Scores are held transposed, a key to a row and a query to a lane, so that softmax needs no sums across
// lanes. They are in base 2, and so is lse.
#pragma once

#include <math.h>

#include "activation.h"
#include "ops.h"
#include "pool.h"
#include "tile.h"

enum {
    SPAN = 192,           // of a block, in queries or keys
    STRIP = TILE_COLUMNS, // queries whose scores are held at once
};
_Static_assert(SPAN % STRIP == 0 && STRIP % LANES == 0, "strips must tile a block");

// Rows of a head are padded to whole vectors. A transposed block is stored strip by strip.
typedef struct {
    float q[SPAN * MAX_HEAD_SIZE], k[SPAN * MAX_HEAD_SIZE], v[SPAN * MAX_HEAD_SIZE],
        out[SPAN * MAX_HEAD_SIZE];
    float scores[SPAN * STRIP], peak[SPAN], total[SPAN];
} ForwardScratch;

typedef struct {
    float k[SPAN * MAX_HEAD_SIZE], v[SPAN * MAX_HEAD_SIZE], dk[SPAN * MAX_HEAD_SIZE],
        dv[SPAN * MAX_HEAD_SIZE];
    float q[STRIP * MAX_HEAD_SIZE], dout[STRIP * MAX_HEAD_SIZE], dq[STRIP * MAX_HEAD_SIZE],
        transposed[MAX_HEAD_SIZE * STRIP];
    float scores[SPAN * STRIP], dscores[SPAN * STRIP];
} BackwardScratch;
_Static_assert(sizeof(BackwardScratch) <= THREAD_SCRATCH_BYTES, "a thread's scratch is too small");
_Static_assert(sizeof(ForwardScratch) <= THREAD_SCRATCH_BYTES, "a thread's scratch is too small");

// Where one head of one sequence lies.
typedef struct {
    Index size, padded_size;
    Index qkv, out, statistics; // offsets of its first element
    float scale;
} Head;

static Head find_head(Index index, Index T, Index C, Index NH) {
    Index size = C / NH, row = index / NH * T, column = index % NH * size;
    return (Head){size,
                  round_up(size, LANES),
                  row * 3 * C + column,
                  row * C + column,
                  index * round_up(T, ATTENTION_PADDING),
                  1 / sqrtf((float)size)};
}

INLINE void multiply_columns(int vectors, float *out, Matrix a, const float *b, Index stride, Index M,
                             Index K, bool accumulate) {
    for (Index i = 0; i < M; i += TILE_ROWS) {
        Tile tile;
        clear_tile(vectors, tile);
        multiply_tile(vectors, tile, from(a, i, 0), M - i, b, stride, 0, K);
        UNROLL for (int r = 0; r < TILE_ROWS; r++) {
            if (i + r >= M) break;
            UNROLL for (int v = 0; v < vectors; v++) {
                float *to = out + (i + r) * stride + v * LANES;
                store(to, accumulate ? load(to) + tile[r][v] : tile[r][v]);
            }
        }
    }
}

// out (M, N) = or += a (M, K) @ b (K, N), within the cache. out and b have the same stride, and are padded.
static void multiply(float *out, Matrix a, const float *b, Index stride, Index M, Index N, Index K,
                     bool accumulate) {
    for (Index j = 0, vectors; j < N; j += vectors * LANES) {
        Index left = ceil_div(N - j, LANES);
        vectors = ceil_div(left, ceil_div(left, TILE_VECTORS)); // even widths: a narrow tile is slow
        WITH_CONSTANT_VECTORS(vectors, multiply_columns, out + j, a, b + j, stride, M, K, accumulate);
    }
}

// scores (keys, STRIP) = k @ q^T, and minus infinity where a key comes after the query. `lead` is the
// position of the first query less that of the first key.
static void score(float *scores, Matrix k, const float *q_transposed, Index keys, Index queries, Index size,
                  Index lead) {
    multiply(scores, k, q_transposed, STRIP, keys, queries, size, false);
    for (Index key = lead < 0 ? 0 : lead + 1; key < keys; key++) {
        for (Index q = 0; q < min(key - lead, queries); q += LANES) {
            float *at = scores + key * STRIP + q;
            store(at, blend(first_lanes(key - lead - q), broadcast(-INFINITY), load(at)));
        }
    }
}

// Turns a strip's scores into weights against its running peak, and rescales what was summed against the old
// one.
static void update_softmax(ForwardScratch *s, Head head, Index strip, Index queries, Index keys) {
    float scale = head.scale * LOG2_E;
    for (Index q = 0; q < queries; q += LANES) {
        float *scores = s->scores + q;
        Vec old_peak = load(s->peak + strip + q), peak = old_peak, total = {0};
        for (Index key = 0; key < keys; key++) peak = maximum(peak, load(scores + key * STRIP) * scale);
        for (Index key = 0; key < keys; key++) {
            Vec weight = power_of_two(load(scores + key * STRIP) * scale - peak);
            store(scores + key * STRIP, weight);
            total += weight;
        }
        Vec decay = power_of_two(old_peak - peak);
        store(s->peak + strip + q, peak);
        store(s->total + strip + q, load(s->total + strip + q) * decay + total);
        for (Index lane = 0; lane < min(queries - q, LANES); lane++) {
            float *out = s->out + (strip + q + lane) * head.padded_size;
            for (Index d = 0; d < head.size; d += LANES) store(out + d, load(out + d) * decay[lane]);
        }
    }
}

// Queries [first, first + count) of a head.
static void attend(const AttentionForward *op, Head head, Index first, Index count) {
    ForwardScratch *s = thread_scratch();
    Index C = op->C, size = head.size, padded = head.padded_size;
    Matrix qkv = by_rows((const float *)op->qkv + head.qkv, 3 * C);

    for (Index strip = 0; strip < count; strip += STRIP)
        pack(s->q + strip * size, STRIP, transposed(from(qkv, first + strip, 0)), size,
             min(count - strip, STRIP));
    for (Index q = 0; q < round_up(count, LANES); q++) s->peak[q] = -INFINITY, s->total[q] = 0;
    memset(s->out, 0, sizeof(float) * (size_t)(count * padded));

    for (Index key = 0; key < first + count; key += SPAN) {
        Index span = min(first + count - key, SPAN);
        pack(s->k, padded, from(qkv, key, C), span, size);
        pack(s->v, padded, from(qkv, key, 2 * C), span, size);
        for (Index strip = 0; strip < count; strip += STRIP) {
            Index queries = min(count - strip, STRIP), lead = first + strip - key,
                  keys = min(lead + queries, span);
            if (keys <= 0) continue;
            score(s->scores, by_rows(s->k, padded), s->q + strip * size, keys, queries, size, lead);
            update_softmax(s, head, strip, queries, keys);
            multiply(s->out + strip * padded, transposed(by_rows(s->scores, STRIP)), s->v, padded, queries,
                     size, keys, true);
        }
    }

    for (Index q = 0; q < count; q++) {
        float *out = (float *)op->out + head.out + (first + q) * C, scale = 1 / s->total[q];
        for (Index d = 0; d < size; d += LANES)
            store_up_to(out + d, load(s->out + q * padded + d) * scale, size - d);
        op->lse[head.statistics + first + q] = s->peak[q] + log2f(s->total[q]);
    }
}

// An item is one block of queries of one head.
static void attend_blocks(const void *context, int begin, int end) {
    const AttentionForward *op = context;
    Index blocks = ceil_div(op->T - op->first, SPAN);
    for (Index item = begin; item < end; item++) {
        Index first = op->first + (blocks - 1 - item % blocks) * SPAN; // the longest first
        attend(op, find_head(item / blocks, op->T, op->C, op->NH), first, min(op->T - first, SPAN));
    }
}

static void attention_forward(const AttentionForward *op) {
    parallel_for(op->B * op->NH * (int)ceil_div(op->T - op->first, SPAN), attend_blocks, op);
}

// Turns scores into softmax weights, and the weights' gradient into that of the scores.
static void softmax_backward(BackwardScratch *s, Head head, const float *lse, const float *delta,
                             Index queries, Index keys) {
    for (Index q = 0; q < queries; q += LANES) {
        Vec shift = load_up_to(lse + q, queries - q), mean = load_up_to(delta + q, queries - q);
        for (Index at = q; at < keys * STRIP; at += STRIP) {
            Vec weight = power_of_two(load(s->scores + at) * (head.scale * LOG2_E) - shift);
            store(s->scores + at, weight);
            store(s->dscores + at, weight * head.scale * (load(s->dscores + at) - mean));
        }
    }
}

// What the block of queries from `first` and the block of keys from `key` give to dq, dk and dv. A block on
// the diagonal comes before any other of its queries or keys, so it overwrites, and it works out delta.
static void attend_backward(const AttentionBackward *op, Head head, Index first, Index key) {
    BackwardScratch *s = thread_scratch();
    Index C = op->C, size = head.size, padded = head.padded_size, span = min(op->T - key, SPAN);
    Matrix qkv = by_rows((const float *)op->qkv + head.qkv, 3 * C);
    Matrix dout = by_rows((const float *)op->dout + head.out, C),
           out = by_rows((const float *)op->out + head.out, C);
    float *dqkv = (float *)op->dqkv + head.qkv, *delta = op->delta + head.statistics;
    bool diagonal = first == key;

    pack(s->k, padded, from(qkv, key, C), span, size);
    pack(s->v, padded, from(qkv, key, 2 * C), span, size);
    memset(s->dk, 0, sizeof(float) * (size_t)(span * padded));
    memset(s->dv, 0, sizeof(float) * (size_t)(span * padded));

    for (Index t = first; t < min(first + SPAN, op->T); t += STRIP) {
        Index queries = min(op->T - t, STRIP), keys = min(t + queries - key, span);
        pack(s->q, padded, from(qkv, t, 0), queries, size);
        pack(s->dout, padded, from(dout, t, 0), queries, size);
        if (diagonal)
            for (Index q = 0; q < queries; q++)
                delta[t + q] = dot(s->dout + q * padded, from(out, t + q, 0).data, size);

        pack(s->transposed, STRIP, transposed(by_rows(s->q, padded)), size, queries);
        score(s->scores, by_rows(s->k, padded), s->transposed, keys, queries, size, t - key);
        pack(s->transposed, STRIP, transposed(by_rows(s->dout, padded)), size, queries);
        multiply(s->dscores, by_rows(s->v, padded), s->transposed, STRIP, keys, queries, size, false);
        softmax_backward(s, head, op->lse + head.statistics + t, delta + t, queries, keys);

        multiply(s->dv, by_rows(s->scores, STRIP), s->dout, padded, keys, size, queries, true);
        multiply(s->dk, by_rows(s->dscores, STRIP), s->q, padded, keys, size, queries, true);
        multiply(s->dq, transposed(by_rows(s->dscores, STRIP)), s->k, padded, queries, size, keys, false);
        for (Index q = 0; q < queries; q++)
            write_row(dqkv + (t + q) * 3 * C, s->dq + q * padded, size, !diagonal);
    }
    for (Index k = 0; k < span; k++) {
        write_row(dqkv + (key + k) * 3 * C + C, s->dk + k * padded, size, !diagonal);
        write_row(dqkv + (key + k) * 3 * C + 2 * C, s->dv + k * padded, size, !diagonal);
    }
}

// The blocks whose queries are `lead` positions past their keys.
typedef struct {
    const AttentionBackward *op;
    Index lead, blocks;
} Diagonal;

static void attend_backward_blocks(const void *context, int begin, int end) {
    const Diagonal *diagonal = context;
    const AttentionBackward *op = diagonal->op;
    for (Index item = begin; item < end; item++) {
        Index key = item % diagonal->blocks * SPAN;
        attend_backward(op, find_head(item / diagonal->blocks, op->T, op->C, op->NH), key + diagonal->lead,
                        key);
    }
}

// No two blocks of a diagonal share a query or a key. Taking one diagonal at a time therefore fixes the order
// of every sum, without a second pass over the scores.
static void attention_backward(const AttentionBackward *op) {
    for (Index lead = 0; lead < op->T; lead += SPAN) {
        Diagonal diagonal = {op, lead, ceil_div(op->T - lead, SPAN)};
        parallel_for(op->B * op->NH * (int)diagonal.blocks, attend_backward_blocks, &diagonal);
    }
}
