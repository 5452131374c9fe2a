#include "self_test.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../base/fail.h"
#include "../base/random.h"
#include "../machine/gpu_failure.h"
#include "../machine/gpu_info.h"
#include "../model/precision.h"
#include "self_test_cases.h"

// ---- A case on one back end

typedef struct {
    const char *name; // NULL if it is not compared
    void *memory;
    size_t count;
    Precision precision, rounding; // as it is stored, and the coarsest on the way to it
} Tensor;

enum { MOST_TENSORS = 24 };

struct Trial {
    const Backend *ops;
    Precision tested; // the GPU's
    uint64_t generator;
    Tensor tensors[MOST_TENSORS];
    int count;
};

static void *add_tensor(Trial *trial, const char *name, size_t count, Precision precision,
                        const void *values) {
    size_t bytes = count * precision_bytes(precision);
    void *memory = trial->ops->allocate(bytes);
    if (!memory)
        gpu_unusable("%s has no room even for the %zu KiB of a self-test. Stop other programs that use it.",
                     printable(trial->ops->name).text, (bytes + 1023) >> 10);
    if (values) trial->ops->upload(memory, values, bytes);
    trial->tensors[trial->count++] = (Tensor){name, memory, count, precision, precision};
    return memory;
}

// Rounded to the tested precision, so that both back ends start from exactly the same numbers.
static void *add_noise(Trial *trial, const char *name, size_t count, Precision precision, float least,
                       float most) {
    float *values = host_allocate(count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = least + (most - least) * xorshift_uniform(&trial->generator);
    narrow_from_fp32(trial->tested, values, count);
    widen_to_fp32(trial->tested, values, count);
    narrow_from_fp32(precision, values, count);
    void *memory = add_tensor(trial, name, count, precision, values);
    free(values);
    return memory;
}

void *trial_reals(Trial *trial, const char *name, int count, float least, float most) {
    return add_noise(trial, name, (size_t)count, trial->ops->precision, least, most);
}

float *trial_floats(Trial *trial, const char *name, int count, float least, float most) {
    return add_noise(trial, name, (size_t)count, PRECISION_FP32, least, most);
}

float *trial_sums(Trial *trial, const char *name, int count) {
    float *sums = trial_floats(trial, name, count, -1, 1);
    trial->tensors[trial->count - 1].rounding = trial->tested;
    return sums;
}

float *trial_scratch(Trial *trial, int count) {
    return add_tensor(trial, NULL, (size_t)count, PRECISION_FP32, NULL);
}

void *trial_bits(Trial *trial, int bytes) {
    size_t words = ((size_t)bytes + 3) / 4;
    uint8_t *bits = host_allocate(words, 4);
    for (int i = 0; i < bytes; i++) bits[i] = (uint8_t)(256 * xorshift_uniform(&trial->generator));
    void *memory = add_tensor(trial, NULL, words, PRECISION_FP32, bits);
    free(bits);
    return memory;
}

int32_t *trial_integers(Trial *trial, const int32_t *values, int count) {
    return add_tensor(trial, NULL, (size_t)count, PRECISION_FP32, values); // which is as wide
}

static Trial run_trial(const Backend *ops, Precision tested, const Operation *operation, Shape shape) {
    Trial trial = {.ops = ops, .tested = tested, .generator = 1337};
    size_t bytes = ops->workspace_bytes(shape.width > 128 ? shape.width : 128); // room to slice a GEMM
    ops->use_workspace(trial_scratch(&trial, (int)(bytes / sizeof(float))), bytes);
    operation->run(&trial, ops, shape);
    return trial;
}

static float *download(const Trial *trial, int index) {
    Tensor tensor = trial->tensors[index];
    float *values = host_allocate(tensor.count, sizeof *values);
    trial->ops->download(values, tensor.memory, tensor.count * precision_bytes(tensor.precision));
    widen_to_fp32(tensor.precision, values, tensor.count);
    return values;
}

static void release(const Trial *trial) {
    for (int i = 0; i < trial->count; i++) trial->ops->release(trial->tensors[i].memory);
}

// ---- Comparing

// The worst element's error, relative to its size plus the tensor's typical size: a sum that happens to
// cancel is no more exact than its neighbours.
static double worst_error(const float *got, const float *expected, size_t count) {
    double squares = 0, worst = 0;
    for (size_t i = 0; i < count; i++) squares += (double)expected[i] * expected[i];
    double typical = sqrt(squares / (double)count);
    for (size_t i = 0; i < count; i++) {
        double error = fabs((double)got[i] - expected[i]) / (fabsf(expected[i]) + typical);
        worst = isnan(error) ? INFINITY : fmax(worst, error);
    }
    return worst;
}

// A rounding to bf16 costs up to 2^-8, and each is allowed twice that. In fp32, only the order of sums and
// the fast exp2 differ. A misplaced element costs about 1.
static double error_limit(Precision stored, int roundings) {
    return stored == PRECISION_BF16 ? roundings * 0x1p-7 : 1e-4;
}

// Of the tensor that is nearest its limit, or furthest past it.
typedef struct {
    const char *tensor;
    double error, limit;
} Verdict;

static bool is_worse(Verdict a, Verdict b) { return a.error / a.limit > b.error / b.limit; }
static bool is_off(Verdict verdict) { return verdict.error > verdict.limit; }

static char launched[256]; // the kernels of the latest case

static void note_launch(const char *kernel) {
    size_t length = strlen(launched);
    if (!strstr(launched, kernel))
        snprintf(launched + length, sizeof launched - length, "%s%s", length ? ", " : "", kernel);
}

// Makes a GPU's launchers take the forms that the shape asks for.
static Trial run_on_gpu(const Backend *gpu, const Operation *operation, Shape shape) {
    active_gpu.on_launch = note_launch;
    GemmTile usual_tile = active_gpu.gemm_tile;
    active_gpu.gemm_tile = shape.rows > 384 ? TILE_256X256 : shape.rows > 256 ? TILE_256X128 : TILE_128X128;
    if (shape.compute_units) *active_gpu.compute_units = shape.compute_units;
    Trial tested = run_trial(gpu, gpu->precision, operation, shape);
    *active_gpu.compute_units = active_gpu.info.compute_units;
    active_gpu.gemm_tile = usual_tile;
    active_gpu.on_launch = NULL;
    return tested;
}

static Verdict run_case(const Backend *gpu, const Backend *cpu, const Operation *operation, Shape shape) {
    launched[0] = 0;
    Trial tested = active_gpu.compute_units ? run_on_gpu(gpu, operation, shape)
                                            : run_trial(gpu, gpu->precision, operation, shape);
    Trial reference = run_trial(cpu, gpu->precision, operation, shape);

    int roundings = operation->roundings + shape.coded; // the CPU does not round what it decodes
    Verdict worst = {.limit = error_limit(gpu->precision, roundings)};
    for (int i = 0; i < tested.count; i++) {
        Tensor tensor = tested.tensors[i];
        if (!tensor.name) continue;
        float *got = download(&tested, i), *expected = download(&reference, i);
        Verdict verdict = {tensor.name, worst_error(got, expected, tensor.count),
                           error_limit(tensor.rounding, roundings)};
        if (is_worse(verdict, worst)) worst = verdict;
        free(got);
        free(expected);
    }
    release(&tested);
    release(&reference);
    return worst;
}

static void describe_fault(FILE *out, const Operation *operation, Shape shape, Precision precision,
                           Verdict verdict) {
    fprintf(out, "%s in %s with %s = %d", operation->name, precision_name(precision), operation->sizes,
            shape.rows);
    if (shape.width) fprintf(out, ", %d", shape.width);
    if (shape.other) fprintf(out, ", %d", shape.other);
    if (shape.modern) fputs(" and the features that GPT-2 lacks", out);
    if (shape.has_experts) fputs(", for experts", out);
    if (shape.coded) fputs(", in NF4", out);
    if (shape.rank) fprintf(out, ", with an adapter of rank %d", shape.rank);
    fprintf(out, ": %s is off by %.1e, over the limit of %.1e.", verdict.tensor, verdict.error,
            verdict.limit);
    fprintf(out, *launched ? " Kernels: %s.\n" : "%s\n", launched);
}

// ---- Before training

void self_test_or_exit(const Backend *gpu, const Backend *cpu, bool is_thorough) {
    for (const Operation *operation = self_test_operations; operation->name; operation++) {
        const Shape *shapes = is_thorough ? operation->shapes : operation->brief;
        for (const Shape *shape = shapes; shape < shapes + MOST_SHAPES && shape->rows; shape++) {
            Verdict verdict = run_case(gpu, cpu, operation, *shape);
            if (!is_off(verdict)) continue;
            describe_fault(stderr, operation, *shape, gpu->precision, verdict);
            gpu_unusable(
                "%s disagrees with the CPU, so training on it would go wrong. Report this with the output "
                "of --self-test.%s",
                printable(gpu->name).text,
                gpu->precision == PRECISION_BF16 ? " --precision fp32 avoids the matrix instruction." : "");
        }
    }
}

// ---- As a table

static void describe_gpu(void) {
    const GpuInfo *info = &active_gpu.info;
    printf("device:    %s, %d multiprocessors, %zu MiB\n", printable(info->name).text, info->compute_units,
           info->memory_bytes >> 20);
    printf("target:    %s (built for %s)\n", printable(info->target).text, active_gpu.runtime.targets);
    printf("runtime:   %s\n", active_gpu.runtime.version);
    printf("compiler:  %s\n", active_gpu.runtime.compiler);
}

static void print_heading(const Backend *reference) {
    printf("reference: %s\n\n", reference->name);
    printf("%-24s %-9s %5s %8s %8s\n", "operation", "precision", "cases", "error", "limit");
}

// Prints a row of the table, and returns how many of its cases are off.
static int test_operation(const Backend *gpu, const Backend *cpu, const Operation *operation, FILE *faults) {
    Verdict worst = {.limit = error_limit(gpu->precision, operation->roundings)};
    int cases = 0, off = 0;
    for (; cases < MOST_SHAPES && operation->shapes[cases].rows; cases++) {
        Verdict verdict = run_case(gpu, cpu, operation, operation->shapes[cases]);
        if (is_worse(verdict, worst)) worst = verdict;
        if (is_off(verdict))
            describe_fault(faults, operation, operation->shapes[cases], gpu->precision, verdict);
        off += is_off(verdict);
    }
    printf("%-24s %-9s %5d %8.1e %8.1e  %s\n", operation->name, precision_name(gpu->precision), cases,
           worst.error, worst.limit, off ? "OFF" : "ok");
    fflush(stdout); // the next kernel may be the one that brings the process down
    return off;
}

// `open` is gpu_open or cpu_open, and `which` its first argument.
static bool print_table(const Backend *(*open)(int, Precision), int which, const Backend *cpu) {
    char *details;
    size_t length;
    FILE *faults = open_memstream(&details, &length);
    if (!faults) fail(EXIT_DEVICE, "system memory ran out.");
    print_heading(cpu);
    int off = 0;
    for (const Operation *operation = self_test_operations; operation->name; operation++) {
        for (int precision = PRECISION_BF16; precision >= PRECISION_FP32; precision--) {
            const Backend *tested = open(which, (Precision)precision);
            if (tested) off += test_operation(tested, cpu, operation, faults);
        }
    }
    fclose(faults);
    if (off)
        printf("\n%s\nFAILED: %d cases are off. Please report all of the above.\n", details, off);
    else
        printf("\nPassed: every kernel agrees with the %s.\n", open == cpu_open ? "portable code" : "CPU");
    free(details);
    return !off;
}

bool self_test_gpu(int index, const Backend *cpu) {
    describe_gpu();
    return print_table(gpu_open, index, cpu);
}

bool self_test_cpu(const Backend *cpu) {
    Backend portable = cpu_portable(cpu);
    printf("device:    %s\n", cpu->name);
    return print_table(cpu_open, 0, &portable);
}
