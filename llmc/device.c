#include "device.h"

#include "fail.h"
#include "io/report.h"

const Backend *device_open(const Options *options) {
    if (options->device.kind != DEVICE_CPU) {
        Precision precision = options->precision == PRECISION_FP32 ? PRECISION_FP32 : PRECISION_BF16;
        const Backend *gpu = gpu_open(options->device.index, precision);
        if (gpu) return gpu;
        if (options->device.kind == DEVICE_GPU)
            fail(EXIT_DEVICE, "--device gpu: no GPU was found. To train on the CPU, use --device cpu.");
        report_note("No GPU was found, so this run uses the CPU.");
    }
    if (options->precision == PRECISION_BF16)
        fail(EXIT_USAGE,
             "--precision bf16: the CPU computes in fp32 only. Leave the flag out; bf16 files still load.");
    return cpu_open(options->threads);
}
