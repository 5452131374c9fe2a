#include "nf4.h"

#include <math.h>
#include <string.h>

// A code is the number of midpoints between levels that a value is above. These loops become vector code.
static float encode_block(uint8_t *codes, const float *values) {
    static const float levels[] = NF4_LEVELS;
    int32_t bits[NF4_BLOCK], largest = 0, above[NF4_BLOCK] = {0};
    memcpy(bits, values, sizeof bits);
    for (int i = 0; i < NF4_BLOCK; i++)
        largest = (bits[i] & INT32_MAX) > largest ? bits[i] & INT32_MAX : largest;
    float scale;
    memcpy(&scale, &largest, sizeof scale);
    float inverse = 1 / fmaxf(scale, 1e-38f);
    for (int i = 0; i < NF4_BLOCK; i++)
        for (int level = 0; level < 15; level++)
            above[i] += values[i] * inverse > (levels[level] + levels[level + 1]) / 2;
    for (size_t i = 0; i < NF4_BLOCK / 2; i++) codes[i] = (uint8_t)(above[2 * i] << 4 | above[2 * i + 1]);
    return scale;
}

void nf4_encode(uint8_t *codes, float *scales, const float *values, size_t count) {
    for (size_t first = 0; first < count; first += NF4_BLOCK) {
        size_t length = count - first < NF4_BLOCK ? count - first : NF4_BLOCK;
        float block[NF4_BLOCK] = {0};
        uint8_t coded[NF4_BLOCK / 2];
        memcpy(block, values + first, length * sizeof *block);
        scales[first / NF4_BLOCK] = encode_block(coded, block);
        memcpy(codes + first / 2, coded, nf4_code_bytes(length));
    }
}
