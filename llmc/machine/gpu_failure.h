// Turns a GPU's failures, whether the runtime returns them or aborts, into a cause and a next step.
#pragma once

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

// HIP and CUDA number their errors alike.
enum {
    GPU_INVALID_VALUE = 1,
    GPU_OUT_OF_MEMORY = 2,
    GPU_INVALID_CONFIGURATION = 9,
    GPU_INSUFFICIENT_DRIVER = 35,
    GPU_UNAVAILABLE = 46,
    GPU_INVALID_DEVICE_FUNCTION = 98,
    GPU_NO_DEVICE = 100,
    GPU_INVALID_IMAGE = 200,
    GPU_NO_KERNEL_IMAGE = 209,
    GPU_UNCORRECTABLE_ECC = 214,
    GPU_INVALID_KERNEL_FILE = 218,
    GPU_UNSUPPORTED_PTX = 222,
    GPU_CODE_FAILED_TO_LOAD = 303,
    GPU_ILLEGAL_STATE = 401,
    GPU_ILLEGAL_ADDRESS = 700,
    GPU_OUT_OF_RESOURCES = 701,
    GPU_TIMEOUT = 702,
    GPU_LAUNCH_FAILURE = 719,
    GPU_UNKNOWN_ERROR = 999,
};

// Exits with the message and the way to the CPU.
__attribute__((noreturn, format(printf, 1, 2))) void gpu_unusable(const char *format, ...);

// Whether a switch in the environment is set to anything but "" or "0".
bool is_switched_on(const char *variable);

// Kernels fail some time after their launch, so the last one is only a suspect, unless the host is `waiting`
// for it alone.
void gpu_suspect(const char *kernel, bool waiting);

// Exits. `kernel` is the one whose launch was refused, or NULL for any other call.
__attribute__((noreturn)) void gpu_failed(const char *call, const char *kernel, int error,
                                          const char *error_name);

// On a memory fault or a hang, AMD's runtime calls abort() from a thread of its own instead of returning.
void gpu_explain_aborts(bool explain);

#ifdef __cplusplus
}
#endif
