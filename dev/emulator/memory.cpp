// Device memory: full of NaNs when new, fenced by unmapped pages, and unmapped whenever the host has control.
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <map>

#include "emulator.h"
#include "sanitizer.h"

namespace emulator {

static std::map<char *, size_t> allocations, guards; // from the start to the size
static size_t bytes_in_use;
static bool device_has_control;

static const size_t PAGE = size_t(sysconf(_SC_PAGESIZE)), FENCE = 256 * PAGE;
static size_t whole_pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

// A signalling NaN in fp32 and in bf16: reading it spoils a result, and adding to it changes it.
static char canary(const char *address) {
    return char(reinterpret_cast<uintptr_t>(address) % 2 ? 0xff : 0xa5);
}

static void on_segmentation_fault(int, siginfo_t *info, void *) {
    if (device_has_control) fault("an access to %p, outside device memory", info->si_addr);
    if (is_device_memory(info->si_addr, 1)) fault("the host touched device memory at %p", info->si_addr);
    signal(SIGSEGV, SIG_DFL);
}

static void watch_for_faults() {
    static char stack[1 << 18];
    stack_t alternate = {};
    alternate.ss_sp = stack;
    alternate.ss_size = sizeof stack;
    struct sigaction action = {};
    action.sa_sigaction = on_segmentation_fault;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    stack_t present;
    sigaltstack(nullptr, &present);
    if (present.ss_flags & SS_DISABLE) sigaltstack(&alternate, nullptr);
    sigaction(SIGSEGV, &action, nullptr);
}

void set_device_access(bool allowed) {
    device_has_control = allowed;
    for (auto [start, bytes] : allocations)
        mprotect(start, whole_pages(bytes), allowed ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void *allocate(size_t bytes) {
    if (bytes > MEMORY_BYTES - bytes_in_use) return nullptr;
    void *mapping =
        mmap(nullptr, whole_pages(bytes) + 2 * FENCE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return nullptr;
    watch_for_faults();
    char *start = static_cast<char *>(mapping) + FENCE;
    madvise(start, whole_pages(bytes), MADV_HUGEPAGE); // or mapping a workspace takes longer than the kernels
    allocations[start] = bytes;
    bytes_in_use += bytes;
    set_device_access(true);
    memset(start, 0xff, bytes);
    guard(start + bytes, whole_pages(bytes) - bytes);
    return start;
}

bool release(void *memory) {
    auto allocation = allocations.find(static_cast<char *>(memory));
    if (allocation == allocations.end()) return false;
    auto [start, bytes] = *allocation;
    guards.erase(guards.lower_bound(start), guards.upper_bound(start + bytes));
    ASAN_UNPOISON_MEMORY_REGION(start, whole_pages(bytes));
    munmap(start - FENCE, whole_pages(bytes) + 2 * FENCE);
    bytes_in_use -= bytes;
    allocations.erase(allocation);
    return true;
}

bool is_device_memory(const void *start, size_t bytes) {
    char *first = static_cast<char *>(const_cast<void *>(start));
    auto after = allocations.upper_bound(first);
    if (after == allocations.begin()) return false;
    auto [base, size] = *std::prev(after);
    return size_t(first - base) + bytes <= size;
}

void guard(void *gap, size_t bytes) {
    char *start = static_cast<char *>(gap);
    set_device_access(true);
    for (char *byte = start; byte < start + bytes; byte++) *byte = canary(byte);
    set_device_access(false);
    ASAN_POISON_MEMORY_REGION(start, bytes);
    guards[start] = bytes;
}

__attribute__((no_sanitize("address"))) void check_guards() {
    for (const auto &[start, bytes] : guards)
        for (size_t i = 0; i < bytes; i++)
            if (start[i] != canary(start + i)) fault("a write %zu bytes past the end of a tensor", i);
}

} // namespace emulator
