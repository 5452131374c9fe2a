#include "first_run.h"

#include <stdio.h>
#include <stdlib.h>

#include "../base/checksum.h"
#include "../base/clock.h"
#include "../base/fail.h"
#include "../machine/gpu_failure.h"
#include "../machine/gpu_info.h"
#include "../machine/user_cache.h"
#include "../model/precision.h"
#include "../report/report.h"
#include "self_test.h"

static const char FILE_NAME[] = "checked.txt";

// Of the program's own bytes, so that any change of source, compiler or flags counts as a new build.
static bool checksum_program(uint32_t *checksum) {
    FILE *program = fopen("/proc/self/exe", "rb");
    if (!program) return false;
    char chunk[1 << 16];
    while (!feof(program) && !ferror(program))
        *checksum = checksum_add(*checksum, chunk, fread(chunk, 1, sizeof chunk, program));
    bool is_whole = !ferror(program);
    fclose(program);
    return is_whole;
}

// All that a passed self-test vouches for; or NULL.
static char *what_is_checked(Precision precision) {
    const GpuInfo *info = &active_gpu.info;
    uint32_t program = 0;
    if (!checksum_program(&program)) return NULL;
    return format_text("%s\t%s\t%04x:%02x:%02x\t%s\t%08x\t%s", printable(info->name).text,
                       printable(info->target).text, info->pci_domain, info->pci_bus, info->pci_device,
                       active_gpu.runtime.version, program, precision_name(precision));
}

void check_before_training(const Backend *gpu, const Backend *cpu) {
    char *key = what_is_checked(gpu->precision), *passed = key ? user_cache_find(FILE_NAME, key) : NULL;
    bool is_thorough = !passed && !is_switched_on("LLMHIP_BRIEF_SELF_TEST");
    double start = seconds_now();
    self_test_or_exit(gpu, cpu, is_thorough);
    if (is_thorough) {
        report_note("This is a new build or GPU, so every kernel was checked against the CPU, in %.1f s.",
                    seconds_now() - start);
        if (key) user_cache_add(FILE_NAME, key, "passed");
    }
    free(passed);
    free(key);
}
