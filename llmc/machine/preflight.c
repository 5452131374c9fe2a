#include "preflight.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../base/fail.h"
#include "gpu_failure.h"
#include "machine.h"

static int own_rank = -1;

void preflight_as_local_rank(int local_rank) { own_rank = local_rank; }

#define OVERRIDE "HSA_OVERRIDE_GFX_VERSION"
#define PASS_DEVICES                                                                                         \
    "Start the container with --device /dev/kfd --device /dev/dri, or ask the scheduler for a GPU."

// ---- The environment

typedef struct {
    int count;
    char text[512]; // NAME="value" and NAME="value"
} Visibility;

// The variables that are hiding GPUs. AMD's runtime reads HIP's or CUDA's, never both.
static Visibility visibility(Vendor vendor) {
    bool amd = vendor == VENDOR_AMD;
    const char *names[] = {amd ? "ROCR_VISIBLE_DEVICES" : NULL, amd && getenv("HIP_VISIBLE_DEVICES")
                                                                    ? "HIP_VISIBLE_DEVICES"
                                                                    : "CUDA_VISIBLE_DEVICES"};
    Visibility set = {0};
    for (size_t i = 0, length = 0; i < sizeof names / sizeof *names; i++) {
        const char *value = names[i] ? getenv(names[i]) : NULL;
        if (value)
            length += (size_t)snprintf(set.text + length, sizeof set.text - length, "%s%s=\"%s\"",
                                       set.count++ ? " and " : "", names[i], printable(value).text);
    }
    return set;
}

// Many users set the override for other programs. If it names a target that we have no code for, it could
// only make this one fail.
static void drop_useless_override(const GpuRuntime *runtime) {
    const char *value = getenv(OVERRIDE);
    if (!value) return;
    unsigned major, minor, step;
    char extra, target[32];
    if (sscanf(value, "%3u.%3u.%3u%c", &major, &minor, &step, &extra) != 3)
        gpu_unusable(OVERRIDE "=\"%s\": the runtime finds no GPU unless this is three numbers, like 10.3.0. "
                              "llmhip does not need it: unset " OVERRIDE ".",
                     printable(value).text);
    snprintf(target, sizeof target, "gfx%u%x%x", major, minor, step);
    if (gpu_has_code(runtime, target)) return;
    warn(OVERRIDE "=%s is ignored: it makes every GPU pose as %s, and this binary is built for %s.",
         printable(value).text, target, runtime->targets);
    unsetenv(OVERRIDE);
}

// Under WSL2 the runtime reaches the GPU through librocdxg, but before ROCm 7.13 only if it is told to.
// Older WSL builds have no such library, and must not be sent to look for it.
static void enable_dxg(void) {
    if (dlopen("librocdxg.so", RTLD_LAZY)) setenv("HSA_ENABLE_DXG_DETECTION", "1", 0);
}

// Whether a `real` GPU has all the instructions and registers that code for `posed` takes for granted.
static bool may_pose_as(const char *real, const char *posed) {
    static const char *const prefixes[][2] = {
        {"gfx101", "gfx1010"},  {"gfx103", "gfx103"},   {"gfx1101", "gfx1100"}, {"gfx1103", "gfx1102"},
        {"gfx1151", "gfx1100"}, {"gfx1152", "gfx1150"}, {"gfx120", "gfx120"},
    };
    for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++)
        if (strstr(real, prefixes[i][0]) && strstr(posed, prefixes[i][1])) return true;
    return strcmp(real, posed) == 0;
}

// ---- Choosing

// Discrete GPUs are of a higher class than integrated ones, and among each, those that we have kernels for.
static int class_of(const GpuInfo *info) {
    const KfdGpu *node = machine_find(info); // which no override fools
    bool integrated = gpu_is_integrated(info) || (node && gpu_is_integrated(&node->info));
    return 2 * !integrated + gpu_is_described(node ? &node->info : info);
}

// The class comes before having code: a rebuild costs less than a run on the integrated GPU.
static int rank(const GpuRuntime *runtime, const GpuInfo *info) {
    return 2 * class_of(info) + gpu_has_code(runtime, info->target);
}

static int best_of(const GpuRuntime *runtime, const GpuInfo *gpus, int count) {
    int best = 0;
    for (int i = 1; i < count; i++) {
        int lead = rank(runtime, &gpus[i]) - rank(runtime, &gpus[best]);
        bool larger =
            gpus[i].memory_bytes > gpus[best].memory_bytes + (1 << 30); // like cards differ a little
        if (lead > 0 || (lead == 0 && larger)) best = i;
    }
    return best;
}

// Ranks take the GPUs of the best one's class in order, since the slowest sets the pace for all.
static int default_gpu(const GpuRuntime *runtime, const GpuInfo *gpus, int count) {
    int best = best_of(runtime, gpus, count), usable = 0;
    if (own_rank < 0 || count == 1) return best; // a scheduler may show each rank only its own
    for (int i = 0; i < count; i++)
        if (class_of(&gpus[i]) == class_of(&gpus[best]) && usable++ == own_rank) return i;
    gpu_unusable("This machine has %d GPU%s to use%s, too few for a rank each. Start fewer ranks. If they "
                 "are on several machines, give the trainer the number on each with -pg.",
                 usable, usable > 1 ? "s" : "",
                 usable < count ? ", not counting any that is integrated or has no kernels" : "");
}

// HIP stops loading code at the first GPU that it has none for, so one such GPU can spoil the others.
static int hide_gpus_without_code(const GpuRuntime *runtime, int index) {
    if (visibility(VENDOR_AMD).count || getenv(OVERRIDE)) return index;
    GpuInfo gpus[MOST_GPUS];
    int count = 0, with_code = 0;
    for (int i = 0; i < machine()->kfd_count; i++) {
        int error = machine_open_error(machine()->kfd[i].render_node);
        if (error == EACCES) return index; // the runtime is about to fail, and not because of a variable
        if (error) continue;               // the runtime does not count this one
        gpus[count] = machine()->kfd[i].info;
        with_code += gpu_has_code(runtime, gpus[count++].target);
    }
    if (with_code == count || index >= count) return index;
    int chosen = index < 0 ? default_gpu(runtime, gpus, count) : index;
    if (!gpu_has_code(runtime, gpus[chosen].target)) return index;
    char list[MOST_GPUS * sizeof "127,"];
    int length = 0, shown = 0;
    for (int i = 0; i < count; i++) {
        bool is_peer =
            own_rank >= 0 && gpu_has_code(runtime, gpus[i].target); // RCCL copies to those directly
        if (i == chosen) index = shown;
        if (i == chosen || is_peer) length += sprintf(list + length, shown++ ? ",%d" : "%d", i);
    }
    setenv("ROCR_VISIBLE_DEVICES", list, 1);
    return index;
}

static Visibility users_visibility; // from before we added to it

int preflight_prepare(const GpuRuntime *runtime, int index) {
    users_visibility = visibility(runtime->vendor);
    bool may_have_amd = machine()->kfd_count || machine()->wsl;
    if (runtime->vendor != VENDOR_AMD || !may_have_amd) return index;
    if (!machine()->kfd_count) enable_dxg();
    drop_useless_override(runtime);
    return hide_gpus_without_code(runtime, index);
}

static void require_description(const GpuInfo *info, int count) {
    const KfdGpu *node = machine_find(info);
    const GpuInfo *real = node && *node->info.target ? &node->info : info;
    if (gpu_is_described(real)) return;
    gpu_unusable("%s is %s, which llmhip has no kernels for: another target's would give wrong numbers. "
                 "docs/hardware.md lists the targets.%s",
                 printable(info->name).text, printable(real->target).text,
                 count > 1 ? " Choose another GPU with --device gpu:N." : "");
}

static void require_real_target(const GpuInfo *info) {
    const KfdGpu *node = machine_find(info);
    if (!node || !*node->info.target || may_pose_as(node->info.target, info->target)) return;
    gpu_unusable(OVERRIDE " makes this %s pose as %s, whose code can hang it or give wrong numbers. llmhip "
                          "does not need that: unset " OVERRIDE
                          ", and run: make train_gpt2amd AMDGPU_TARGETS=%s",
                 node->info.target, printable(info->target).text, node->info.target);
}

static void require_code(const GpuRuntime *runtime, const GpuInfo *info) {
    if (gpu_has_code(runtime, info->target)) return;
    Printable name = printable(info->name), target = printable(info->target);
    bool amd = runtime->vendor == VENDOR_AMD;
    if (!amd && !gpu_has_code(&(GpuRuntime){.vendor = VENDOR_NVIDIA, .targets = "sm_80"}, info->target))
        gpu_unusable(
            "%s is %s, which has no bf16 tensor cores. llmhip needs sm_80 or later: an RTX 30 series "
            "card, an A100 or newer.",
            name.text, target.text);
    gpu_unusable("%s is %s, but this binary has code only for %s. Run: make %s=%s", name.text, target.text,
                 runtime->targets, amd ? "train_gpt2amd AMDGPU_TARGETS" : "train_gpt2cu CUDA_ARCH",
                 amd ? target.text : target.text + strlen("sm_"));
}

int preflight_choose(const GpuRuntime *runtime, const GpuInfo *gpus, int count, int index) {
    if (index >= count)
        gpu_unusable("--device gpu:%d: the last GPU is gpu:%d%s%s. Leave the number out to get the best one.",
                     index, count - 1, users_visibility.count ? ", given " : "", users_visibility.text);
    if (index < 0) index = default_gpu(runtime, gpus, count);
    if (runtime->vendor == VENDOR_AMD) {
        require_description(&gpus[index], count);
        require_real_target(&gpus[index]);
    }
    require_code(runtime, &gpus[index]);
    return index;
}

void preflight_check_memory(const GpuInfo *info, size_t free_bytes, size_t wanted) {
    static bool warned;
    bool in_the_way = free_bytes < wanted && wanted <= info->memory_bytes;
    if (warned || (!in_the_way && free_bytes >= info->memory_bytes / 4 * 3)) return;
    warned = true;
    char *holders = machine_memory_holders(machine_find(info));
    warn("other programs hold %zu of the %zu MiB on %s%s%s. Stop them if this run does not fit.",
         (info->memory_bytes - free_bytes) >> 20, info->memory_bytes >> 20, printable(info->name).text,
         *holders ? ": " : "", holders);
    free(holders);
}

// ---- Why the runtime has no GPU

static void require_access(const char *path) {
    int error = machine_open_error(path);
    if (error == EACCES && machine()->container)
        gpu_unusable(
            "%s: permission denied. Start the container with --group-add %ld, the group that owns it "
            "(with Podman, --group-add keep-groups).",
            path, machine_group_of(path));
    if (error == EACCES)
        gpu_unusable("%s: permission denied. Run \"sudo usermod -aG render,video $USER\", then log in again.",
                     path);
    if (error == EPERM || (error == ENOENT && machine()->container))
        gpu_unusable(
            "%s was not passed into this container or job, though the host has an AMD GPU. " PASS_DEVICES,
            path);
    if (error)
        gpu_unusable(
            "%s: %s, though the driver lists an AMD GPU. On a host, see \"sudo dmesg | grep -e amdgpu "
            "-e kfd\". Otherwise: " PASS_DEVICES,
            path, strerror(error));
}

// The runtime skips a render node that is absent or withheld, but gives up at one that is forbidden.
static void require_render_node(void) {
    bool any_opens = false;
    for (int i = 0; i < machine()->kfd_count; i++) {
        int error = machine_open_error(machine()->kfd[i].render_node);
        if (error == EACCES) require_access(machine()->kfd[i].render_node);
        any_opens |= !error;
    }
    if (!any_opens) require_access(machine()->kfd[0].render_node);
}

static void blame_visibility(void) {
    if (users_visibility.count == 2)
        gpu_unusable(
            "%s hide every GPU: the second counts from 0 among those that the first leaves. Unset one.",
            users_visibility.text);
    if (users_visibility.count == 1)
        gpu_unusable("%s hides every GPU. Unset it, or list GPUs by number from 0, with no spaces.",
                     users_visibility.text);
}

static void explain_amd(const GpuRuntime *runtime, const char *error_name) {
    const Machine *m = machine();
    if (m->kfd_count) {
        require_access("/dev/kfd");
        require_render_node();
        blame_visibility();
        gpu_unusable(
            "The driver lists an AMD GPU (%s), but %s finds none (%s). The runtime is probably too old "
            "or too new for the card: install a ROCm that supports it. RDNA 3 and later, and MI300, need "
            "ROCm 6 or 7. AMD_LOG_LEVEL=1 shows more.",
            *m->kfd[0].info.target ? m->kfd[0].info.target : "which this old kernel does not name",
            runtime->version, error_name);
    }
    if (m->withheld_count)
        gpu_unusable(
            "The host has an AMD GPU, but it was not passed into this container or job. " PASS_DEVICES);
    if (m->wsl) {
        blame_visibility();
        gpu_unusable(
            "This is WSL2, where GPUs are behind /dev/dxg, and %s finds none there (%s). For an AMD "
            "card, install AMD's Windows driver for WSL2 and the WSL build of ROCm. For NVIDIA, run: "
            "make train_gpt2cu",
            runtime->version, error_name);
    }
    if (m->amd_on_bus && strcmp(m->amd_driver, "amdgpu") == 0)
        gpu_unusable(
            "amdgpu drives this AMD GPU, but has left it out of compute (KFD), as it does with very old "
            "cards and firmware. \"sudo dmesg | grep kfd\" says why.");
    if (m->amd_on_bus)
        gpu_unusable(
            "The PCI bus has an AMD GPU, but its driver is %s, not amdgpu. On the host, run \"sudo "
            "modprobe amdgpu\" and read \"sudo dmesg | grep amdgpu\"; Secure Boot can block the module.",
            printable(*m->amd_driver ? m->amd_driver : "missing").text);
    if (m->nvidia_driver)
        gpu_unusable("This machine's GPU is NVIDIA's, and this binary is for AMD. Run: make train_gpt2cu");
}

static void explain_nvidia(const GpuRuntime *runtime, int error, const char *error_name) {
    const Machine *m = machine();
    if (m->nvidia_driver || m->wsl) {
        if (error == GPU_INSUFFICIENT_DRIVER)
            gpu_unusable(
                "The NVIDIA driver's library is missing or too old: this is %s. Update the driver, or "
                "build with an older toolkit: make train_gpt2cu NVCC=/path/to/nvcc",
                runtime->version);
        if (error == GPU_NO_DEVICE) blame_visibility();
        gpu_unusable("%s finds no GPU (%s). See whether nvidia-smi does; after a driver update, reboot.",
                     runtime->version, error_name);
    }
    if (m->nvidia_on_bus && m->container)
        gpu_unusable(
            "The host has an NVIDIA GPU, but it was not passed into this container. Start the container "
            "with --gpus all.");
    if (m->nvidia_on_bus)
        gpu_unusable(
            "The PCI bus has an NVIDIA GPU, but no driver is loaded for it. Install NVIDIA's driver, "
            "reboot, and check with nvidia-smi.");
    if (m->kfd_count)
        gpu_unusable("This machine's GPU is AMD's, and this binary is for NVIDIA. Run: make train_gpt2amd");
}

void preflight_explain_absence(const GpuRuntime *runtime, int error, const char *error_name) {
    if (runtime->vendor == VENDOR_AMD) explain_amd(runtime, error_name);
    if (runtime->vendor == VENDOR_NVIDIA) explain_nvidia(runtime, error, error_name);
}
