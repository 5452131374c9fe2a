// Random numbers. Where llm.c draws any, these are its generators, so that a seed gives its weights, its data
// order and its samples.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { MERSENNE_WORDS = 624 };

typedef struct {
    uint32_t words[MERSENNE_WORDS];
    int next;
} Mersenne;

Mersenne mersenne_seed(uint32_t seed);
uint32_t mersenne_next(Mersenne *generator);
void fill_normal(Mersenne *generator, float *values, size_t count, float deviation);
void shuffle(Mersenne *generator, int *values, int count);

// Where a shuffle of 0 to count - 1 puts `index`, worked out with no list. Each key gives another shuffle.
uint64_t permute(uint64_t index, uint64_t count, uint64_t key);

// Uniform in [0, 1), by xorshift64*. The state must not be 0.
float xorshift_uniform(uint64_t *state);
