#include "cores.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fail.h"

// The number that is word `index` of a control group's file; 0 if there is none.
static long read_number(const char *mount, const char *group, const char *name, int index) {
    char *path = format_text("%s%s/%s", mount, group, name);
    FILE *file = fopen(path, "r");
    free(path);
    if (!file) return 0;
    char words[2][32] = {"", ""};
    int count = fscanf(file, "%31s %31s", words[0], words[1]);
    fclose(file);
    return index < count ? strtol(words[index], NULL, 10) : 0;
}

// A group's quota in whole cores, under either version of cgroups; INT_MAX if it has none.
static int group_quota(const char *group) {
    long quota = read_number("/sys/fs/cgroup", group, "cpu.max", 0);
    long period = read_number("/sys/fs/cgroup", group, "cpu.max", 1);
    if (period == 0) {
        quota = read_number("/sys/fs/cgroup/cpu", group, "cpu.cfs_quota_us", 0);
        period = read_number("/sys/fs/cgroup/cpu", group, "cpu.cfs_period_us", 0);
    }
    return quota > 0 && period > 0 ? (int)((quota + period - 1) / period) : INT_MAX;
}

static int within_quota(int cores) {
    FILE *file = fopen("/proc/self/cgroup", "r");
    if (!file) return cores;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, file)) { // "ID:CONTROLLERS:/GROUP", with no controllers in version 2
        if (!strstr(line, "::/") && !strstr(line, ":cpu:") && !strstr(line, ":cpu,")) continue;
        line[strcspn(line, "\n")] = '\0';
        // Every ancestor's quota binds too.
        for (char *group = strchr(line, '/'); group; *strrchr(group, '/') = '\0') {
            int quota = group_quota(group);
            if (quota < cores) cores = quota;
            if (!*group) break;
        }
    }
    fclose(file);
    return cores;
}

int usable_cores(void) {
    cpu_set_t mask;
    if (sched_getaffinity(0, sizeof mask, &mask) == 0) return within_quota(CPU_COUNT(&mask));
    return within_quota((int)sysconf(_SC_NPROCESSORS_ONLN));
}
