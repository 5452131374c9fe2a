// One allocation for a whole run. Laying it out with no memory behind it measures it, so the size cannot
// drift from the use.
#pragma once

#include "ops.h"

typedef struct {
    const Backend *backend;
    char *memory; // NULL while measuring
    size_t used;
} Arena;

void *arena_take(Arena *arena, size_t bytes);
