// Attention for the newest token of each sequence, as when generating.
#pragma once

#include <math.h>

#include "exponential.h"
#include "ops.h"
#include "pool.h"
#include "soft_cap.h"
#include "words.h"

// Of a query against the first `keys` rows of k. The last stands in for any others.
INLINE Vec score_keys(Matrix q, Matrix k, Index keys, Index size) {
    Vec sums[LANES] = {0};
    for (Index d = 0; d < size; d += VECTOR_TERMS) {
        Vec query = load_words(TERMS, q, 0, d, size - d);
        UNROLL for (Index key = 0; key < LANES; key++) sums[key] =
            multiply_add(sums[key], query, load_words(TERMS, k, min(key, keys - 1), d, size - d));
    }
    return sum_each(sums);
}

// One query's running softmax.
typedef struct {
    float peak, total;
    Vec out[MAX_HEAD_SIZE / LANES];
} Running;

INLINE void meet_keys(Running *r, const AttentionDecode *op, Matrix q, Matrix k, Matrix v, Index keys) {
    Index size = op->D;
    Vec scores = score_keys(q, k, keys, size);
    if (op->soft_cap != 0) scores = cap(scores, op->soft_cap / op->scale);
    scores = blend(first_lanes(keys), scores * op->scale * LOG2_E, broadcast(-INFINITY));
    float peak = max_lane(maximum(broadcast(r->peak), scores)), weights[LANES];
    Vec decay = power_of_two(broadcast(r->peak - peak));
    store(weights, power_of_two(scores - peak));
    r->peak = peak, r->total = r->total * decay[0] + sum_lanes(load(weights));
    for (Index d = 0; d < size; d += LANES) {
        Vec sums[4] = {r->out[d / LANES] * decay}; // several chains hide the latency of a sum
        UNROLL for (Index key = 0; key < LANES; key++) sums[key % 4] +=
            weights[key] * load_from(v, min(key, keys - 1), d, size - d);
        r->out[d / LANES] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
}

// Heads [first, end) of one group of sequence b. They take turns at a few keys, so each is fetched once.
static void decode_group(const AttentionDecode *op, Index b, Index first, Index end) {
    enum { KEYS_AHEAD = 2 * LANES };
    Index size = op->D, width = 2 * size * op->NKV, heads = end - first, stop = op->rows[b] + 1;
    Index seen = min(op->positions[b] + 1, op->window ?: op->T);
    Matrix q = from(rows_of(op->queries, op->stride), b, first * size),
           keys = from(rows_of(op->cache, width), 0, first / (op->NH / op->NKV) * size);
    Running *running = thread_scratch();
    for (Index h = 0; h < heads; h++) running[h] = (Running){.peak = -INFINITY};
    for (Index key = stop - seen; key < stop; key += LANES) {
        Matrix k = from(keys, key, 0), v = from(keys, key, width / 2);
        for (Index h = 0; h < heads; h++) {
            for (Index row = KEYS_AHEAD + h; row < KEYS_AHEAD + LANES; row += heads)
                for (Index at = row * width * k.size; at < (row * width + size) * k.size; at += LINE_BYTES)
                    prefetch_byte(k.data, at), prefetch_byte(v.data, at);
            if (key + LANES <= stop)
                meet_keys(&running[h], op, from(q, 0, h * size), k, v, LANES);
            else
                meet_keys(&running[h], op, from(q, 0, h * size), k, v, stop - key);
        }
    }
    for (Index h = 0; h < heads; h++) {
        const Running *r = &running[h];
        Real *out = (Real *)op->out + (b * op->NH + first + h) * size;
        for (Index d = 0; d < size; d += LANES) store_up_to(out + d, r->out[d / LANES] / r->total, size - d);
    }
}

// An item is a head of a sequence.
static void decode_heads(const void *context, int begin, int end) {
    const AttentionDecode *op = context;
    Index NH = op->NH, group = NH / op->NKV, most = THREAD_SCRATCH_BYTES / sizeof(Running);
    for (Index first = begin, stop; first < end; first = stop) {
        stop = min(min(end, first + most), round_up(first + 1, group));
        decode_group(op, first / NH, first % NH, first % NH + stop - first);
    }
}

static void attention_decode(const AttentionDecode *op) { parallel_for(op->B * op->NH, decode_heads, op); }
