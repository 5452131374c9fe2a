#include "precision.h"

#include <string.h>

enum { STRETCH = 256 }; // of values that go through a copy, so that the loops over them become vector code

static size_t stretch_of(size_t left) { return left < STRETCH ? left : STRETCH; }

// Rounds to nearest, ties to even. Rounding a NaN could carry it over into zero.
static uint16_t to_bf16(int32_t bits) {
    bool is_nan = (bits & INT32_MAX) > 0x7f800000;
    int32_t rounded = (int32_t)((uint32_t)bits + 0x7fff + ((uint32_t)bits >> 16 & 1));
    return (uint16_t)((is_nan ? 0x7fc00000 : rounded) >> 16);
}

void narrow_from_fp32(Precision precision, void *values, size_t count) {
    if (precision == PRECISION_FP32) return;
    for (size_t first = 0; first < count; first += STRETCH) {
        int32_t wide[STRETCH];
        size_t length = stretch_of(count - first);
        memcpy(wide, (char *)values + 4 * first, 4 * length);
        for (size_t i = 0; i < length; i++)
            memcpy((char *)values + 2 * (first + i), &(uint16_t){to_bf16(wide[i])}, 2);
    }
}

void widen_to_fp32(Precision precision, void *values, size_t count) {
    if (precision == PRECISION_FP32) return;
    for (size_t first = count, length; first > 0;) {
        uint16_t halves[STRETCH];
        length = stretch_of(first), first -= length;
        memcpy(halves, (char *)values + 2 * first, 2 * length);
        for (size_t i = 0; i < length; i++)
            memcpy((char *)values + 4 * (first + i), &(uint32_t){(uint32_t)halves[i] << 16}, 4);
    }
}
