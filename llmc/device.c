#include "device.h"

#include "fail.h"
#include "gpu_failure.h"
#include "gpu_info.h"
#include "io/report.h"
#include "self_test.h"

const Backend *device_open(const Options *options) {
    if (options->device.kind != DEVICE_CPU) {
        Precision precision = options->precision == PRECISION_FP32 ? PRECISION_FP32 : PRECISION_BF16;
        const Backend *gpu = gpu_open(options->device.index, precision);
        if (gpu) {
            if (is_switched_on("LLMHIP_SKIP_SELF_TEST"))
                report_note("LLMHIP_SKIP_SELF_TEST is set, so this GPU's arithmetic was not checked.");
            else
                self_test_briefly(gpu, cpu_open(options->threads));
            return gpu;
        }
        if (options->device.kind == DEVICE_GPU)
            fail(EXIT_DEVICE, "--device gpu: %s. To train on the CPU, use --device cpu.",
                 active_gpu.why_none);
        report_note("%s, so this run uses the CPU.", active_gpu.why_none);
    }
    if (options->precision == PRECISION_BF16)
        fail(EXIT_USAGE,
             "--precision bf16: the CPU computes in fp32 only. Leave the flag out; bf16 files still load.");
    return cpu_open(options->threads);
}

int device_self_test(const Options *options) {
    if (options->device.kind == DEVICE_CPU)
        fail(EXIT_USAGE, "--self-test compares a GPU with the CPU. Leave out --device cpu.");
    if (!gpu_open(options->device.index, PRECISION_BF16))
        fail(EXIT_DEVICE, "--self-test: %s, so there is nothing to compare with the CPU.",
             active_gpu.why_none);
    return self_test(options->device.index, cpu_open(options->threads)) ? 0 : EXIT_BAD_INPUT;
}
