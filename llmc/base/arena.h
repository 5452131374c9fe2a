// One allocation for a whole run. Laying it out with no memory behind it measures it, so the size cannot
// drift from the use.
#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { WEIGHTS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS, LOGITS, SCRATCH, MEMORY_KINDS } MemoryKind;

typedef struct {
    void (*guard)(void *gap, size_t bytes); // or NULL
    char *memory;                           // NULL while measuring
    MemoryKind kind;                        // of what is taken next
    size_t used, used_for[MEMORY_KINDS];
} Arena;

void *arena_take(Arena *arena, size_t bytes);

#ifdef __cplusplus
}
#endif
