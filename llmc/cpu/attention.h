// Causal attention in blocks of queries and keys, with nothing T x T (Dao et al., FlashAttention).
//
// A block's queries are taken a strip at a time. The strip's scores are held transposed, a key to a row and a
// query to a lane, so that softmax needs no sums across lanes. Exponents are in base 2, and so is lse.
#pragma once

#include <math.h>

#include "exponential.h"
#include "ops.h"
#include "pool.h"
#include "prefetcher.h"
#include "tile.h"

enum { SPAN = 192, STRIP = TILE_COLUMNS }; // positions in a block, and in a strip
_Static_assert(SPAN % STRIP == 0 && STRIP % TILE_ROWS == 0, "strips must fill a block, and tiles a strip");

// One head of one sequence.
typedef struct {
    Index size, padded_size;    // in scratch, a row is padded to whole vectors
    Index qkv, out, statistics; // offsets of its first element in each tensor
    float scale;
} Head;

static Head find_head(Index index, Index T, Index C, Index NH) {
    Index size = C / NH, row = index / NH * T, column = index % NH * size;
    return (Head){
        .size = size,
        .padded_size = round_up(size, LANES),
        .qkv = row * 3 * C + column,
        .out = row * C + column,
        .statistics = index * round_up(T, ATTENTION_PADDING),
        .scale = 1 / sqrtf((float)size),
    };
}

// out (M, N) = a (M, K) @ b (K, N), or += that, with everything in the cache. out and b share a stride and
// are padded to whole vectors. Rows of out past M, up to a whole tile, are spoiled.
typedef struct {
    float *out;
    Matrix a;
    const float *b;
    Index stride, M, N, K;
    bool accumulate;
} Product;

INLINE void multiply_columns(int vectors, Product p, Index j, Prefetcher *ahead, Index lines) {
    for (Index i = 0; i < p.M; i += TILE_ROWS) {
        Tile tile;
        clear_tile(vectors, tile);
        prefetch_lines(ahead, lines);
        multiply_tile(vectors, tile, from(p.a, i, 0), p.M - i, p.b + j, p.stride, 0, p.K);
        if (p.accumulate) add_to_tile(vectors, tile, p.out + i * p.stride + j, p.stride);
        store_tile(vectors, tile, p.out + i * p.stride + j, p.stride);
    }
}

static void multiply(Product p, Prefetcher ahead) {
    Index panels = ceil_div(p.N, TILE_COLUMNS),
          lines = ceil_div(lines_left(ahead), panels * ceil_div(p.M, TILE_ROWS));
    for (Index j = 0, vectors; panels > 0; panels--, j += vectors * LANES) {
        vectors = ceil_div(ceil_div(p.N - j, LANES), panels); // even widths: a narrow tile is slow
        WITH_CONSTANT_VECTORS(vectors, multiply_columns, p, j, &ahead, lines);
    }
}

// Hides each key from the queries before it. `lead` is the first query's position less the first key's.
static void mask_scores(float *scores, Index keys, Index queries, Index lead) {
    for (Index key = lead < 0 ? 0 : lead + 1; key < keys; key++) {
        for (Index q = 0; q < min(key - lead, queries); q += LANES) {
            float *at = scores + key * STRIP + q;
            store(at, blend(first_lanes(key - lead - q), broadcast(-INFINITY), load(at)));
        }
    }
}

// ---- Forward

typedef struct {
    float q[SPAN * MAX_HEAD_SIZE]; // (strips, size, STRIP)
    float k[SPAN * MAX_HEAD_SIZE], v[SPAN * MAX_HEAD_SIZE], out[SPAN * MAX_HEAD_SIZE];
    float scores[SPAN * STRIP];
    float peak[SPAN], total[SPAN]; // of each query: the largest score so far, and the sum of weights
} ForwardScratch;
_Static_assert(sizeof(ForwardScratch) <= THREAD_SCRATCH_BYTES, "a thread's scratch is too small");

// Turns a strip's scores into weights against the new peak, and rescales what was summed against the old one.
static void update_softmax(ForwardScratch *s, Head head, Index strip, Index queries, Index keys) {
    float scale = head.scale * LOG2_E;
    for (Index q = 0; q < queries; q += LANES) {
        float *scores = s->scores + q;
        Vec even = load(scores + (keys - 1) * STRIP), odd = even; // two chains hide the latency of maximum
        for (Index key = 0; key + 1 < keys; key += 2) {
            even = maximum(even, load(scores + key * STRIP));
            odd = maximum(odd, load(scores + (key + 1) * STRIP));
        }
        Vec old_peak = load(s->peak + strip + q), peak = maximum(old_peak, maximum(even, odd) * scale),
            total = {0};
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

// Queries [first, end) of a head.
static void attend(const AttentionForward *op, Head head, Index first, Index end) {
    ForwardScratch *s = thread_scratch();
    Index C = op->C, size = head.size, padded = head.padded_size, count = end - first;
    Matrix qkv = by_rows((const float *)op->qkv + head.qkv, 3 * C);

    for (Index strip = 0; strip < count; strip += STRIP)
        pack(s->q + strip * size, STRIP, by_columns(from(qkv, first + strip, 0).data, 3 * C), size,
             min(count - strip, STRIP));
    for (Index q = 0; q < round_up(count, LANES); q++) s->peak[q] = -INFINITY, s->total[q] = 0;
    memset(s->out, 0, sizeof(float) * (size_t)(round_up(count, TILE_ROWS) * padded));

    for (Index key = 0; key < end; key += SPAN) {
        Index span = min(end - key, SPAN);
        pack(s->k, padded, from(qkv, key, C), span, size);
        pack(s->v, padded, from(qkv, key, 2 * C), span, size);
        for (Index strip = 0; strip < count; strip += STRIP) {
            Index queries = min(count - strip, STRIP), lead = first + strip - key,
                  keys = min(lead + queries, span);
            if (keys <= 0) continue;
            Index next = key + SPAN + strip,
                  rows = min(end - next, STRIP); // this strip's share of the next keys
            multiply((Product){s->scores, by_rows(s->k, padded), s->q + strip * size, STRIP, keys, queries,
                               size, false},
                     prefetcher(qkv, next, C, rows, size));
            mask_scores(s->scores, keys, queries, lead);
            update_softmax(s, head, strip, queries, keys);
            multiply((Product){s->out + strip * padded, by_columns(s->scores, STRIP), s->v, padded, queries,
                               size, keys, true},
                     prefetcher(qkv, next, 2 * C, rows, size));
        }
    }

    for (Index q = 0; q < count; q++) {
        float *out = (float *)op->out + head.out + (first + q) * C, scale = 1 / s->total[q];
        for (Index d = 0; d < size; d += LANES)
            store_up_to(out + d, load(s->out + q * padded + d) * scale, size - d);
        op->lse[head.statistics + first + q] = s->peak[q] + log2f(s->total[q]);
    }
}

// The last query alone, as when sampling. It uses each key once, so it reads them where they lie.
static void attend_last(const AttentionForward *op, Head head) {
    enum { KEYS_AHEAD = 8 };
    Index T = op->T, C = op->C, size = head.size;
    Matrix qkv = by_rows((const float *)op->qkv + head.qkv, 3 * C);
    Vec out[MAX_HEAD_SIZE / LANES] = {0};
    float peak = -INFINITY, total = 0;
    for (Index first = 0; first < T; first += LANES) {
        Index keys = min(T - first, LANES);
        Vec scores = broadcast(-INFINITY);
        for (Index key = 0; key < keys; key++) {
            const float *k = from(qkv, first + key, C).data;
            for (Index d = 0; d < size; d += LINE_FLOATS) {
                prefetch(k, KEYS_AHEAD * qkv.row_stride + d);
                prefetch(k, KEYS_AHEAD * qkv.row_stride + C + d); // the value
            }
            scores[key] = dot(from(qkv, T - 1, 0).data, k, size) * head.scale * LOG2_E;
        }
        float old_peak = peak;
        peak = max_lane(maximum(broadcast(old_peak), scores));
        Vec weights = power_of_two(scores - peak), decay = power_of_two(broadcast(old_peak - peak));
        total = total * decay[0] + sum_lanes(weights);
        for (Index d = 0; d < size; d += LANES) {
            Vec sum = out[d / LANES] * decay;
            for (Index key = 0; key < keys; key++)
                sum += weights[key] * load_up_to(from(qkv, first + key, 2 * C + d).data, size - d);
            out[d / LANES] = sum;
        }
    }
    for (Index d = 0; d < size; d += LANES)
        store_up_to((float *)op->out + head.out + (T - 1) * C + d, out[d / LANES] / total, size - d);
    op->lse[head.statistics + T - 1] = peak + log2f(total);
}

typedef struct {
    const AttentionForward *op;
    Index queries, blocks; // in a block, and in a head
} QueryBlocks;

// An item is one block of queries of one head. Late blocks see more keys, so they alternate with early ones.
static void attend_blocks(const void *context, int begin, int end) {
    const QueryBlocks *cut = context;
    const AttentionForward *op = cut->op;
    for (Index item = begin; item < end; item++) {
        Index turn = item % cut->blocks, block = turn % 2 ? turn / 2 : cut->blocks - 1 - turn / 2;
        Index first = op->first + block * cut->queries;
        Head head = find_head(item / cut->blocks, op->T, op->C, op->NH);
        if (op->first == op->T - 1)
            attend_last(op, head);
        else
            attend(op, head, first, min(first + cut->queries, op->T));
    }
}

// Blocks shrink until each thread has a few. A strip's result does not depend on the block that holds it.
static void attention_forward(const AttentionForward *op) {
    enum { ITEMS_A_THREAD = 4 };
    Index heads = (Index)op->B * op->NH, count = op->T - op->first, queries = SPAN;
    while (queries > STRIP && heads * ceil_div(count, queries) / ITEMS_A_THREAD < pool_threads())
        queries -= STRIP;
    QueryBlocks cut = {op, queries, ceil_div(count, queries)};
    parallel_for((int)(heads * cut.blocks), attend_blocks, &cut);
}

// ---- Backward

typedef struct {
    float k[SPAN * MAX_HEAD_SIZE], v[SPAN * MAX_HEAD_SIZE], dk[SPAN * MAX_HEAD_SIZE],
        dv[SPAN * MAX_HEAD_SIZE];
    float q[STRIP * MAX_HEAD_SIZE], dout[STRIP * MAX_HEAD_SIZE], dq[STRIP * MAX_HEAD_SIZE];
    float q_transposed[MAX_HEAD_SIZE * STRIP], dout_transposed[MAX_HEAD_SIZE * STRIP];
    float scores[SPAN * STRIP], dscores[SPAN * STRIP];
} BackwardScratch;
_Static_assert(sizeof(BackwardScratch) <= THREAD_SCRATCH_BYTES, "a thread's scratch is too small");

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
// the main diagonal comes before any other of its queries or keys, so it overwrites, and it works out delta.
static void attend_backward(const AttentionBackward *op, Head head, Index first, Index key) {
    BackwardScratch *s = thread_scratch();
    Index C = op->C, size = head.size, padded = head.padded_size;
    Index end = min(first + SPAN, op->T), span = min(op->T - key, SPAN);
    Matrix qkv = by_rows((const float *)op->qkv + head.qkv, 3 * C);
    Matrix dout = by_rows((const float *)op->dout + head.out, C),
           out = by_rows((const float *)op->out + head.out, C);
    float *dqkv = (float *)op->dqkv + head.qkv, *delta = op->delta + head.statistics;
    bool accumulate = first != key;

    pack(s->k, padded, from(qkv, key, C), span, size);
    pack(s->v, padded, from(qkv, key, 2 * C), span, size);
    memset(s->dk, 0, sizeof(float) * (size_t)(round_up(span, TILE_ROWS) * padded));
    memset(s->dv, 0, sizeof(float) * (size_t)(round_up(span, TILE_ROWS) * padded));

    for (Index t = first; t < end; t += STRIP) {
        Index queries = min(end - t, STRIP), keys = min(t + queries - key, span);
        pack(s->q, padded, from(qkv, t, 0), queries, size);
        pack(s->dout, padded, from(dout, t, 0), queries, size);
        pack(s->q_transposed, STRIP, by_columns(s->q, padded), size, queries);
        pack(s->dout_transposed, STRIP, by_columns(s->dout, padded), size, queries);
        for (Index q = 0; q < queries && !accumulate; q++)
            delta[t + q] = dot(s->dout + q * padded, from(out, t + q, 0).data, size);

        // Each product prefetches a strip: of the gradients to be written, or of the next queries.
        Matrix gradients = by_rows(dqkv, 3 * C);
        Index next_queries = min(end - t - STRIP, STRIP);
        multiply(
            (Product){s->scores, by_rows(s->k, padded), s->q_transposed, STRIP, keys, queries, size, false},
            prefetcher(gradients, t, 0, queries, size));
        multiply((Product){s->dscores, by_rows(s->v, padded), s->dout_transposed, STRIP, keys, queries, size,
                           false},
                 prefetcher(gradients, key + t - first, C, queries, size));
        mask_scores(s->scores, keys, queries, t - key);
        softmax_backward(s, head, op->lse + head.statistics + t, delta + t, queries, keys);
        multiply((Product){s->dv, by_rows(s->scores, STRIP), s->dout, padded, keys, size, queries, true},
                 prefetcher(gradients, key + t - first, 2 * C, queries, size));
        multiply((Product){s->dk, by_rows(s->dscores, STRIP), s->q, padded, keys, size, queries, true},
                 prefetcher(qkv, t + STRIP, 0, next_queries, size));
        multiply((Product){s->dq, by_columns(s->dscores, STRIP), s->k, padded, queries, size, keys, false},
                 prefetcher(dout, t + STRIP, 0, next_queries, size));
        for (Index q = 0; q < queries; q++)
            write_row(dqkv + (t + q) * 3 * C, s->dq + q * padded, size, accumulate);
    }
    for (Index k = 0; k < span; k++) {
        write_row(dqkv + (key + k) * 3 * C + C, s->dk + k * padded, size, accumulate);
        write_row(dqkv + (key + k) * 3 * C + 2 * C, s->dv + k * padded, size, accumulate);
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
