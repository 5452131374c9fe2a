#include "loader.h"

#include <glob.h>
#include <stdlib.h>

#include "../fail.h"

static const char remedy[] =
    "Make shards with: llmhip prepare TEXT -o DIR, or python dev/data/tinyshakespeare.py";

static int batch_tokens(const Loader *loader) { return loader->settings.B * loader->settings.T; }
static int batches_in(const Loader *loader, const Shard *shard) {
    return (shard->tokens - 1) / batch_tokens(loader);
}
static const Shard *current_shard(const Loader *loader) {
    return &loader->shards[loader->shard_order[loader->shard_position]];
}

static Shard read_header(const char *path) {
    InputFile file = input_open(path, MAGIC_SHARD, remedy);
    input_close(&file);
    if (file.header[1] != 1)
        fail(EXIT_BAD_INPUT, "%s: is a shard of version %d; only 1 can be read. %s", path, file.header[1],
             remedy);
    if (file.payload_bytes != 2LL * file.header[2])
        fail(EXIT_BAD_INPUT,
             "%s: its header lists %d tokens, but it has %lld bytes for them. Copy or make it again.", path,
             file.header[2], (long long)file.payload_bytes);
    return (Shard){.path = format_text("%s", path), .tokens = file.header[2]};
}

static Loader start(Shard *shards, int count, LoaderSettings settings) {
    Loader loader = {.settings = settings, .shards = shards, .shard_count = count, .slice = settings.B};
    const Shard *longest = shards;
    for (int i = 0; i < count; i++) {
        loader.tokens += shards[i].tokens;
        if (shards[i].tokens > longest->tokens) longest = &shards[i];
    }
    size_t needed = (size_t)batch_tokens(&loader) + 1;
    if ((size_t)longest->tokens < needed)
        fail(EXIT_BAD_INPUT, "%s: holds %d tokens, but one batch needs %zu (-b %d -t %d). Lower -b or -t.",
             longest->path, longest->tokens, needed, settings.B, settings.T);
    loader.shard_order = host_allocate((size_t)count, sizeof(int));
    loader.batch_order = host_allocate((size_t)batches_in(&loader, longest), sizeof(int));
    loader.stored = host_allocate(needed, sizeof *loader.stored);
    loader.batch = host_allocate(needed, sizeof *loader.batch);
    loader_rewind(&loader);
    return loader;
}

Loader loader_open(const char *flag, const char *pattern, LoaderSettings settings) {
    glob_t matches;
    // With no match the pattern stands for itself: a name with brackets works, and a missing one is reported.
    if (glob(pattern, GLOB_NOCHECK, NULL, &matches) != 0)
        fail(EXIT_BAD_INPUT, "%s %s: cannot be listed. %s", flag, pattern, remedy);
    int count = (int)matches.gl_pathc;
    Shard *shards = host_allocate(matches.gl_pathc, sizeof *shards);
    for (int i = 0; i < count; i++) shards[i] = read_header(matches.gl_pathv[i]);
    globfree(&matches);
    return start(shards, count, settings);
}

Loader loader_of_text(const unsigned char *text, int length, LoaderSettings settings) {
    Shard *shard = host_allocate(1, sizeof *shard);
    *shard = (Shard){.path = format_text("the built-in text"), .text = text, .tokens = length};
    return start(shard, 1, settings);
}

static void fill_identity(int *order, int count) {
    for (int i = 0; i < count; i++) order[i] = i;
}

static void enter_shard(Loader *loader, int position) {
    bool shuffled = loader->settings.shuffled;
    if (position == 0 && shuffled) shuffle(&loader->generator, loader->shard_order, loader->shard_count);
    loader->shard_position = position;
    const Shard *shard = current_shard(loader);
    loader->batch_count = batches_in(loader, shard);
    loader->batch_position = 0;
    fill_identity(loader->batch_order, loader->batch_count);
    if (shuffled) shuffle(&loader->generator, loader->batch_order, loader->batch_count);
    input_close(&loader->file);
    if (!shard->text) loader->file = input_open(shard->path, MAGIC_SHARD, remedy);
}

void loader_rewind(Loader *loader) {
    loader->generator = mersenne_seed(loader->settings.seed);
    fill_identity(loader->shard_order, loader->shard_count);
    enter_shard(loader, 0);
    loader->served = loader->settings.B;
}

void loader_prefetch(Loader *loader) {
    if (loader->served < loader->settings.B) return;
    while (loader->batch_position == loader->batch_count) // a short shard has no batches at all
        enter_shard(loader, (loader->shard_position + 1) % loader->shard_count);
    const Shard *shard = current_shard(loader);
    int count = batch_tokens(loader) + 1;
    int first = loader->batch_order[loader->batch_position++] * batch_tokens(loader);
    if (!shard->text) {
        input_seek(&loader->file, 2LL * first);
        input_read(&loader->file, loader->stored, (size_t)count * sizeof *loader->stored);
    }
    for (int i = 0; i < count; i++) {
        loader->batch[i] = shard->text ? shard->text[first + i] : loader->stored[i];
        if (loader->batch[i] >= loader->settings.V)
            fail(EXIT_BAD_INPUT,
                 "%s: the token at offset %d has id %d, but the model's vocabulary has only %d. Prepare the "
                 "data "
                 "with the model's own tokenizer.",
                 shard->path, first + i, loader->batch[i], loader->settings.V);
    }
    loader->served = 0;
}

const int32_t *loader_next(Loader *loader) {
    loader_prefetch(loader);
    loader->served += loader->slice;
    return loader->batch + (ptrdiff_t)(loader->served - loader->slice) * loader->settings.T;
}

void loader_close(Loader *loader) {
    input_close(&loader->file);
    for (int i = 0; i < loader->shard_count; i++) free(loader->shards[i].path);
    free(loader->shards);
    free(loader->shard_order);
    free(loader->batch_order);
    free(loader->stored);
    free(loader->batch);
}
