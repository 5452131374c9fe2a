// For LD_PRELOAD: at exit, says which of a HIP program's kernels it never launched.
#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>

typedef struct {
    unsigned x, y, z;
} Size;

static struct {
    const void *handle;
    const char *name;
    bool launched;
} kernels[4096];
static int count;

void __hipRegisterFunction(void *binary, const void *handle, const char *name) {
    kernels[count].handle = handle;
    kernels[count++].name = name;
    ((__typeof__(__hipRegisterFunction) *)dlsym(RTLD_NEXT, __func__))(binary, handle, name);
}

int hipLaunchKernel(const void *handle, Size grid, Size block, void **arguments, size_t lds, void *stream) {
    int status = ((__typeof__(hipLaunchKernel) *)dlsym(RTLD_NEXT, __func__))(handle, grid, block, arguments,
                                                                             lds, stream);
    for (int i = 0; i < count; i++) kernels[i].launched |= kernels[i].handle == handle && status == 0;
    return status;
}

__attribute__((destructor)) static void report(void) {
    for (int i = 0; i < count; i++)
        fprintf(stderr, "%s %s\n", kernels[i].launched ? "launched" : "unlaunched", kernels[i].name);
}
