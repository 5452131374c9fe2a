// Registers kernels, and checks each launch as hip_platform.cpp and hip_module.cpp do.
#include <stdlib.h>
#include <string.h>

#include "stand_in.h"

enum { LDS_LIMIT = 64 << 10, THREAD_LIMIT = 1024 };

// What clang hands to __hipRegisterFatBinary.
typedef struct {
    uint32_t magic, version;
    const void *bundle;
} FatBinary;

typedef struct Function {
    const void *handle, *bundle;
    const char *name;
    struct Function *next;
} Function;

static Function *functions;

// A kernel's fault shows only when the host next waits, and then stays.
static hipError_t kernel_fault;

const void *__hipRegisterFatBinary(const FatBinary *binary) { return binary->bundle; }
void __hipUnregisterFatBinary(const void *bundle) { (void)bundle; }

void __hipRegisterFunction(const void *bundle, const void *handle, const char *name, ...) {
    Function *function = malloc(sizeof *function);
    if (!function) give_up("out of memory.");
    *function = (Function){handle, bundle, name, functions};
    functions = function;
}

// Every kernel has a stub that calls this, but only <<< >>> would run the stub.
hipError_t __hipPopCallConfiguration(dim3 *grid, dim3 *block, size_t *lds_bytes, hipStream_t *stream) {
    (void)grid, (void)block, (void)lds_bytes, (void)stream;
    give_up("launches with <<< >>> are not played.");
}

static const Function *find_function(const void *handle) {
    const Function *function = functions;
    while (function && function->handle != handle) function = function->next;
    return function;
}

static hipError_t load(const Function *function, int device, Kernel *kernel) {
    if (!function) return hipErrorInvalidSymbol;
    const void *code_object = NULL;
    size_t bytes = 0;
    for (int index = missing_code_spreads() ? 0 : device; index <= device; index++)
        if (!(code_object = find_code_object(function->bundle, device_at(index)->target, &bytes)))
            return hipErrorInvalidKernelFile;
    if (!find_kernel(code_object, bytes, function->name, kernel))
        give_up("%s is registered, but not in the code for %s.", function->name, device_at(device)->target);
    return hipSuccess;
}

static hipError_t validate(const Kernel *kernel, const Device *device, dim3 grid, dim3 block,
                           size_t lds_bytes) {
    uint64_t x = (uint64_t)grid.x * block.x, y = (uint64_t)grid.y * block.y, z = (uint64_t)grid.z * block.z;
    uint64_t threads = (uint64_t)block.x * block.y * block.z;
    if (x > UINT32_MAX || y > UINT32_MAX || z > UINT32_MAX) return hipErrorInvalidConfiguration;
    if (!x || !y || !z || lds_bytes > LDS_LIMIT || threads > THREAD_LIMIT) return hipErrorInvalidValue;
    if (threads > kernel->most_threads) return hipErrorLaunchFailure;
    if (kernel->lds_bytes + lds_bytes > LDS_LIMIT) return hipErrorIllegalState;
    if (kernel->hostcall && !device->atomics) return hipErrorIllegalState;
    return hipSuccess;
}

static hipError_t launch(const Function *function, dim3 grid, dim3 block, void **arguments, size_t lds_bytes,
                         int device) {
    Kernel kernel;
    if (load(function, device, &kernel) != hipSuccess) return hipErrorInvalidDeviceFunction;
    if (kernel.argument_count > 0 && !arguments) return hipErrorInvalidValue;
    hipError_t refusal = validate(&kernel, device_at(device), grid, block, lds_bytes);
    if (refusal) return refusal;

    char segment[kernel.argument_bytes + 1];
    memset(segment, 0, sizeof segment);
    for (int i = 0; i < kernel.argument_count; i++)
        memcpy(segment + kernel.arguments[i].offset, arguments[i], kernel.arguments[i].size);
    if (has_executor() && !kernel_fault && !execute(function->name, &kernel, grid, block, lds_bytes, segment))
        kernel_fault = hipErrorIllegalAddress;
    return hipSuccess;
}

static hipError_t get_attributes(hipFuncAttributes *attributes, const Function *function) {
    Kernel kernel;
    hipError_t error = load(function, current_device(), &kernel);
    if (error) return error;
    *attributes = (hipFuncAttributes){
        .sharedSizeBytes = kernel.lds_bytes,
        .localSizeBytes = kernel.scratch_bytes,
        .maxThreadsPerBlock = (int)kernel.most_threads,
        .numRegs = (int)kernel.registers,
    };
    return hipSuccess;
}

hipError_t hipLaunchKernel(const void *handle, dim3 grid, dim3 block, void **arguments, size_t lds_bytes,
                           hipStream_t stream) {
    ANSWER(launch(find_function(handle), grid, block, arguments, lds_bytes, device_of(stream)));
}
hipError_t hipFuncGetAttributes(hipFuncAttributes *attributes, const void *handle) {
    ANSWER(get_attributes(attributes, find_function(handle)));
}
hipError_t hipStreamSynchronize(hipStream_t stream) {
    (void)stream;
    ANSWER(kernel_fault);
}
hipError_t hipEventSynchronize(hipEvent_t event) { ANSWER(event ? kernel_fault : hipErrorInvalidHandle); }
