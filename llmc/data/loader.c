#include "loader.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "../base/checksum.h"
#include "../base/fail.h"
#include "../ops.h"

static int batch_tokens(const Loader *loader) { return loader->settings.B * loader->settings.T; }
static int64_t step_rows(const Loader *loader) {
    return (int64_t)loader->settings.B * loader->settings.ranks * loader->settings.batches_per_step;
}

// Puts `count` inputs and their targets at `offset` in the batch.
static void read_tokens(Loader *loader, int64_t first, int count, int offset) {
    int32_t *inputs = loader->inputs + offset;
    shards_read(&loader->shards, first, count + 1, loader->settings.V, inputs);
    memcpy(loader->targets + offset, inputs + 1, (size_t)count * sizeof *inputs);
}

// ---- llm.c's order

static int64_t batches_in(const Loader *loader, const Shard *shard) {
    return (shard->tokens - 1) / batch_tokens(loader) / loader->settings.ranks;
}
static const Shard *current_shard(const Loader *loader, const Cursor *cursor) {
    return &loader->shards.items[cursor->shards.items[cursor->shards.position]];
}

static void allocate_cursor(Loader *loader) {
    const Shards *shards = &loader->shards;
    const LoaderSettings *settings = &loader->settings;
    const Shard *longest = shards->items;
    for (int i = 0; i < shards->count; i++)
        if (shards->items[i].tokens > longest->tokens) longest = &shards->items[i];
    int64_t most_batches = batches_in(loader, longest);
    if (most_batches < 1)
        fail(EXIT_BAD_INPUT,
             "%s: holds %lld tokens, but one batch%s needs %lld (-b %d -t %d). Lower -b or -t.",
             longest->path, (long long)longest->tokens, settings->ranks > 1 ? " for each rank" : "",
             (long long)batch_tokens(loader) * settings->ranks + 1, settings->B, settings->T);
    if (most_batches > INT_MAX)
        fail(EXIT_BAD_INPUT, "%s: holds more than %d batches. Raise -b or -t, or split it.", longest->path,
             INT_MAX);
    loader->cursor.shards = (Order){host_allocate((size_t)shards->count, sizeof(int)), shards->count, 0};
    loader->cursor.batches.items = host_allocate((size_t)most_batches, sizeof(int));
}

static void fill_identity(Order *order) {
    for (int i = 0; i < order->count; i++) order->items[i] = i;
}

static void enter_shard(Loader *loader, int position) {
    Cursor *cursor = &loader->cursor;
    bool shuffled = loader->settings.shuffled;
    if (position == 0 && shuffled) shuffle(&cursor->generator, cursor->shards.items, cursor->shards.count);
    cursor->shards.position = position;
    cursor->batches.count = (int)batches_in(loader, current_shard(loader, cursor));
    cursor->batches.position = 0;
    fill_identity(&cursor->batches);
    if (shuffled) shuffle(&cursor->generator, cursor->batches.items, cursor->batches.count);
}

// Returns its number in the current shard.
static int take_batch(Loader *loader) {
    Order *batches = &loader->cursor.batches;
    while (batches->position == batches->count) // a short shard has no batches at all
        enter_shard(loader, (loader->cursor.shards.position + 1) % loader->shards.count);
    return batches->items[batches->position++];
}

static void read_whole_batch(Loader *loader, int offset) {
    int64_t number = (int64_t)take_batch(loader) * loader->settings.ranks + loader->settings.rank;
    int64_t first = current_shard(loader, &loader->cursor)->first + number * batch_tokens(loader);
    read_tokens(loader, first, batch_tokens(loader), offset);
    loader->step_tokens = loader->step_targets = step_rows(loader) * loader->settings.T;
}

// ---- Rows of one text, or of records

static int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static int64_t count_rows(const Loader *loader) {
    if (loader->pairs.records) return loader->pairs.records;
    return loader->shards.records ? loader->packing.rows
                                  : divide_up(loader->shards.tokens - 1, loader->settings.T);
}

// What fills one of a step's sequences, of all ranks. Past the last row, nothing does.
typedef struct {
    int64_t number;
    uint64_t key; // of the epoch
} Row;

static uint64_t key_of_epoch(const Loader *loader, int64_t step) {
    return (uint64_t)(step / loader_steps_per_epoch(loader)) << 32 | loader->settings.seed;
}

static Row row_at(const Loader *loader, int64_t step, int64_t slot) {
    int64_t rows = count_rows(loader), steps = loader_steps_per_epoch(loader), in_epoch = step % steps;
    Row row = {in_epoch * step_rows(loader) + slot, key_of_epoch(loader, step)};
    if (loader->settings.shuffled) { // the empty ones come first, so that a step ends on text
        int64_t index = (step_rows(loader) - 1 - slot) * steps + in_epoch;
        row.number = index < rows ? (int64_t)permute((uint64_t)index, (uint64_t)rows, row.key) : rows;
    }
    return row;
}

// A row of text is one document, with every token scored. Past a row's last, there is an empty one.
static Record document_in(const Loader *loader, Row row, int index) {
    const Packing *packing = &loader->packing;
    if (row.number >= count_rows(loader)) return (Record){0};
    if (loader->shards.records) {
        int slot = packing->starts[row.number] + index;
        return slot < packing->starts[row.number + 1]
                   ? packed_record(packing, slot, loader->settings.shuffled ? &row.key : NULL)
                   : (Record){0};
    }
    int64_t T = loader->settings.T, first = row.number * T, left = loader->shards.tokens - 1 - first;
    int length = index ? 0 : (int)(left < T ? left : T);
    return (Record){first, length, length};
}

// The start token replaces the row's first input, which is a target in the row before, so every target stays.
// If a document starts next, it has that token already. The first input then moves to the end of the row,
// as a document of its own.
static void open_with_start_token(Loader *loader, int offset, int count) {
    int32_t *inputs = loader->inputs + offset, *targets = loader->targets + offset;
    int32_t start = loader->shards.items->start.id, first = inputs[0];
    if (targets[0] != start) {
        inputs[0] = start;
        return;
    }
    int last = count - 1;
    memmove(inputs, inputs + 1, (size_t)last * sizeof *inputs);
    memmove(targets, targets + 1, (size_t)last * sizeof *targets);
    inputs[last] = first, targets[last] = start, loader->positions[offset + last] = 0;
}

// What is left of the row is documents of one token, which cost attention nothing.
static void read_row(Loader *loader, Row row, int offset) {
    int end = offset + loader->settings.T;
    Record document;
    for (int index = 0; (document = document_in(loader, row, index)).length; index++) {
        read_tokens(loader, document.first, document.length, offset);
        for (int position = 0; position < document.length; position++, offset++) {
            int32_t target = loader->targets[offset];
            loader->inputs[offset] &= ~SCORED;
            loader->targets[offset] =
                !loader->shards.records || target & SCORED ? target & ~SCORED : NO_TARGET;
            loader->positions[offset] = position;
        }
        if (loader->shards.items->start.exists)
            open_with_start_token(loader, offset - document.length, document.length);
    }
    for (; offset < end; offset++)
        loader->inputs[offset] = loader->positions[offset] = 0, loader->targets[offset] = NO_TARGET;
}

static void count_step(Loader *loader, int64_t step) {
    loader->step_tokens = loader->step_targets = 0;
    for (int64_t slot = 0; slot < step_rows(loader); slot++) {
        Row row = row_at(loader, step, slot);
        Record document;
        for (int index = 0; (document = document_in(loader, row, index)).length; index++)
            loader->step_tokens += document.length, loader->step_targets += document.targets;
    }
}

static void read_rows(Loader *loader, int offset) {
    const LoaderSettings *settings = &loader->settings;
    int64_t step = loader->batches_read / settings->batches_per_step;
    int64_t batch = loader->batches_read++ % settings->batches_per_step;
    if (batch == 0) count_step(loader, step);
    for (int b = 0; b < settings->B; b++)
        read_row(loader, row_at(loader, step, (batch * settings->ranks + settings->rank) * settings->B + b),
                 offset + b * settings->T);
}

// ---- Pairs

static int64_t current_step(const Loader *loader) {
    return loader->batches_read / loader->settings.batches_per_step - 1;
}

static int first_pair(const Loader *loader) {
    return (int)(current_step(loader) % loader_steps_per_epoch(loader) * step_rows(loader));
}

int loader_begin_pairs(Loader *loader) {
    const LoaderSettings *settings = &loader->settings;
    loader->batches_read += settings->batches_per_step, loader->step_tokens = 0;
    return min(settings->batches_per_step,
               (int)divide_up(loader->pairs.records - first_pair(loader), settings->B));
}

const PairBatch *loader_pairs(Loader *loader, int batch) {
    const LoaderSettings *settings = &loader->settings;
    Pairs *pairs = &loader->pairs;
    int first = first_pair(loader) + batch * settings->B;
    uint64_t key = key_of_epoch(loader, current_step(loader));
    pairs_read(pairs, &loader->shards, first, min(settings->B, pairs->records - first), settings->V,
               settings->shuffled ? &key : NULL);
    loader->step_tokens += pairs->batch.texts.starts[pairs->batch.texts.count];
    return &pairs->batch;
}

int *loader_pair_numbers(const Loader *loader, int *count) {
    int first = first_pair(loader), all = loader->pairs.records;
    *count = step_rows(loader) < all - first ? (int)step_rows(loader) : all - first;
    int *numbers = host_allocate((size_t)*count, sizeof *numbers);
    uint64_t key = key_of_epoch(loader, current_step(loader));
    for (int i = 0, index = first; i < *count; i++, index++)
        numbers[i] = loader->settings.shuffled ? (int)permute((uint64_t)index, (uint64_t)all, key) : index;
    return numbers;
}

uint32_t loader_pairs_checksum(const Loader *loader) {
    const Pairs *pairs = &loader->pairs;
    return checksum_add(shards_checksum(&loader->shards), pairs->starts,
                        (size_t)pairs->records * (size_t)pairs->width * sizeof *pairs->starts);
}

// ---- Any

static void free_batch(Loader *loader) {
    free(loader->inputs);
    free(loader->targets);
    free(loader->positions);
}

void loader_set_slice(Loader *loader, int slice) {
    if (loader->pairs.records) return;
    int T = loader->settings.T, count = max(slice, loader->settings.B) * T;
    free_batch(loader);
    loader->slice = slice;
    loader->inputs = host_allocate((size_t)count + 1, sizeof *loader->inputs);
    loader->targets = host_allocate((size_t)count, sizeof *loader->targets);
    loader->positions = host_allocate((size_t)count, sizeof *loader->positions);
    for (int i = 0; i < count; i++) loader->positions[i] = i % T;
}

Loader loader_open(Shards shards, LoaderSettings settings) {
    Loader loader = {.settings = settings, .shards = shards};
    if (!shards.is_one_text)
        allocate_cursor(&loader);
    else if (holds_pairs(shards.kind))
        loader.pairs = pairs_of(&loader.shards, settings.B, settings.T, settings.V);
    else if (shards.records)
        loader.packing = packing_of(&loader.shards, settings.T, settings.pack, settings.V);
    else if (shards.tokens < 2)
        fail(EXIT_BAD_INPUT, "%s: holds no token to predict. Prepare more text.", shards.items->path);
    if ((uint32_t)shards.items->start.id >= (uint32_t)settings.V)
        fail(EXIT_BAD_INPUT,
             "%s: its start token has id %d, but the model's vocabulary has only %d. Prepare the data with "
             "the model's own tokenizer.",
             shards.items->path, shards.items->start.id, settings.V);
    loader_set_slice(&loader, settings.B);
    loader_rewind(&loader);
    return loader;
}

void loader_close(Loader *loader) {
    shards_close(&loader->shards);
    packing_free(&loader->packing);
    pairs_free(&loader->pairs);
    free(loader->cursor.shards.items);
    free(loader->cursor.batches.items);
    free_batch(loader);
}

void loader_rewind(Loader *loader) {
    loader->batches_read = 0;
    loader->served = loader->settings.B;
    if (loader->shards.is_one_text) return;
    loader->cursor.generator = mersenne_seed(loader->settings.seed + (uint32_t)loader->settings.rank);
    fill_identity(&loader->cursor.shards);
    enter_shard(loader, 0);
}

int64_t loader_steps_per_epoch(const Loader *loader) {
    return loader->shards.is_one_text ? divide_up(count_rows(loader), step_rows(loader))
                                      : loader->shards.tokens / loader->settings.T / step_rows(loader);
}

static void read_batch(Loader *loader, int offset) {
    (loader->shards.is_one_text ? read_rows : read_whole_batch)(loader, offset);
}

void loader_prefetch(Loader *loader) {
    if (loader->pairs.records || loader->served < loader->settings.B) return;
    read_batch(loader, 0);
    loader->served = 0;
}

Batch loader_next(Loader *loader, int64_t left) {
    int B = loader->settings.B, T = loader->settings.T, sequences = loader->slice;
    if (sequences > B) sequences = B * (int)divide_up(left / B, divide_up(left, sequences));
    loader_prefetch(loader);
    for (int read = B; read < sequences; read += B) read_batch(loader, read * T);
    ptrdiff_t first = (ptrdiff_t)loader->served * T;
    loader->served += sequences;
    return (Batch){loader->inputs + first, loader->targets + first, loader->positions + first, sequences, T};
}

// ---- Resuming

Cursor loader_cursor(const Loader *loader) {
    Cursor cursor = loader->cursor;
    if (cursor.shards.count) cursor.batches.position -= loader->served == 0; // prefetched, but not used
    return cursor;
}

static void copy_order(Order *to, const Order *from) {
    *to = (Order){memcpy(to->items, from->items, (size_t)from->count * sizeof(int)), from->count,
                  from->position};
}

bool loader_resume(Loader *loader, const Cursor *cursor) {
    if (loader->shards.is_one_text || cursor->shards.count != loader->shards.count ||
        cursor->batches.count != batches_in(loader, current_shard(loader, cursor)))
        return false;
    loader->cursor.generator = cursor->generator;
    copy_order(&loader->cursor.shards, &cursor->shards);
    copy_order(&loader->cursor.batches, &cursor->batches);
    return true;
}

void loader_skip(Loader *loader, int64_t tokens) {
    int64_t batches = tokens / loader->settings.T / loader->settings.B / loader->settings.ranks;
    loader->batches_read = batches - batches % loader->settings.batches_per_step;
    while (!loader->shards.is_one_text && batches-- > 0) take_batch(loader);
}
