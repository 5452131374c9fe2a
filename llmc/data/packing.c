#include "packing.h"

#include <limits.h>
#include <stdlib.h>

#include "../base/fail.h"
#include "../base/parse.h"
#include "../base/random.h"

static int *allocate_ints(int64_t count) { return host_allocate((size_t)count, sizeof(int)); }

static Record *read_records(Shards *shards, int T, int V) {
    Record *records = host_allocate((size_t)shards->records, sizeof *records), *next = records;
    int32_t *tokens = host_allocate((size_t)T + 1, sizeof *tokens);
    const Shard *with_longest = NULL;
    int longest = T;
    for (const Shard *shard = shards->items; shard < shards->items + shards->count; shard++) {
        int32_t *lengths = shard_read_lengths(shard);
        for (int64_t i = 0, first = shard->first; i < shard->records; first += lengths[i++], next++) {
            *next = (Record){first, lengths[i] - 1, 0};
            if (next->length > longest) longest = next->length, with_longest = shard;
            if (with_longest) continue;
            shards_read(shards, first, lengths[i], V, tokens);
            for (int at = 1; at < lengths[i]; at++) next->targets += (tokens[at] & SCORED) != 0;
            if (!next->targets)
                fail(EXIT_BAD_INPUT,
                     "%s: its record %lld has no token to score. Make it again with llmhip prepare.",
                     shard->path, (long long)i + 1);
        }
        free(lengths);
    }
    free(tokens);
    if (with_longest)
        fail(EXIT_BAD_INPUT,
             "%s: has a record of %d tokens, and a record is never cut. Raise -t from %d to %d, or prepare "
             "shorter ones.",
             with_longest->path, longest + 1, T, longest);
    return records;
}

static int longest_first(const void *left, const void *right) {
    const Record *a = left, *b = right;
    return a->length != b->length ? b->length - a->length : (a->first > b->first) - (a->first < b->first);
}

// Best fit, decreasing: each record goes to the row with the least room that holds it. For those of one
// length, that is one walk up the lists of rows by their room. Returns each record's row.
// `longer` comes with the number of records of each length, from 1, and is summed here.
static int *choose_rows(Packing *packing, int longest, int shared) {
    int T = shared && shared < longest ? shared : longest;
    for (int length = longest; length-- > 0;) packing->longer[length] += packing->longer[length + 1];
    int count = packing->longer[0];
    int *row_of = allocate_ints(count), *next = allocate_ints(count + 1),
        *with_room = allocate_ints((int64_t)T + 1); // count from 1
    for (int length = longest, record = 0; length > 0; length--) {
        int end = packing->longer[length - 1];
        for (; length > T && record < end; record++) row_of[record] = packing->rows++;
        for (int room = length; record < end;) {
            while (room < T && !with_room[room]) room++;
            int row = room < T ? with_room[room] : ++packing->rows, left = room;
            with_room[room] = next[row];
            for (; record < end && left >= length; left -= length) row_of[record++] = row - 1;
            next[row] = with_room[left], with_room[left] = row;
        }
    }
    free(next);
    free(with_room);
    return row_of;
}

Packing packing_of(Shards *shards, int T, int shared, int V) {
    if (shards->records >= INT_MAX - 1)
        fail(EXIT_BAD_INPUT,
             "%s: brings the shards to over %d records, which is the limit. Train on fewer shards.",
             shards->items->path, INT_MAX - 2);
    int count = (int)shards->records;
    Packing packing = {read_records(shards, T, V), allocate_ints(T + 1), .slots = allocate_ints(count)};
    qsort(packing.records, (size_t)count, sizeof(Record), longest_first);
    for (int i = 0; i < count; i++) packing.longer[packing.records[i].length - 1]++;

    int *row_of = choose_rows(&packing, T, shared),
        *starts = packing.starts = allocate_ints(packing.rows + 2);
    for (int i = 0; i < count; i++) starts[row_of[i] + 2]++;
    for (int row = 0; row < packing.rows; row++) starts[row + 2] += starts[row + 1];
    for (int i = 0; i < count; i++) packing.slots[starts[row_of[i] + 1]++] = i;
    free(row_of);
    return packing;
}

int packing_count_rows(FILE *lines, int T, int shared) {
    Packing packing = {.longer = allocate_ints((int64_t)T + 1)};
    int left = INT_MAX - 2;
    for (char length[16], count[16]; fscanf(lines, "%15s", length) == 1;) {
        int more = parse_integer("a count of", fscanf(lines, "%15s", count) == 1 ? count : "", 0, left);
        packing.longer[parse_integer("a length of", length, 1, T) - 1] += more, left -= more;
    }
    free(choose_rows(&packing, T, shared));
    packing_free(&packing);
    return packing.rows;
}

void packing_free(Packing *packing) {
    free(packing->records);
    free(packing->longer);
    free(packing->slots);
    free(packing->starts);
}

Record packed_record(const Packing *packing, int slot, const uint64_t *key) {
    int index = packing->slots[slot], length = packing->records[index].length;
    int first = packing->longer[length], count = packing->longer[length - 1] - first;
    if (key)
        index = first + (int)permute((uint64_t)(index - first), (uint64_t)count, ~*key + (uint64_t)length);
    return packing->records[index];
}
