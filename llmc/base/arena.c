#include "arena.h"

enum { ALIGNMENT = 256 };

// Every tensor is followed by a gap. Only the emulator watches it,
// but so the layout is the same on every device.
void *arena_take(Arena *arena, size_t bytes) {
    size_t start = arena->used, end = start + bytes;
    arena->used = (end + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT + ALIGNMENT;
    arena->used_for[arena->kind] += bytes;
    arena->used_for[SCRATCH] += arena->used - end;
    if (!arena->memory) return NULL;
    if (arena->guard) arena->guard(arena->memory + end, arena->used - end);
    return arena->memory + start;
}
