// Records of two texts, with a score or with hard negatives, and the batches that they make.
#pragma once

#include "../formats/shards.h"
#include "texts.h"

typedef struct {
    Texts texts; // each record's in turn
    int records, width;
    float *scores; // or NULL
} PairBatch;

typedef struct {
    int64_t *starts;     // (records * width + 1) of each text, among the tokens of the shards
    float *scores;       // (records) or NULL
    int records, width;  // the second counts a record's texts
    int longest;         // text
    int64_t most_tokens; // that a batch can have
    PairBatch batch;
} Pairs;

// For batches of B records. Reads all the shards, and exits at a text of over T tokens or an id of V or more.
Pairs pairs_of(Shards *shards, int B, int T, int V);
void pairs_free(Pairs *pairs);

// Fills `batch` from index `first` on, in the order that `key` gives the records. With NULL, that is their
// own.
void pairs_read(Pairs *pairs, Shards *shards, int first, int records, int V, const uint64_t *key);
