#include "precision.h"

#include <math.h>
#include <string.h>

// Rounds to nearest, ties to even.
static uint16_t to_bf16(float value) {
    if (isnan(value)) return 0x7fc0; // rounding could carry a NaN over into zero
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

void narrow_from_fp32(Precision precision, void *values, size_t count) {
    if (precision == PRECISION_FP32) return;
    for (size_t i = 0; i < count; i++) {
        uint16_t half = to_bf16(((const float *)values)[i]);
        memcpy((char *)values + 2 * i, &half, sizeof half);
    }
}

void widen_to_fp32(Precision precision, void *values, size_t count) {
    if (precision == PRECISION_FP32) return;
    for (size_t i = count; i-- > 0;) {
        uint16_t half;
        memcpy(&half, (const char *)values + 2 * i, sizeof half);
        uint32_t bits = (uint32_t)half << 16;
        memcpy((char *)values + 4 * i, &bits, sizeof bits);
    }
}
