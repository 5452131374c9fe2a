// Runs a launch. Blocks go in a random order, and between two barriers each wave runs alone to the end of its
// stretch, in a random order too: the most that a GPU may drift, so a missing barrier shows.
#include <cxxabi.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "emulator.h"
#include "fiber.h"
#include "sanitizer.h"

namespace emulator {

unsigned current_thread, current_block;

// Where a thread stopped: at a wave instruction, at a barrier, or with neither at the kernel's end.
struct Stop {
    WaveInstruction instruction = nullptr;
    const char *file = nullptr;
    int line = 0;

    bool operator!=(const Stop &other) const {
        return instruction != other.instruction || file != other.file || line != other.line;
    }
    std::string describe() const {
        if (file) return "the barrier at " + std::string(file) + ":" + std::to_string(line);
        return instruction ? "an instruction that needs the whole wave" : "the end of the kernel";
    }
};

constexpr unsigned MOST_THREADS = 1024;
static Fiber host, fibers[MOST_THREADS];
static Stop stops[MOST_THREADS];
static void *operands[MOST_THREADS];
static const Launch *running;
static unsigned last_in_wave;
static std::mt19937 chance;

struct SharedVariable {
    const void *key;
    void *memory;
};
alignas(256) static char lds[1 << 17];
static std::vector<SharedVariable> shared_variables;
static size_t lds_used;

static std::string kernel_name() {
    Dl_info symbol = {};
    dladdr(running->kernel, &symbol);
    char *readable =
        symbol.dli_sname ? abi::__cxa_demangle(symbol.dli_sname, nullptr, nullptr, nullptr) : nullptr;
    std::string name = readable ? readable : "a kernel with no symbol";
    free(readable);
    return name;
}

void fault(const char *format, ...) {
    fflush(stdout);
    fputs("emulator: ", stderr);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    if (running)
        fprintf(stderr, "\n  in %s\n  at block %u, thread %u", kernel_name().c_str(), current_block,
                current_thread);
    fputc('\n', stderr);
    _exit(1);
}

static void stop(Stop where) {
    unsigned thread = current_thread;
    stops[thread] = where;
    switch_fiber(fibers[thread], thread == last_in_wave ? host : fibers[++current_thread]);
}

void barrier(const char *file, int line) { stop({nullptr, file, line}); }

void execute_in_wave(WaveInstruction instruction, void *lane_operands) {
    operands[current_thread] = lane_operands;
    stop({instruction});
}

static void thread_body() {
    for (;;) {
        running->run(running->closure);
        stop({});
    }
}

void *shared_memory(const void *key, size_t bytes, size_t alignment) {
    for (const SharedVariable &variable : shared_variables)
        if (variable.key == key) return variable.memory;
    size_t start = (lds_used + alignment - 1) / alignment * alignment;
    lds_used = start + bytes;
    if (lds_used > family().lds_bytes)
        fault("%zu bytes of LDS, over %s's %zu", lds_used, family().name, family().lds_bytes);
    ASAN_UNPOISON_MEMORY_REGION(lds + start, bytes);
    memset(lds + start, 0xff, bytes);
    return shared_variables.emplace_back(SharedVariable{key, lds + start}).memory;
}

bool is_shared_memory(const void *address) { return address >= lds && address < lds + sizeof lds; }

static void require_same_stop(unsigned first, unsigned other) {
    if (stops[first] != stops[other])
        fault("divergence: thread %u is at %s, but thread %u at %s", first, stops[first].describe().c_str(),
              other, stops[other].describe().c_str());
}

// Runs the wave that begins with thread `first` to its next barrier, or to the end.
static void run_wave(unsigned first) {
    last_in_wave = first + family().wave - 1;
    for (;;) {
        current_thread = first;
        switch_fiber(host, fibers[first]);
        for (unsigned thread = first + 1; thread <= last_in_wave; thread++) require_same_stop(first, thread);
        if (counting) count_wave();
        if (!stops[first].instruction) return;
        stops[first].instruction(operands + first);
    }
}

static void run_block(std::vector<unsigned> &waves) {
    shared_variables.clear();
    ASAN_POISON_MEMORY_REGION(lds, lds_used);
    lds_used = 0;
    do {
        std::shuffle(waves.begin(), waves.end(), chance);
        for (unsigned first : waves) run_wave(first);
        for (unsigned first : waves) require_same_stop(0, first);
    } while (stops[0].file);
}

void run(const Launch &launch) {
    running = &launch;
    if (launch.threads % family().wave)
        fault("a block of %u threads ends in a part of a wave", launch.threads);
    std::vector<unsigned> waves, blocks(launch.blocks);
    for (unsigned thread = 0; thread < launch.threads; thread++) {
        if (!fibers[thread].stack) fibers[thread] = create_fiber(thread_body);
        if (thread % family().wave == 0) waves.push_back(thread);
    }
    std::iota(blocks.begin(), blocks.end(), 0);
    std::shuffle(blocks.begin(), blocks.end(), chance);
    ASAN_POISON_MEMORY_REGION(lds, sizeof lds);
    for (unsigned block : blocks) {
        current_block = block;
        run_block(waves);
    }
    check_guards();
    if (counting) report_counts(kernel_name().c_str(), launch.blocks);
    running = nullptr;
}

} // namespace emulator
