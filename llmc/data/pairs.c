#include "pairs.h"

#include <limits.h>
#include <stdlib.h>

#include "../base/fail.h"
#include "../base/random.h"
#include "../model/model.h"

static void index_texts(Pairs *pairs, const Shards *shards, int T) {
    const Shard *with_longest = shards->items;
    int64_t *start = pairs->starts, record = 0;
    for (const Shard *shard = shards->items; shard < shards->items + shards->count; shard++) {
        int32_t *lengths = shard_read_lengths(shard);
        for (int i = 0; i < shard->records * pairs->width; i++, start++) {
            start[1] = start[0] + lengths[i];
            if (lengths[i] > pairs->longest) pairs->longest = lengths[i], with_longest = shard;
        }
        free(lengths);
        if (pairs->scores) shard_read_scores(shard, pairs->scores + record);
        record += shard->records;
    }
    if (pairs->longest > T)
        fail(EXIT_BAD_INPUT,
             "%s: has a text of %d tokens, and the trainer does not truncate texts. Raise -t from %d to %d, "
             "or prepare "
             "shorter ones.",
             with_longest->path, pairs->longest, T, pairs->longest);
}

// Now, and not hours into the run.
static void check_ids(Shards *shards, int V) {
    enum { PIECE = 1 << 16 };
    int32_t *ids = host_allocate(PIECE, sizeof *ids);
    for (int64_t done = 0; done < shards->tokens; done += PIECE)
        shards_read(shards, done, (int)(shards->tokens - done < PIECE ? shards->tokens - done : PIECE), V,
                    ids);
    free(ids);
}

static const int64_t *starts_of(const Pairs *pairs, int record) {
    return pairs->starts + (ptrdiff_t)record * pairs->width;
}

static int descending(const void *left, const void *right) {
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a < b) - (a > b);
}

static int64_t tokens_of_longest(const Pairs *pairs, int count) {
    int64_t *sizes = host_allocate((size_t)pairs->records, sizeof *sizes), total = 0;
    for (int i = 0; i < pairs->records; i++) sizes[i] = *starts_of(pairs, i + 1) - *starts_of(pairs, i);
    qsort(sizes, (size_t)pairs->records, sizeof *sizes, descending);
    for (int i = 0; i < count; i++) total += sizes[i];
    free(sizes);
    return total;
}

Pairs pairs_of(Shards *shards, int B, int T, int V) {
    if (shards->records >= INT_MAX)
        fail(EXIT_BAD_INPUT,
             "%s: brings the shards to over %d records, which is the limit. Train on fewer shards.",
             shards->items->path, INT_MAX - 1);
    bool is_scored = shards->kind == SHARD_OF_SCORED_PAIRS;
    Pairs pairs = {.records = (int)shards->records, .width = shards->items->texts};
    pairs.starts = host_allocate((size_t)pairs.records * (size_t)pairs.width + 1, sizeof *pairs.starts);
    pairs.scores = is_scored ? host_allocate((size_t)pairs.records, sizeof *pairs.scores) : NULL;
    index_texts(&pairs, shards, T);
    check_ids(shards, V);

    B = min(B, pairs.records);
    pairs.most_tokens = tokens_of_longest(&pairs, B);
    pairs.batch = (PairBatch){.texts = texts_allocate(B * pairs.width, pairs.most_tokens),
                              .width = pairs.width,
                              .scores = is_scored ? host_allocate((size_t)B, sizeof(float)) : NULL};
    return pairs;
}

void pairs_free(Pairs *pairs) {
    free(pairs->starts);
    free(pairs->scores);
    free(pairs->batch.scores);
    texts_free(&pairs->batch.texts);
}

void pairs_read(Pairs *pairs, Shards *shards, int first, int records, int V, const uint64_t *key) {
    PairBatch *batch = &pairs->batch;
    batch->records = records, batch->texts.count = 0;
    for (int i = 0; i < records; i++) {
        int place = first + i,
            record = key ? (int)permute((uint64_t)place, (uint64_t)pairs->records, *key) : place;
        const int64_t *starts = starts_of(pairs, record);
        int32_t *tokens = text_tokens(&batch->texts, batch->texts.count);
        shards_read(shards, starts[0], (int)(starts[pairs->width] - starts[0]), V, tokens);
        for (int text = 0; text < pairs->width; text++)
            texts_add(&batch->texts, (int)(starts[text + 1] - starts[text]));
        if (pairs->scores) batch->scores[i] = pairs->scores[record];
    }
}
