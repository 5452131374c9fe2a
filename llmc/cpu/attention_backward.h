// Attention, backward. A thread owns a run of rows, of a head of keys and of the query heads that share it:
// their queries meet the keys that they see, for dq, and their keys the queries that see them, for dk and dv.
// Where two runs meet, both owners work out the scores. No sum is shared, and its order depends only on the
// fixed blocks and strips, so any cut gives the same bits.
#pragma once

#include "attention.h"

// Keys and dscores are multiplied along both their sides. Words need a layout for each, and floats only one.
typedef struct {
    float k[TERMS][SPAN * MAX_HEAD_WORDS]; // as a left operand, and last as a right one
    float v[SPAN * MAX_HEAD_WORDS], dk[SPAN * MAX_HEAD_SIZE], dv[SPAN * MAX_HEAD_SIZE];
    float q[STRIP * MAX_HEAD_WORDS], dout[STRIP * MAX_HEAD_WORDS], dq[STRIP * MAX_HEAD_SIZE];
    float q_transposed[MAX_HEAD_WORDS * STRIP], dout_transposed[MAX_HEAD_WORDS * STRIP];
    float scores[SPAN * STRIP];
    float dscores[TERMS][SPAN * STRIP]; // with words along the queries, and last along the keys
} BackwardScratch;
_Static_assert(sizeof(BackwardScratch) <= THREAD_SCRATCH_BYTES, "a thread's scratch is too small");

static Head find_backward_head(const AttentionBackward *op, Index index) {
    AttentionForward forward = {
        .positions = op->positions,
        .T = op->T,
        .NH = op->NH,
        .NKV = op->NKV,
        .D = op->D,
        .W = op->W,
        .window = op->window,
        .scale = op->scale,
        .soft_cap = op->soft_cap,
        .bidirectional = op->bidirectional,
    };
    return find_head(&forward, index);
}

// Turns scores into softmax weights, and the weights' gradient into that of the scores. A row is rounded in
// place, into its first half.
static void softmax_backward(BackwardScratch *s, Head head, const float *lse, const float *delta,
                             Index queries, Index keys) {
    for (Index q = 0; q < queries; q += LANES) {
        Vec shift = load_up_to(lse + q, queries - q), mean = load_up_to(delta + q, queries - q);
        for (Index key = 0; key < keys; key += TERMS) {
            Vec gradients[TERMS] = {0};
            UNROLL for (Index i = 0; i < TERMS; i++) {
                if (key + i == keys) break;
                float *scores = s->scores + (key + i) * STRIP, *dscores = s->dscores[0] + (key + i) * STRIP;
                Vec score = load(scores + q), weight = power_of_two(score * (head.scale * LOG2_E) - shift);
                gradients[i] = weight * head.scale * (load(dscores + q) - mean);
                if (head.limit != 0) gradients[i] *= cap_slope(score, head.limit);
                store((Real *)scores + q, weight);
                store((Real *)dscores + q, gradients[i]);
            }
            if (TERMS > 1) store(s->dscores[TERMS - 1] + key / TERMS * STRIP + q, round_to_words(gradients));
        }
    }
}

// A row's delta is the mean of its weights' gradients, which is dout . out.
static void find_deltas(const void *context, int begin, int end) {
    const AttentionBackward *op = context;
    Index T = op->T, NH = op->NH, D = op->D;
    for (Index row = begin; row < end; row++) {
        float *delta = op->delta + row / T * NH * round_up(T, ATTENTION_PADDING) + row % T;
        for (Index h = 0, at = row * NH * D; h < NH; h++, at += D)
            delta[h * round_up(T, ATTENTION_PADDING)] =
                dot((const Real *)op->dout + at, (const Real *)op->out + at, D);
    }
}

// Rows [first, end) are "ours", and `first` is at the start of a strip. The block of keys in scratch is rows
// [key, key + span), and counted from its start, [own_first, own_end) of those are ours.
typedef struct {
    Index first, end, key, span, own_first, own_end;
} Meeting;

// Adds what a strip has got from the block of keys at row `key`.
static void keep_dq(const AttentionBackward *op, const Head *head, float *dq, Index first, Index queries,
                    Index key) {
    bool is_last_block = end_of_keys(head, first + queries) <= key + SPAN;
    for (Index t = first; t < first + queries; t++, dq += head->padded_size) {
        float *sums = op->dq_sums + head->out + t * head->out_width;
        if (first_key(head, first) < key) write_row(dq, sums, head->size, true);
        if (is_last_block)
            write_row((Real *)op->dqkv + head->q + t * head->qkv_width, dq, head->size, false);
        else
            write_row(sums, dq, head->size, false);
    }
}

// A head's queries meet the block. That adds to dq in our rows, and to dk and dv in scratch.
static void meet_queries(const AttentionBackward *op, Head head, Meeting m) {
    BackwardScratch *s = thread_scratch();
    Index W = head.qkv_width, size = head.size, padded = head.padded_size;
    Index start = first_query(&head, m.key) / STRIP * STRIP, stop = op->T;
    if (m.own_first == m.own_end) start = max(start, m.first), stop = m.end;
    Matrix q = by_rows((const Real *)op->qkv + head.q, W), gradients = rows_of(op->dqkv, W);
    Matrix dout = by_rows((const Real *)op->dout + head.out, head.out_width);

    for (Index t = start; t < stop && first_key(&head, t) < m.key + m.span; t += STRIP) {
        Index queries = min(stop - t, STRIP), next = min(stop - t - STRIP, STRIP);
        // The strip meets the block's keys [skip, seen). Queries that are not ours meet only the keys that
        // are.
        Index skip = unseen_keys(&head, t, m.key),
              seen = min(end_of_keys(&head, t + queries) - m.key, m.span);
        Index ours = max(skip, m.own_first), ours_end = min(seen, m.own_end);
        bool is_ours = m.first <= t && t < m.end;
        if (!is_ours) skip = ours, seen = ours_end;
        Index keys = seen - skip;
        if (keys <= 0) continue;
        Matrix k = by_rows(s->k[0] + skip * head.words, head.words),
               v = by_rows(s->v + skip * head.words, head.words);
        pack_right(s->q, padded, from(q, t, 0), queries, size);
        pack_right(s->dout, padded, from(dout, t, 0), queries, size);
        pack_right(s->q_transposed, STRIP, transposed(from(q, t, 0)), size, queries);
        pack_right(s->dout_transposed, STRIP, transposed(from(dout, t, 0)), size, queries);

        multiply((SmallGemm){s->scores, k, s->q_transposed, STRIP, keys, queries, size, false},
                 prefetcher(q, t + STRIP, 0, next, size));
        multiply((SmallGemm){s->dscores[0], v, s->dout_transposed, STRIP, keys, queries, size, false},
                 prefetcher(dout, t + STRIP, 0, next, size));
        finish_scores(s->scores, &head, m.key + skip, keys, t, queries);
        softmax_backward(s, head, op->lse + head.statistics + t, op->delta + head.statistics + t, queries,
                         keys);
        if (ours < ours_end) {
            Index at = (ours - skip) * STRIP, rows = min(m.key + m.span - t, STRIP);
            multiply((SmallGemm){s->dv + ours * padded, by_rows(s->scores + at, STRIP), s->dout, padded,
                                 ours_end - ours, size, queries, true},
                     prefetcher(gradients, t, head.v, rows, size));
            multiply((SmallGemm){s->dk + ours * padded, by_rows(s->dscores[0] + at, STRIP), s->q, padded,
                                 ours_end - ours, size, queries, true},
                     prefetcher(gradients, t, head.k, rows, size));
        }
        if (!is_ours) continue;
        multiply((SmallGemm){s->dq, by_columns(s->dscores[TERMS - 1], STRIP),
                             s->k[TERMS - 1] + skip / TERMS * padded, padded, queries, size, keys, false},
                 prefetcher(by_rows(op->dq_sums + head.out, head.out_width), t, 0, queries, size));
        keep_dq(op, &head, s->dq, t, queries, m.key);
    }
}

// Rows [first, end) of group number `group` of all B * NKV.
static void attend_backward(const AttentionBackward *op, Index group, Index first, Index end) {
    BackwardScratch *s = thread_scratch();
    Index heads = op->NH / op->NKV;
    Head head = find_backward_head(op, group * heads);
    Index W = head.qkv_width, size = head.size, padded = head.padded_size;
    const Real *qkv = op->qkv;
    Real *dqkv = op->dqkv;

    Index stop = end_of_keys(&head, end);
    for (Index key = first_key(&head, first) / SPAN * SPAN; key < stop; key += SPAN) {
        Index span = min(stop - key, SPAN);
        Meeting m = {first, end, key, span, min(max(first - key, 0), span), min(max(end - key, 0), span)};
        size_t our_bytes = sizeof(float) * (size_t)(round_up(m.own_end - m.own_first, TILE_ROWS) * padded);
        pack_left(s->k[0], head.words, by_rows(qkv + head.k + key * W, W), span, size);
        if (TERMS > 1) pack_right(s->k[TERMS - 1], padded, by_rows(qkv + head.k + key * W, W), span, size);
        pack_left(s->v, head.words, by_rows(qkv + head.v + key * W, W), span, size);
        memset(s->dk + m.own_first * padded, 0, our_bytes);
        memset(s->dv + m.own_first * padded, 0, our_bytes);
        for (Index h = 0; h < heads; h++) meet_queries(op, find_backward_head(op, group * heads + h), m);
        for (Index k = m.own_first; k < m.own_end; k++) {
            write_row(dqkv + head.k + (key + k) * W, s->dk + k * padded, size, false);
            write_row(dqkv + head.v + (key + k) * W, s->dv + k * padded, size, false);
        }
    }
}

typedef struct {
    const AttentionBackward *op;
    Index strips, all_strips, items; // `strips` are a group's
} Strips;

// An item is an even share of all groups' strips. Neighbours go together, so a whole group repeats no score.
static void attend_backward_strips(const void *context, int begin, int end) {
    const Strips *cut = context;
    const AttentionBackward *op = cut->op;
    Index stop = end * cut->all_strips / cut->items;
    for (Index at = begin * cut->all_strips / cut->items, count; at < stop; at += count) {
        Index strip = at % cut->strips;
        count = min(stop - at, cut->strips - strip);
        attend_backward(op, at / cut->strips, strip * STRIP, min((strip + count) * STRIP, op->T));
    }
}

// Strips cost about the same: a late one has more keys before it, and an early one more queries after it.
// Where every group must be cut, each thread gets one long run of them, which repeats the fewest scores.
static void attention_backward(const AttentionBackward *op) {
    Index groups = (Index)op->B * op->NKV, strips = ceil_div(op->T, STRIP), all_strips = groups * strips;
    Strips cut = {op, strips, all_strips,
                  groups < pool_threads() ? min(all_strips, pool_threads()) : all_strips};
    parallel_for(op->B * op->T, find_deltas, op);
    parallel_for((int)cut.items, attend_backward_strips, &cut);
}
