#include "host_limits.h"

#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../base/fail.h"

static FILE *open_system_file(const char *folder, const char *group, const char *name) {
    const char *root = getenv("LLMHIP_SYSROOT");
    char *path = format_text("%s%s%s/%s", root ? root : "", folder, group, name);
    FILE *file = fopen(path, "r");
    free(path);
    return file;
}

// The number `skip` words after `key` in a file, or after its start if key is NULL. 0 if there is none, which
// is also how "max" reads.
static double read_number(const char *folder, const char *group, const char *name, const char *key,
                          int skip) {
    FILE *file = open_system_file(folder, group, name);
    if (!file) return 0;
    char word[64];
    double number = 0;
    while (skip >= 0 && fscanf(file, "%63s", word) == 1) {
        if (key)
            key = strcmp(word, key) == 0 ? NULL : key;
        else if (skip-- == 0)
            number = strtod(word, NULL);
    }
    fclose(file);
    return number;
}

// The least of `limit` and of limit_of(group) for this process's control group and every ancestor.
static double within_groups(const char *controller, double limit_of(const char *group), double limit) {
    FILE *file = open_system_file("/proc/self", "", "cgroup");
    if (!file) return limit;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, file)) { // "ID:CONTROLLERS:/GROUP", with no controllers in version 2
        const char *named = strstr(line, controller), *after = named ? named + strlen(controller) : "";
        if (!strstr(line, "::/") && *after != ':' && *after != ',') continue;
        line[strcspn(line, "\n")] = '\0';
        for (char *group = strchr(line, '/'); group; *strrchr(group, '/') = '\0') {
            limit = fmin(limit, limit_of(group));
            if (!*group) break;
        }
    }
    fclose(file);
    return limit;
}

#define V2 "/sys/fs/cgroup"

static double group_cores(const char *group) {
    double quota = read_number(V2, group, "cpu.max", NULL, 0),
           period = read_number(V2, group, "cpu.max", NULL, 1);
    if (period == 0) {
        quota = read_number(V2 "/cpu", group, "cpu.cfs_quota_us", NULL, 0);
        period = read_number(V2 "/cpu", group, "cpu.cfs_period_us", NULL, 0);
    }
    return quota > 0 && period > 0 ? ceil(quota / period) : INFINITY;
}

int usable_cores(void) {
    cpu_set_t mask;
    long cores =
        sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : sysconf(_SC_NPROCESSORS_ONLN);
    return (int)within_groups(":cpu", group_cores, (double)cores);
}

// Cached files count as used, but the kernel drops them on demand.
static double group_bytes(const char *group) {
    static const char *const names[2][5] = {
        {V2, "memory.max", "memory.current", "active_file", "inactive_file"},
        {"/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file",
         "total_inactive_file"},
    };
    for (int version = 0; version < 2; version++) {
        const char *const *name = names[version];
        double limit = read_number(name[0], group, name[1], NULL, 0);
        if (limit <= 0) continue;
        double cached = read_number(name[0], group, "memory.stat", name[3], 0) +
                        read_number(name[0], group, "memory.stat", name[4], 0);
        return fmax(0, limit - read_number(name[0], group, name[2], NULL, 0) + cached);
    }
    return INFINITY;
}

size_t usable_host_bytes(void) {
    double available = 1024 * read_number("/proc", "", "meminfo", "MemAvailable:", 0);
    double bytes = within_groups(":memory", group_bytes, available > 0 ? available : INFINITY);
    return bytes < 0x1p62 ? (size_t)bytes : SIZE_MAX;
}
