// A set of token shards: llm.c's files of 16 or 32 bits, nanoGPT's, ours of records, or text in memory.
//
// A shard of records has 32-bit ids, with SCORED set in those that are targets, and then each record's
// length.
#pragma once

#include "file.h"

enum { SCORED = INT32_MIN };

typedef struct {
    char *path;
    const unsigned char *text; // instead of a file: a byte a token
    int64_t first, tokens;     // `first` counts through the whole set
    int width;                 // of an id, in bytes
    int records;               // or 0
    bool headerless;
} Shard;

typedef struct {
    Shard *items;
    int count;               // 0 if there is no data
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
// Of its records, for free().
int32_t *shard_read_lengths(const Shard *shard);

// Of every shard's size and first tokens, 64 MiB in all: enough to tell data apart, and quick for any amount.
uint32_t shards_checksum(const Shards *shards);
