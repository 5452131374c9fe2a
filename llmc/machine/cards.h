// What the cards that we know can do at best, by their makers' figures.
#pragma once

#include "gpu_info.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    const char *name, *target;
    int compute_units; // as in a GpuInfo
    double teraflops,
        gigabytes; // a second: of dense bf16 multiplies, or fp32 ones without those; and of memory
} Card;

extern const Card cards[]; // until one with no name

const Card *card_of(const GpuInfo *info); // or NULL

// Whichever takes longer, the arithmetic or the memory.
double roofline_seconds(const Card *card, double flops, double bytes);

#ifdef __cplusplus
}
#endif
