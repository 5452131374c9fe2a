// Where a step's time goes, and the least that it could be.
#pragma once

#include <stdint.h>

#include "../machine/cards.h"

// One operation, or one shape of a GEMM, summed over the profiled steps.
typedef struct {
    const char *operation;
    char shape[40];
    int calls;
    double seconds, flops, bytes;
} ProfileRow;

void report_profile(const ProfileRow *rows, int count, int steps, const Card *card); // which may be NULL
void report_rooflines(const ProfileRow *rows, int count, int64_t tokens);            // of one step
void report_card(const ActiveGpu *gpu, const Card *card); // what a profile was taken on, in JSON alone
