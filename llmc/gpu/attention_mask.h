// Which keys a query sees: none outside its document or its window, and unless attention is bidirectional,
// none after it. Those that it does see are consecutive, and so are the queries that see a key. A block
// therefore streams one range of tokens. Each wave works on the part of it that its own rows need, and hides
// scores only in the steps at either end.
#pragma once

#include "attention.h"

namespace gpu {

// Of one sequence.
struct Bounds {
    const int32_t *positions;
    int T, window;
    bool bidirectional;

    template <class Op>
    DEVICE Bounds(const Op &op, size_t start)
        : positions(op.positions + start), T(op.T), window(op.window ? op.window : op.T),
          bidirectional(op.bidirectional) {}

    // It never falls from one query to the next.
    DEVICE int earliest_key(int query) const {
        query = min(query, T - 1);
        return query - min(positions[query], window - 1);
    }

    // The first query that is too late to see a key, or T.
    DEVICE int end_of_queries(int key) const {
        int end = key + min(window, T - key);
        if (earliest_key(end - 1) <= key) return end; // no document ends sooner, which saves the search
        return first_where(key, end, [&](int query) INLINE { return earliest_key(query) > key; });
    }

    // In both directions, a token sees just those that see it.
    DEVICE int end_of_keys(int query) const { return bidirectional ? end_of_queries(query) : query + 1; }
    DEVICE int earliest_query(int key) const { return bidirectional ? earliest_key(key) : key; }
};

enum class Side { Before, From };

// Takes away the scores of the lane's m-th row on one side of streamed column edge(m).
template <class Core, Side SIDE, int N, int M, class Edges>
DEVICE void hide(Run (&scores)[N][M], Edges edge) {
    UNROLLED(m, M) {
        // Anchored, which keeps the comparisons behind their branch: few steps need them.
        int own_edge = anchored(edge(m) - Core::col());
        UNROLLED(n, N)
            UNROLLED(i, RUN) {
                bool hidden = (n * Core::COLS + i < own_edge) == (SIDE == Side::Before);
                scores[n][m][i] = hidden ? LOWEST : scores[n][m][i];
            }
    }
}

// The streamed tokens that a Head's resident rows meet: [begin, end) between them, from a whole step on.
template <class H>
struct Mask {
    int begin, end;
    int wave_begin, wave_end; // the same for the wave
    int all_begin, all_end;   // those that all of the wave's rows meet
    int edges[H::M];          // of the lane's own rows. To spare registers, one lane of a row has each end.

    // The resident token t meets those from begin_of(t) up to end_of(t).
    template <class Begin, class End>
    DEVICE void span(int first, int T, Begin begin_of, End end_of) {
        int wave_first = uniform(first + H::wave_row()), wave_last = wave_first + H::WAVE_ROWS - 1;
        begin = begin_of(first) / H::STEP * H::STEP, end = min(T, end_of(first + H::ROWS - 1));
        wave_begin = uniform(begin_of(wave_first));
        wave_end = wave_first < T ? uniform(end_of(wave_last)) : 0;
        all_begin = uniform(begin_of(wave_last)), all_end = uniform(end_of(wave_first));
        UNROLLED(m, H::M) {
            int own_begin = begin_of(first + H::row(m)), own_end = end_of(first + H::row(m));
            edges[m] = lane() & H::Core::GROUP_STRIDE ? own_end : own_begin;
        }
    }

    DEVICE int other_edge(int m) const { return shuffle(edges[m], lane() ^ H::Core::GROUP_STRIDE); }

    DEVICE bool wave_needs(int token) const {
        return !H::SKIPS || (token + H::STEP > wave_begin && token < wave_end);
    }

    DEVICE void hide_others(typename H::Scores &scores, int token) const {
        using Core = typename H::Core;
        if (token < all_begin)
            hide<Core, Side::Before>(scores, [&](int m) { return min(edges[m], other_edge(m)) - token; });
        if (token + H::STEP > all_end)
            hide<Core, Side::From>(scores, [&](int m) { return max(edges[m], other_edge(m)) - token; });
    }
};

// The keys that its resident queries see.
template <class H>
struct Sight : Mask<H> {
    int first_query;

    template <class Op>
    DEVICE Sight(const Op &op, const H &head) {
        Bounds bounds(op, head.start);
        first_query = (ceil_div(op.T, H::ROWS) - 1 - head.rank) * H::ROWS; // the longest work starts first
        this->span(
            first_query, op.T, [&](int query) INLINE { return bounds.earliest_key(query); },
            [&](int query) INLINE { return bounds.end_of_keys(query); });
    }
};

// The queries that see its resident keys.
template <class H>
struct Audience : Mask<H> {
    int first_key;

    DEVICE Audience(const AttentionBackward &op, const H &head) : first_key(head.rank * H::ROWS) {
        Bounds bounds(op, head.start);
        this->span(
            first_key, op.T, [&](int key) INLINE { return bounds.earliest_query(key); },
            [&](int key) INLINE { return bounds.end_of_queries(key); });
    }
};

} // namespace gpu
