// Preloaded, prints the size of every allocation that a back end makes.
#include <dlfcn.h>
#include <stddef.h>
#include <stdio.h>

#define REAL(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

int posix_memalign(void **memory, size_t alignment, size_t bytes) {
    fprintf(stderr, "cpu %zu\n", bytes);
    return REAL(posix_memalign)(memory, alignment, bytes);
}

int hipMalloc(void **memory, size_t bytes) {
    fprintf(stderr, "gpu %zu\n", bytes);
    return REAL(hipMalloc)(memory, bytes);
}

int hipHostMalloc(void **memory, size_t bytes, unsigned flags) {
    fprintf(stderr, "pinned %zu\n", bytes);
    return REAL(hipHostMalloc)(memory, bytes, flags);
}
