// A wave's state, laid out as the instructions that tinygrad compiles expect it.
#pragma once

#include <stdint.h>

// Scalar registers are numbered as operands are, so 128 to 248 hold the inline constants.
enum { VCC = 106, EXEC = 126, FIRST_CONSTANT = 128, PC = 256, SCRATCH_STRIDE = 259, SCALARS };
enum { VECTORS = 256, MOST_LANES = 64 };

typedef struct {
    _Alignas(128) uint32_t scalar[SCALARS];
    _Alignas(128) uint32_t vector[VECTORS * MOST_LANES]; // [register * lanes + lane]
    uint32_t accumulator[VECTORS * MOST_LANES];
    int lanes;
} Wave;

// An instruction of our own. `words` is its encoding, and the program counter is already past it.
typedef void Correction(Wave *wave, const uint32_t *words);

static inline uint64_t read_pair(const Wave *wave, int scalar) {
    return wave->scalar[scalar] | (uint64_t)wave->scalar[scalar + 1] << 32;
}

static inline void write_pair(Wave *wave, int scalar, uint64_t value) {
    wave->scalar[scalar] = (uint32_t)value;
    wave->scalar[scalar + 1] = (uint32_t)(value >> 32);
}
