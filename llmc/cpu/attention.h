// Attention in blocks of queries and keys, with nothing T x T (Dao et al., FlashAttention).
//
// A block's queries are taken a strip at a time. The strip's scores are held transposed, a key to a row and a
// query to a lane, so that softmax needs no sums across lanes. Exponents are in base 2, and so is lse.
#pragma once

#include <math.h>

#include "ops.h"
#include "pool.h"
#include "small_gemm.h"
#include "soft_cap.h"

enum { SPAN = 192, STRIP = TILE_COLUMNS }; // positions in a block, and in a strip
enum { MAX_HEAD_WORDS = MAX_HEAD_SIZE / TERMS };
_Static_assert(SPAN % STRIP == 0 && STRIP % TILE_ROWS == 0, "strips must fill a block, and tiles a strip");

// One query head of one sequence, with the keys and values that it uses.
typedef struct {
    Index size, padded_size, words; // in scratch, a row is padded to whole vectors, of floats or of words
    Index qkv_width, out_width;     // of a row
    Index q, k, v, out, statistics; // offsets of its first element in each tensor
    const int32_t *positions;
    Index T, window;
    bool bidirectional;
    float scale, limit; // the soft cap in units of a raw score, or 0
} Head;

// Head number `index` of all B * NH.
static Head find_head(const AttentionForward *op, Index index) {
    Index T = op->T, D = op->D, NH = op->NH, NKV = op->NKV, W = op->W;
    Index row = index / NH * T, h = index % NH, k = row * W + (NH + h / (NH / NKV)) * D;
    return (Head){
        .size = D,
        .padded_size = round_up(D, LANES),
        .words = round_up(D, VECTOR_TERMS) / TERMS,
        .qkv_width = W,
        .out_width = NH * D,
        .q = row * W + h * D,
        .k = k,
        .v = k + NKV * D,
        .out = (row * NH + h) * D,
        .statistics = index * round_up(T, ATTENTION_PADDING),
        .positions = op->positions + row,
        .T = T,
        .window = op->window ? op->window : T,
        .bidirectional = op->bidirectional,
        .scale = op->scale,
        .limit = op->soft_cap / op->scale,
    };
}

// The earliest key that a query sees. It never falls from one query to the next.
INLINE Index first_key(const Head *head, Index query) {
    return query - min(head->positions[query], head->window - 1);
}

// The earliest query that sees a key. In both directions, a token sees just those that see it.
INLINE Index first_query(const Head *head, Index key) {
    return head->bidirectional ? first_key(head, key) : key;
}

// The end of the keys that the queries before `end` see. It is at the end of a tile, if `end` is.
static Index end_of_keys(const Head *head, Index end) {
    if (!head->bidirectional) return end;
    Index low = end, high = head->T;
    while (low < high) {
        Index middle = (low + high) / 2;
        if (first_key(head, middle) < end)
            low = middle + 1;
        else
            high = middle;
    }
    return min(round_up(low, TILE_ROWS), head->T);
}

// How many keys of the block at `key`, in whole tiles, are too early for `query` and all later ones.
INLINE Index unseen_keys(const Head *head, Index query, Index key) {
    return max(first_key(head, query) - key, 0) / TILE_ROWS * TILE_ROWS;
}

static void cap_scores(float *scores, Index keys, Index queries, float limit) {
    for (Index key = 0; key < keys; key++)
        for (float *at = scores + key * STRIP; at < scores + key * STRIP + queries; at += LANES)
            store(at, cap(load(at), limit));
}

// Caps and masks the scores of `keys` from row `key` on, against `queries` from row `query` on.
static void finish_scores(float *scores, const Head *head, Index key, Index keys, Index query,
                          Index queries) {
    if (head->limit != 0) cap_scores(scores, keys, queries, head->limit);
    // The first `early` queries come too soon to see key k.
    for (Index k = keys - 1, early; k >= 0 && (early = first_query(head, key + k) - query) > 0; k--) {
        for (Index q = 0; q < min(early, queries); q += LANES) {
            float *at = scores + k * STRIP + q;
            store(at, blend(first_lanes(early - q), broadcast(-INFINITY), load(at)));
        }
    }
    // Only the first `seeing` queries still have key k in their window and their document.
    for (Index k = 0, seeing = 0; k < min(first_key(head, query + queries - 1) - key, keys); k++) {
        while (first_key(head, query + seeing) <= key + k) seeing++;
        for (Index q = seeing / LANES * LANES; q < queries; q += LANES) {
            float *at = scores + k * STRIP + q;
            store(at, blend(first_lanes(seeing - q), load(at), broadcast(-INFINITY)));
        }
    }
}
