#include "shards.h"

#include <glob.h>
#include <math.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "../base/checksum.h"
#include "../base/fail.h"

enum { ONE_TEXT_SLOT = 3, START_SLOT = 4, RECORDS_SLOT = 3, TEXTS_SLOT = 4, HAS_SCORES_SLOT = 5 };
enum { SAMPLED_BYTES = 64 << 20, MOST_CHECKSUMMED_BYTES = 1 << 30 };

static const char remedy[] =
    "Make shards with: llmhip prepare TEXT -o DIR, or python dev/data/tinyshakespeare.py. "
    "For nanoGPT's files, add --headerless.";

static InputFile open_file(const Shard *shard) {
    return (shard->headerless ? input_open_headerless : input_open)(shard->path, MAGIC_SHARD, remedy);
}

static bool lacks_header(const char *path) {
    InputFile file = input_open_headerless(path, MAGIC_SHARD, remedy);
    int32_t magic = 0;
    if (file.payload_bytes >= HEADER_BYTES) input_read(&file, &magic, sizeof magic);
    input_close(&file);
    return !is_magic(magic);
}

const char *shard_kind_name(ShardKind kind) {
    static const char *const names[] = {"plain text", "chats", "pairs with scores", "pairs without scores",
                                        "preferences"};
    return names[kind];
}

static void describe_records(Shard *shard, const int32_t *header) {
    bool is_chats = header[0] == MAGIC_RECORDS && !header[TEXTS_SLOT];
    shard->kind = is_chats                     ? SHARD_OF_CHATS
                  : header[0] == MAGIC_RECORDS ? SHARD_OF_PREFERENCES
                  : header[HAS_SCORES_SLOT]    ? SHARD_OF_SCORED_PAIRS
                                               : SHARD_OF_PAIRS;
    shard->records = header[RECORDS_SLOT], shard->texts = is_chats ? 1 : header[TEXTS_SLOT];
    int most_texts = shard->kind == SHARD_OF_PAIRS ? MOST_TEXTS_IN_RECORD : 2;
    if (!is_chats && (shard->texts < 2 || shard->texts > most_texts))
        fail(EXIT_BAD_INPUT,
             "%s: its header lists %d texts a record, which %s cannot have. Copy or make it again.",
             shard->path, shard->texts, shard_kind_name(shard->kind));
    if (shard->records < 1 || (int64_t)shard->records * shard->texts > shard->tokens)
        fail(EXIT_BAD_INPUT, "%s: its header lists %d records of %d tokens. Copy or make it again.",
             shard->path, shard->records, header[2]);
}

static int64_t scores_start(const Shard *shard) {
    return shard->width * (shard->tokens + (int64_t)shard->records * shard->texts);
}

static void require_same_kind(const Shard *shard, const Shard *first) {
    if (shard->kind != first->kind)
        fail(EXIT_BAD_INPUT, "%s: holds %s, but %s does not. Train on one kind at a time.", shard->path,
             shard_kind_name(shard->kind), first->path);
    if (shard->texts != first->texts)
        fail(EXIT_BAD_INPUT, "%s: has %d texts a record, but %s has %d. Prepare them together.", shard->path,
             shard->texts, first->path, first->texts);
    if (shard->start.exists != first->start.exists || shard->start.id != first->start.id)
        fail(EXIT_BAD_INPUT, "%s: has a different start token from %s. Prepare them together.", shard->path,
             first->path);
}

static void add_shard(Shards *shards, const char *path, bool allow_headerless) {
    Shard shard = {.path = format_text("%s", path),
                   .first = shards->tokens,
                   .headerless = allow_headerless && lacks_header(path)};
    InputFile file = open_file(&shard);
    input_close(&file);
    bool is_wide = file.header[0] == MAGIC_WIDE_SHARD;
    bool has_records = file.header[0] == MAGIC_RECORDS || file.header[0] == MAGIC_PAIRS;
    int version = is_wide ? 7 : 1;
    shard.bytes = file.payload_bytes;
    shard.width = is_wide || has_records ? 4 : 2;
    shard.tokens = shard.headerless ? file.payload_bytes / 2 : file.header[2];
    if (shard.headerless && file.payload_bytes % 2)
        fail(EXIT_BAD_INPUT,
             "%s: has an odd number of bytes, so it is not 16-bit tokens. Copy or make it again.", path);
    if (!shard.headerless && file.header[1] != version)
        fail(EXIT_BAD_INPUT, "%s: is a shard of version %d; only %d can be read. %s", path, file.header[1],
             version, remedy);
    if (has_records) describe_records(&shard, file.header);
    if (!has_records && file.header[ONE_TEXT_SLOT] == 1)
        shard.start = (StartToken){file.header[START_SLOT], file.header[START_SLOT + 1]};
    if (shards->count) require_same_kind(&shard, shards->items);
    int64_t scores = shard.kind == SHARD_OF_SCORED_PAIRS ? shard.records : 0;
    if (file.payload_bytes != scores_start(&shard) + scores * (int64_t)sizeof(float))
        fail(EXIT_BAD_INPUT,
             "%s: its header lists %d tokens, but it has %lld bytes for them. Copy or make it again.", path,
             file.header[2], (long long)file.payload_bytes);
    shards->items[shards->count++] = shard;
    shards->kind = shard.kind;
    shards->tokens += shard.tokens;
    shards->records += shard.records;
    shards->is_one_text &= has_records || file.header[ONE_TEXT_SLOT] == 1;
}

Shards shards_open(const char *flag, const char *pattern, bool allow_headerless) {
    glob_t matches;
    // With no match the pattern stands for itself: a name with brackets works, and a missing one is reported.
    if (glob(pattern, GLOB_NOCHECK, NULL, &matches) != 0)
        fail(EXIT_BAD_INPUT, "%s %s: cannot be listed. %s", flag, pattern, remedy);
    Shards shards = {.items = host_allocate(matches.gl_pathc, sizeof(Shard)), .is_one_text = true};
    for (size_t i = 0; i < matches.gl_pathc; i++) add_shard(&shards, matches.gl_pathv[i], allow_headerless);
    globfree(&matches);
    shards.held = open_file(shards.items);
    flock(fileno(shards.held.stream), LOCK_SH | LOCK_NB);
    return shards;
}

Shards shards_of_text(const unsigned char *text, int length) {
    Shard *shard = host_allocate(1, sizeof *shard);
    *shard = (Shard){.path = format_text("the built-in text"), .text = text, .tokens = length};
    return (Shards){.items = shard, .count = 1, .tokens = length, .is_one_text = true};
}

void shards_close(Shards *shards) {
    input_close(&shards->held);
    input_close(&shards->file);
    for (int i = 0; i < shards->count; i++) free(shards->items[i].path);
    free(shards->items);
}

static const Shard *shard_with(const Shards *shards, int64_t token) {
    int low = 0, high = shards->count - 1;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (shards->items[middle].first <= token)
            low = middle;
        else
            high = middle - 1;
    }
    return &shards->items[low];
}

static void read_stored(Shards *shards, const Shard *shard, int64_t offset, int count, uint32_t *ids) {
    if (shard->text) {
        for (int i = 0; i < count; i++) ids[i] = shard->text[offset + i];
        return;
    }
    if (shards->open != shard) {
        input_close(&shards->file);
        shards->file = open_file(shards->open = shard);
    }
    input_seek(&shards->file, shard->width * offset);
    input_read(&shards->file, ids, (size_t)count * (size_t)shard->width);
    if (shard->width == 2) widen_ids(ids, (size_t)count);
}

void shards_read(Shards *shards, int64_t first, int count, int V, int32_t *tokens) {
    enum { PIECE = 8192 };
    uint32_t ids[PIECE];
    for (int64_t next = first, end = first + count; next < end;) {
        const Shard *shard = shard_with(shards, next);
        int64_t offset = next - shard->first, left = shard->tokens - offset;
        int piece = (int)(end - next < PIECE ? end - next : PIECE);
        if (piece > left) piece = (int)left;
        read_stored(shards, shard, offset, piece, ids);
        for (int i = 0; i < piece; i++) {
            uint32_t id = marks_targets(shard->kind) ? ids[i] & ~(uint32_t)SCORED : ids[i];
            if (id >= (uint32_t)V)
                fail(EXIT_BAD_INPUT,
                     "%s: the token at offset %lld has id %u, but the model's vocabulary has only %d. "
                     "Prepare the data with the model's own tokenizer.",
                     shard->path, (long long)offset + i, id, V);
            tokens[next++ - first] = (int32_t)ids[i];
        }
    }
}

int32_t *shard_read_lengths(const Shard *shard) {
    int count = shard->records * shard->texts, least = marks_targets(shard->kind) ? 2 : 1;
    int32_t *lengths = host_allocate((size_t)count, sizeof *lengths);
    InputFile file = open_file(shard);
    input_seek(&file, shard->width * shard->tokens);
    input_read(&file, lengths, (size_t)count * sizeof *lengths);
    input_close(&file);
    int64_t total = 0;
    for (int i = 0; i < count; i++) total += lengths[i] >= least ? lengths[i] : shard->tokens + 1;
    if (total != shard->tokens)
        fail(EXIT_BAD_INPUT,
             "%s: is damaged: its records do not add up to its tokens. Copy or make it again.", shard->path);
    return lengths;
}

void shard_read_scores(const Shard *shard, float *scores) {
    InputFile file = open_file(shard);
    input_seek(&file, scores_start(shard));
    input_read(&file, scores, (size_t)shard->records * sizeof *scores);
    input_close(&file);
    for (int i = 0; i < shard->records; i++)
        if (!isfinite(scores[i]))
            fail(EXIT_BAD_INPUT, "%s: its record %d has the score %f. Make it again with llmhip prepare.",
                 shard->path, i + 1, scores[i]);
}

uint32_t shards_checksum(const Shards *shards) {
    uint32_t checksum = 0;
    for (const Shard *shard = shards->items; shard < shards->items + shards->count; shard++) {
        int64_t share = SAMPLED_BYTES / shards->count, marks[2] = {shard->tokens};
        if (!shard->text) {
            InputFile file = open_file(shard);
            marks[1] = input_checksum(&file, file.payload_bytes < share ? file.payload_bytes : share);
            input_close(&file);
        }
        checksum = checksum_add(checksum, marks, sizeof marks);
    }
    return checksum;
}

DeepChecksum shards_deep_checksum(const Shards *shards) {
    const Shard *end = shards->items + shards->count;
    int64_t bytes = 0;
    bool has_more = false;
    for (const Shard *shard = shards->items; shard < end; shard++) {
        bytes += shard->bytes;
        has_more |= shard->bytes > SAMPLED_BYTES / shards->count;
    }
    if (!has_more) return (DeepChecksum){NOTHING_DEEPER, 0};
    DeepChecksum deep = {bytes <= MOST_CHECKSUMMED_BYTES ? OF_CONTENTS : OF_TIMES, 0};
    for (const Shard *shard = shards->items; shard < end; shard++) {
        InputFile file = open_file(shard);
        struct stat status;
        if (deep.kind == OF_CONTENTS)
            deep.value =
                checksum_add(deep.value, &(uint32_t){input_checksum(&file, shard->bytes)}, sizeof(uint32_t));
        else if (fstat(fileno(file.stream), &status) == 0)
            deep.value = checksum_add(deep.value, &status.st_mtim, sizeof status.st_mtim);
        input_close(&file);
    }
    return deep;
}
