#include "gpu_failure.h"

#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../base/fail.h"
#include "machine.h"

#define CPU_HINT "\nTo train without the GPU, add --device cpu."
#define REPORT "report it with the output of --self-test."
#define LOST                                                                                                 \
    "The GPU hung, was reset or left the bus: \"sudo dmesg\" says which. Check its power, cooling and "      \
    "overclocking, and reboot if it does not come back."

void gpu_unusable(const char *format, ...) {
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fail(EXIT_DEVICE, "%s" CPU_HINT, text);
}

bool is_switched_on(const char *variable) {
    const char *value = getenv(variable);
    return value && *value && strcmp(value, "0") != 0;
}

// ---- Which kernel did it

static const char *_Atomic suspect;
static atomic_bool is_certain;

void gpu_suspect(const char *kernel, bool waiting) {
    suspect = kernel;
    is_certain = waiting;
}

// In pieces, because a signal handler may not format.
typedef struct {
    const char *before, *kernel, *after;
} Accusation;

static Accusation accusation(void) {
    if (!suspect) return (Accusation){"", "", ""};
    if (is_certain) return (Accusation){" The kernel that was running is ", suspect, "."};
    return (Accusation){" The last kernel launched was ", suspect,
                        ", but an earlier one may be at fault: LLMHIP_SYNC=1 finds out."};
}

// ---- Errors that the runtime returns

static const char *why_refused(void) {
    const KfdGpu *node = machine_find(&active_gpu.info);
    if (node && node->lacks_atomics)
        return "The runtime refused the launch. This GPU's slot has no PCIe atomics, which a kernel needs if "
               "it has a device assert or printf, or was built with -O0. llmhip's own have none: undo any "
               "such change or HIPFLAGS, and check with \"make audit\".";
    return "The runtime refused the launch. The usual cause is a kernel with a device assert or printf on a "
           "slot without PCIe atomics, but llmhip's own have none (\"make audit\" checks). Run again with "
           "AMD_LOG_LEVEL=1, which prints the runtime's reason.";
}

static const char *why_no_code(void) {
    static char text[1024];
    Printable target = printable(active_gpu.info.target);
    if (active_gpu.runtime.vendor == VENDOR_NVIDIA)
        snprintf(text, sizeof text,
                 "The driver cannot load this binary's code for %s. Update the driver, or run: make "
                 "train_gpt2cu CUDA_ARCH=%s",
                 target.text, target.text + strlen("sm_"));
    else
        snprintf(text, sizeof text,
                 "The runtime has no code that it can load for %s. It gives up if another visible GPU has "
                 "none, so leave only this one in HIP_VISIBLE_DEVICES. Otherwise the runtime and the "
                 "compiler disagree; build with the runtime's own: make train_gpt2amd AMDGPU_TARGETS=%s "
                 "ROCM_PATH=/opt/rocm",
                 target.text, target.text);
    return text;
}

typedef struct {
    const char *text;
    bool may_be_earlier_kernel;
} Cause;

static Cause cause_of(int error) {
    switch (error) {
    case GPU_OUT_OF_MEMORY:
        return (Cause){"The runtime ran out of GPU memory or pinned system memory. Stop other programs, or "
                       "choose a smaller model: --plan shows what a run needs.",
                       false};
    case GPU_INVALID_VALUE:
    case GPU_INVALID_CONFIGURATION:
    case GPU_OUT_OF_RESOURCES:
        return (Cause){
            "The runtime rejected a size or an argument. Lower -b or -t; if that does not help, " REPORT,
            false};
    case GPU_UNAVAILABLE:
        return (Cause){"Another program has this GPU to itself. Stop it, or use --device gpu:N.", false};
    case GPU_INVALID_DEVICE_FUNCTION:
    case GPU_INVALID_IMAGE:
    case GPU_NO_KERNEL_IMAGE:
    case GPU_INVALID_KERNEL_FILE:
    case GPU_UNSUPPORTED_PTX:
    case GPU_CODE_FAILED_TO_LOAD: return (Cause){why_no_code(), false};
    case GPU_ILLEGAL_STATE: return (Cause){why_refused(), false};
    case GPU_UNCORRECTABLE_ECC:
        return (Cause){"The GPU's memory is faulty. Reboot; if this returns, the card needs service.", false};
    case GPU_ILLEGAL_ADDRESS:
        return (Cause){"A kernel touched memory that is not its own, which is a bug in llmhip or the "
                       "compiler: " REPORT,
                       true};
    case GPU_NO_DEVICE:
    case GPU_TIMEOUT:
    case GPU_LAUNCH_FAILURE:
    case GPU_UNKNOWN_ERROR: return (Cause){LOST, true};
    default: return (Cause){"llmhip does not know this error. See \"sudo dmesg\", and " REPORT, true};
    }
}

void gpu_failed(const char *call, const char *kernel, int error, const char *error_name) {
    Cause cause = cause_of(error);
    Accusation blame = cause.may_be_earlier_kernel ? accusation() : (Accusation){"", "", ""};
    gpu_unusable("%s%s%s: %s (%d). %s%s%s%s", call, kernel ? " of " : "", kernel ? kernel : "", error_name,
                 error, cause.text, blame.before, blame.kernel, blame.after);
}

// ---- Aborts

static void say(const char *text) {
    if (write(STDERR_FILENO, text, strlen(text)) < 0) _exit(EXIT_DEVICE);
}

static void on_abort(int signal) {
    (void)signal;
    Accusation blame = accusation();
    say("error: the GPU runtime aborted, and any line above is its reason. ");
    say(*blame.kernel
            ? "\"Memory access fault\" or \"HSA_STATUS_ERROR\" means a bug in llmhip or the compiler: " REPORT
              " Otherwise: " LOST
            : "If it found no code object, leave only one GPU in HIP_VISIBLE_DEVICES and run "
              "\"make train_gpt2amd\" on this machine. AMD_LOG_LEVEL=1 shows more.");
    say(blame.before);
    say(blame.kernel);
    say(blame.after);
    say(CPU_HINT "\n");
    _exit(EXIT_DEVICE);
}

void gpu_explain_aborts(bool explain) {
    sigaction(SIGABRT, &(struct sigaction){.sa_handler = explain ? on_abort : SIG_DFL}, NULL);
}
