#include "arena.h"

enum { ALIGNMENT = 256 };

void *arena_take(Arena *arena, size_t bytes) {
    size_t start = arena->used, end = start + bytes;
    size_t least_gap = arena->backend->guard ? ALIGNMENT : 0;
    arena->used = (end + least_gap + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    arena->used_for[arena->kind] += arena->used - start;
    if (!arena->memory) return NULL;
    if (arena->backend->guard) arena->backend->guard(arena->memory + end, arena->used - end);
    return arena->memory + start;
}
