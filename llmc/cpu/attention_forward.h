// Attention, forward: a block of queries meets each block of keys in turn, under a running softmax.
#pragma once

#include <float.h>

#include "attention.h"

typedef struct {
    float q[SPAN * MAX_HEAD_WORDS]; // (strips, words, STRIP)
    float k[SPAN * MAX_HEAD_WORDS], v[SPAN * MAX_HEAD_WORDS], out[SPAN * MAX_HEAD_SIZE];
    float scores[SPAN * STRIP];
    float peak[SPAN], total[SPAN]; // of each query: the largest score so far, and the sum of weights
} ForwardScratch;
_Static_assert(sizeof(ForwardScratch) <= THREAD_SCRATCH_BYTES, "a thread's scratch is too small");

// Turns a strip's scores into words of weights against the new peak, and rescales what was summed against
// the old one.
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
        for (Index key = 0; key < keys; key += TERMS) {
            Vec weights[TERMS] = {0};
            UNROLL for (Index i = 0; i < TERMS; i++) if (key + i < keys) total += weights[i] =
                power_of_two(load(scores + (key + i) * STRIP) * scale - peak);
            store(scores + key / TERMS * STRIP, round_to_words(weights));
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
    Index W = head.qkv_width, size = head.size, padded = head.padded_size, count = end - first;
    const Real *qkv = op->qkv;
    Matrix k = by_rows(qkv + head.k, W), v = by_rows(qkv + head.v, W);

    for (Index strip = 0; strip < count; strip += STRIP)
        pack_right(s->q + strip * head.words, STRIP, by_columns(qkv + head.q + (first + strip) * W, W), size,
                   min(count - strip, STRIP));
    // The peak is finite, since a query may see nothing of its first blocks.
    for (Index q = 0; q < round_up(count, LANES); q++) s->peak[q] = -FLT_MAX, s->total[q] = 0;
    memset(s->out, 0, sizeof(float) * (size_t)(round_up(count, TILE_ROWS) * padded));

    Index stop = end_of_keys(&head, end);
    for (Index key = first_key(&head, first) / SPAN * SPAN; key < stop; key += SPAN) {
        Index span = min(stop - key, SPAN), unseen = unseen_keys(&head, first, key);
        pack_left(s->k + unseen * head.words, head.words, from(k, key + unseen, 0), span - unseen, size);
        pack_right(s->v + unseen / TERMS * padded, padded, from(v, key + unseen, 0), span - unseen, size);
        for (Index strip = 0; strip < count; strip += STRIP) {
            Index t = first + strip, queries = min(count - strip, STRIP), skip = unseen_keys(&head, t, key);
            Index keys = min(end_of_keys(&head, t + queries) - key, span) - skip;
            if (keys <= 0) continue;
            Index next = key + SPAN + strip,
                  rows = min(stop - next, STRIP); // this strip's share of the next keys
            multiply((SmallGemm){s->scores, by_rows(s->k + skip * head.words, head.words),
                                 s->q + strip * head.words, STRIP, keys, queries, size, false},
                     prefetcher(k, next, 0, rows, size));
            finish_scores(s->scores, &head, key + skip, keys, t, queries);
            update_softmax(s, head, strip, queries, keys);
            multiply((SmallGemm){s->out + strip * padded, by_columns(s->scores, STRIP),
                                 s->v + skip / TERMS * padded, padded, queries, size, keys, true},
                     prefetcher(v, next, 0, rows, size));
        }
    }

    for (Index q = 0; q < count; q++) {
        Real *out = (Real *)op->out + head.out + (first + q) * head.out_width;
        float scale = 1 / s->total[q];
        for (Index d = 0; d < size; d += LANES)
            store_up_to(out + d, load(s->out + q * padded + d) * scale, size - d);
        op->lse[head.statistics + first + q] = s->peak[q] + log2f(s->total[q]);
    }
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
        attend(op, find_head(op, item / cut->blocks), first, min(first + cut->queries, op->T));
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
