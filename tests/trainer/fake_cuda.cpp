// Wraps the calls through which train_gpt2cu learns of its driver and its GPU. Linked with --wrap.
#include <cuda_runtime.h>

#include <cstdlib>
#include <cstring>

static int setting(const char *name) { return atoi(getenv(name)); }

extern "C" cudaError_t __wrap_cudaDriverGetVersion(int *version) {
    *version = setting("FAKE_DRIVER");
    return cudaSuccess;
}

extern "C" cudaError_t __wrap_cudaGetDeviceCount(int *count) {
    *count = setting("FAKE_SM") != 0;
    if (setting("FAKE_DRIVER") / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

// CUDA 12 renames this call.
#define WRAPPER_OF(name) PASTE(__wrap_, name)
#define PASTE(a, b) a##b
extern "C" cudaError_t WRAPPER_OF(cudaGetDeviceProperties)(cudaDeviceProp *properties, int) {
    *properties = {};
    strcpy(properties->name, "Fake GPU");
    properties->major = setting("FAKE_SM") / 10;
    properties->minor = setting("FAKE_SM") % 10;
    return cudaSuccess;
}
