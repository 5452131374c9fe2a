#include "random.h"

#include <math.h>
#include <string.h>

Mersenne mersenne_seed(uint32_t seed) {
    Mersenne generator = {.words = {seed}, .next = MERSENNE_WORDS};
    for (uint32_t i = 1; i < MERSENNE_WORDS; i++) {
        uint32_t previous = generator.words[i - 1];
        generator.words[i] = 1812433253u * (previous ^ previous >> 30) + i;
    }
    return generator;
}

uint32_t mersenne_next(Mersenne *generator) {
    uint32_t *words = generator->words;
    if (generator->next == MERSENNE_WORDS) {
        for (int i = 0; i < MERSENNE_WORDS; i++) {
            uint32_t joined = (words[i] & 0x80000000u) | (words[(i + 1) % MERSENNE_WORDS] & 0x7fffffffu);
            words[i] = words[(i + 397) % MERSENNE_WORDS] ^ joined >> 1 ^ (-(joined & 1) & 0x9908b0dfu);
        }
        generator->next = 0;
    }
    uint32_t draw = words[generator->next++];
    draw ^= draw >> 11;
    draw ^= draw << 7 & 0x9d2c5680u;
    draw ^= draw << 15 & 0xefc60000u;
    return draw ^ draw >> 18;
}

enum { GROUP = 16 };

// Box-Muller in PyTorch's order: the first half of a group gives the radii, the second the angles.
static void normal_group(Mersenne *generator, float *group, float deviation) {
    for (int i = 0; i < GROUP; i++) group[i] = (float)(mersenne_next(generator) & 0xffffff) * 0x1p-24f;
    for (int i = 0; i < GROUP / 2; i++) {
        float radius = sqrtf(-2 * logf(1 - group[i] + 1e-12f));
        float angle = (float)(2 * M_PI * group[i + GROUP / 2]);
        group[i] = radius * cosf(angle) * deviation;
        group[i + GROUP / 2] = radius * sinf(angle) * deviation;
    }
}

void fill_normal(Mersenne *generator, float *values, size_t count, float deviation) {
    size_t whole = count / GROUP * GROUP;
    for (size_t i = 0; i < whole; i += GROUP) normal_group(generator, values + i, deviation);
    if (whole == count) return;
    // PyTorch draws for the odd values, then replaces the last 16 with a new group.
    for (size_t i = whole; i < count; i++) mersenne_next(generator);
    float group[GROUP];
    normal_group(generator, group, deviation);
    size_t last = count < GROUP ? count : GROUP;
    memcpy(values + count - last, group, last * sizeof *group);
}

void shuffle(Mersenne *generator, int *values, int count) {
    for (int i = count - 1; i > 0; i--) {
        uint32_t other = mersenne_next(generator) % (uint32_t)(i + 1);
        int value = values[i];
        values[i] = values[other];
        values[other] = value;
    }
}

// SplitMix64's output function.
static uint64_t scramble(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

// A Feistel network shuffles the numbers of so many bits, and is applied again to any that is too large.
uint64_t permute(uint64_t index, uint64_t count, uint64_t key) {
    int half = 2;
    while (count > 1ull << 2 * half) half++;
    uint64_t mask = (1ull << half) - 1;
    do {
        for (uint64_t round = 1; round <= 6; round++) {
            uint64_t high = index >> half, low = index & mask;
            index = low << half | ((high ^ scramble(scramble(key) + (round << 32) + low)) & mask);
        }
    } while (index >= count);
    return index;
}

float xorshift_uniform(uint64_t *state) {
    *state ^= *state >> 12;
    *state ^= *state << 25;
    *state ^= *state >> 27;
    return (float)(*state * 0x2545F4914F6CDD1Dull >> 40) * 0x1p-24f;
}
