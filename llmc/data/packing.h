// Records, packed into rows. A record's length leaves out its last token, which is only a target.
#pragma once

#include <stdio.h>

#include "../formats/shards.h"

typedef struct {
    int64_t first; // among the tokens of the shards
    int length, targets;
} Record;

typedef struct {
    Record *records; // from the longest to the shortest
    int *longer;     // (T + 1) how many take more than so many token positions
    int *slots;      // the records of each row in turn
    int *starts;     // (rows + 1) of each row, in slots
    int rows;
} Packing;

// Reads all the shards. Exits if a record does not fit in T token positions, or has an id of V or more. Those
// that take more than `shared` have a row to themselves, unless that is 0.
Packing packing_of(Shards *shards, int T, int shared, int V);
void packing_free(Packing *packing);
// The rows that packing_of would give. Each line is a number of token positions, and how many records take
// it.
int packing_count_rows(FILE *lines, int T, int shared);

// Records of one length trade slots as `key` says, so that each epoch has other rows. With NULL, none do.
Record packed_record(const Packing *packing, int slot, const uint64_t *key);
