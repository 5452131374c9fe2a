// The names and texts of HIP's errors, and the stand-in's own way to stop.
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "stand_in.h"

#define ERRORS(X)                                                                                            \
    X(hipSuccess, "no error")                                                                                \
    X(hipErrorInvalidValue, "invalid argument")                                                              \
    X(hipErrorOutOfMemory, "out of memory")                                                                  \
    X(hipErrorNotInitialized, "initialization error")                                                        \
    X(hipErrorDeinitialized, "driver shutting down")                                                         \
    X(hipErrorInvalidConfiguration, "invalid configuration argument")                                        \
    X(hipErrorInvalidSymbol, "invalid device symbol")                                                        \
    X(hipErrorInvalidMemcpyDirection, "invalid copy direction for memcpy")                                   \
    X(hipErrorInsufficientDriver, "driver version is insufficient for runtime version")                      \
    X(hipErrorInvalidDeviceFunction, "invalid device function")                                              \
    X(hipErrorNoDevice, "no ROCm-capable device is detected")                                                \
    X(hipErrorInvalidDevice, "invalid device ordinal")                                                       \
    X(hipErrorInvalidImage, "device kernel image is invalid")                                                \
    X(hipErrorNoBinaryForGpu, "no kernel image is available for execution on the device")                    \
    X(hipErrorECCNotCorrectable, "uncorrectable ECC error encountered")                                      \
    X(hipErrorInvalidKernelFile, "invalid kernel file")                                                      \
    X(hipErrorSharedObjectInitFailed, "shared object initialization failed")                                 \
    X(hipErrorInvalidHandle, "invalid resource handle")                                                      \
    X(hipErrorIllegalState, "the operation cannot be performed in the present state")                        \
    X(hipErrorNotReady, "device not ready")                                                                  \
    X(hipErrorIllegalAddress, "an illegal memory access was encountered")                                    \
    X(hipErrorLaunchOutOfResources, "too many resources requested for launch")                               \
    X(hipErrorLaunchTimeOut, "the launch timed out and was terminated")                                      \
    X(hipErrorLaunchFailure, "unspecified launch failure")                                                   \
    X(hipErrorNotSupported, "operation not supported")

const char *hipGetErrorName(hipError_t error) {
#define NAME(code, text)                                                                                     \
    if (error == code) return #code;
    ERRORS(NAME)
    return "hipErrorUnknown";
}

const char *hipGetErrorString(hipError_t error) {
#define TEXT(code, text)                                                                                     \
    if (error == code) return text;
    ERRORS(TEXT)
    return "unknown error";
}

void give_up(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("HIP stand-in: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    signal(SIGABRT, SIG_DFL);
    abort(); // no exit status that a test could take for the program's own
}
