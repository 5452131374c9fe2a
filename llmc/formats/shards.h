// A set of token shards: llm.c's files of 16 or 32 bits, nanoGPT's, ours of records, or text in memory.
//
// A shard of records has 32-bit ids, then each text's length, and then any scores. A chat is a record of one
// text, with SCORED set in the ids that are targets. A preference has two such texts: the chosen, then the
// rejected. A pair has two, and then any hard negatives.
#pragma once

#include "file.h"
#include "start_token.h"

enum { SCORED = INT32_MIN, MOST_TEXTS_IN_RECORD = 64 };

typedef enum {
    SHARD_OF_TEXT,
    SHARD_OF_CHATS,
    SHARD_OF_SCORED_PAIRS,
    SHARD_OF_PAIRS,
    SHARD_OF_PREFERENCES
} ShardKind;

static inline bool holds_pairs(ShardKind kind) { return kind >= SHARD_OF_SCORED_PAIRS; }
static inline bool marks_targets(ShardKind kind) {
    return kind == SHARD_OF_CHATS || kind == SHARD_OF_PREFERENCES;
}
const char *shard_kind_name(ShardKind kind);

typedef struct {
    char *path;
    const unsigned char *text; // instead of a file: a byte a token
    int64_t first, tokens;     // `first` counts through the whole set
    int64_t bytes;             // after any header
    int width;                 // of an id, in bytes
    ShardKind kind;
    int records, texts; // or 0; the second counts those of a record
    StartToken start;   // of the rows of one text
    bool headerless;
} Shard;

typedef struct {
    Shard *items;
    int count; // 0 if there is no data
    ShardKind kind;
    int64_t tokens, records; // in all
    bool is_one_text;        // their headers ask for every token to be read, as `llmhip prepare` has them do

    const Shard *open;
    InputFile file;
    InputFile held; // the first, locked so that `llmhip prepare` will not replace the set
} Shards;

// Checks every header. `flag` is the one that gave the pattern.
Shards shards_open(const char *flag, const char *pattern, bool allow_headerless);
Shards shards_of_text(const unsigned char *text, int length);
void shards_close(Shards *shards);

// Reads on across the ends of shards, and leaves SCORED set. Exits at an id of V or more.
void shards_read(Shards *shards, int64_t first, int count, int V, int32_t *tokens);
// Of its records' texts, for free().
int32_t *shard_read_lengths(const Shard *shard);
void shard_read_scores(const Shard *shard, float *scores);

// Of every shard's size and first tokens, 64 MiB in all: enough to tell data apart, and quick for any amount.
uint32_t shards_checksum(const Shards *shards);

// What tells of a change deeper in the shards than that reaches. Up to 1 GiB, it is a checksum of all their
// bytes. More would take long to read, so there it is one of the times at which they were last written.
typedef struct {
    enum { NOTHING_DEEPER, OF_CONTENTS, OF_TIMES } kind;
    uint32_t value;
} DeepChecksum;

DeepChecksum shards_deep_checksum(const Shards *shards);
