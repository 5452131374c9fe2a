// How each runtime names itself and its GPUs. The Makefile sets LLMHIP_TARGETS.
#pragma once

#include <stdio.h>

#include "../machine/gpu_info.h"
#include "runtime.h"

#define QUOTE(...) #__VA_ARGS__
#define TEXT_OF(...) QUOTE(__VA_ARGS__)

namespace gpu {

#if defined(LLMHIP_EMULATED)
constexpr GpuRuntime BUILT_FOR = {VENDOR_EMULATED, "the host", __VERSION__, ""};

inline Printable target_of(const hipDeviceProp_t &properties) { return printable(properties.gcnArchName); }
inline void describe_version(char *text, size_t size) { snprintf(text, size, "the source emulator"); }

#elif defined(__CUDACC__)
constexpr GpuRuntime BUILT_FOR = {VENDOR_NVIDIA, TEXT_OF(LLMHIP_TARGETS),
                                  "nvcc " TEXT_OF(__CUDACC_VER_MAJOR__) "." TEXT_OF(__CUDACC_VER_MINOR__),
                                  ""};

inline Printable target_of(const cudaDeviceProp &properties) {
    Printable target;
    snprintf(target.text, sizeof target.text, "sm_%d%d", properties.major, properties.minor);
    return target;
}

inline void describe_version(char *text, size_t size) {
    int driver = 0; // which it stays without one
    cudaDriverGetVersion(&driver);
    snprintf(text, size, driver ? "CUDA %d.%d on a driver for CUDA %d.%d" : "CUDA %d.%d with no driver",
             CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10, driver / 1000, driver % 1000 / 10);
}

#else
constexpr GpuRuntime BUILT_FOR = {VENDOR_AMD, TEXT_OF(LLMHIP_TARGETS), __VERSION__, ""};

inline Printable target_of(const hipDeviceProp_t &properties) { return printable(properties.gcnArchName); }

inline void describe_version(char *text, size_t size) {
    int version;
    if (hipRuntimeGetVersion(&version) != hipSuccess) version = HIP_VERSION; // it may need a GPU to answer
    snprintf(text, size, "HIP %d.%d.%d", version / 10000000, version / 100000 % 100, version % 100000);
}
#endif

} // namespace gpu
