// Which keys a query sees: none after it, before its document or outside its window. Those that it does see
// are consecutive, and so are the queries that see a key. A block therefore streams one range of tokens. Each
// wave works on the part of it that its own rows need, and hides scores only in the steps at either end.
#pragma once

#include "attention.h"

namespace gpu {

// Of one sequence.
struct Bounds {
    const int32_t *positions;
    int T, window;

    template <class Op>
    DEVICE Bounds(const Op &op, size_t start)
        : positions(op.positions + start), T(op.T), window(op.window ? op.window : op.T) {}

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

// The keys that a Head's resident queries see: [begin, end) between them, from a whole step on.
template <class H>
struct Sight {
    int first_query, begin, end;
    int wave_query, wave_begin, wave_end; // the same for the wave
    int seen_by_all, earliest[H::M];      // the earliest key of the wave's last query, and of the lane's own

    template <class Op>
    DEVICE Sight(const Op &op, const H &head) {
        Bounds bounds(op, head.start);
        first_query = (ceil_div(op.T, H::ROWS) - 1 - head.rank) * H::ROWS; // the longest work starts first
        begin = bounds.earliest_key(first_query) / H::STEP * H::STEP;
        end = min(op.T, first_query + H::ROWS);
        wave_query = uniform(first_query + H::wave_row());
        wave_begin = uniform(bounds.earliest_key(wave_query));
        wave_end = wave_query < op.T ? wave_query + H::WAVE_ROWS : 0;
        seen_by_all = uniform(bounds.earliest_key(wave_query + H::WAVE_ROWS - 1));
        UNROLLED(m, H::M) earliest[m] = bounds.earliest_key(first_query + H::row(m));
    }

    DEVICE bool wave_needs(int key) const {
        return !H::SKIPS || (key + H::STEP > wave_begin && key < wave_end);
    }

    DEVICE void hide_others(typename H::Scores &scores, int key) const {
        using Core = typename H::Core;
        if (key < seen_by_all) hide<Core, Side::Before>(scores, [&](int m) { return earliest[m] - key; });
        if (key + H::STEP > wave_query)
            hide<Core, Side::From>(scores, [&](int m) { return first_query + H::row(m) + 1 - key; });
    }
};

// The queries that see a Head's resident keys: [first_key, end) between them.
template <class H>
struct Audience {
    int first_key, end;
    int wave_key, wave_end;     // the same for the wave
    int seeing_all, ends[H::M]; // the end of the queries of the wave's first key, and of the lane's own keys

    DEVICE Audience(const AttentionBackward &op, const H &head) {
        Bounds bounds(op, head.start);
        first_key = head.rank * H::ROWS;
        end = bounds.end_of_queries(first_key + H::ROWS - 1);
        wave_key = uniform(first_key + H::wave_row());
        wave_end = wave_key < op.T ? uniform(bounds.end_of_queries(wave_key + H::WAVE_ROWS - 1)) : 0;
        seeing_all = uniform(bounds.end_of_queries(wave_key));
        UNROLLED(m, H::M) ends[m] = bounds.end_of_queries(first_key + H::row(m));
    }

    DEVICE bool wave_needs(int query) const {
        return !H::SKIPS || (query + H::STEP > wave_key && query < wave_end);
    }

    DEVICE void hide_others(typename H::Scores &scores, int query) const {
        using Core = typename H::Core;
        if (query < wave_key + H::WAVE_ROWS)
            hide<Core, Side::Before>(scores, [&](int m) { return first_key + H::row(m) - query; });
        if (query + H::STEP > seeing_all)
            hide<Core, Side::From>(scores, [&](int m) { return ends[m] - query; });
    }
};

} // namespace gpu
