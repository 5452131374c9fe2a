// Which keys a query sees: none after it, before its document or outside its window. Those that it does see
// are consecutive, and so are the queries that see a key. A block therefore streams one range of tokens, and
// hides scores only in the steps at either end of it.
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
template <class H, int STEP>
struct Sight {
    int first_query, begin, end;
    int seen_by_all, earliest[H::M]; // the earliest key of the last query, and of the lane's own

    template <class Op>
    DEVICE Sight(const Op &op, const H &head) {
        Bounds bounds(op, head.start);
        first_query = (head.tiles - 1 - head.rank) * RESIDENT; // the longest work starts first
        begin = bounds.earliest_key(first_query) / STEP * STEP;
        end = min(op.T, first_query + RESIDENT);
        seen_by_all = bounds.earliest_key(end - 1);
        UNROLLED(m, H::M) earliest[m] = bounds.earliest_key(first_query + H::row(m));
    }

    template <int N>
    DEVICE void hide_others(Run (&scores)[N][H::M], int key) const {
        using Core = typename H::Core;
        if (key < seen_by_all) hide<Core, Side::Before>(scores, [&](int m) { return earliest[m] - key; });
        if (key + STEP > first_query)
            hide<Core, Side::From>(scores, [&](int m) { return first_query + H::row(m) + 1 - key; });
    }
};

// The queries that see a Head's resident keys: [first_key, end) between them.
template <class H, int STEP>
struct Audience {
    int first_key, end;
    int seeing_all, ends[H::M]; // the end of the first key's queries, and of the lane's own keys'

    DEVICE Audience(const AttentionBackward &op, const H &head) {
        Bounds bounds(op, head.start);
        first_key = head.rank * RESIDENT;
        end = bounds.end_of_queries(first_key + RESIDENT - 1);
        seeing_all = bounds.end_of_queries(first_key);
        UNROLLED(m, H::M) ends[m] = bounds.end_of_queries(first_key + H::row(m));
    }

    template <int N>
    DEVICE void hide_others(Run (&scores)[N][H::M], int query) const {
        using Core = typename H::Core;
        if (query < first_key + RESIDENT)
            hide<Core, Side::Before>(scores, [&](int m) { return first_key + H::row(m) - query; });
        if (query + STEP > seeing_all) hide<Core, Side::From>(scores, [&](int m) { return ends[m] - query; });
    }
};

} // namespace gpu
