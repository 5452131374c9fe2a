// Counts each launch's traffic and LDS bank conflicts. With LLMHIP_EMU_COUNTS=FILE, every
// launch adds a line of JSON to that file.
//
// No cache is assumed: a byte that two threads load counts twice, as does a 128-byte line that two
// instructions load from. Only chiplet_lines counts a line once for each chiplet, as if its L2 held them all.
// first_channels is how many memory channels the blocks' first loads meet, of 16 that take 256 bytes in turn.
// The counts leave out each row's few scalars, such as a token id or a mean.
//
// LDS has 32 banks of 4 bytes and serves 128
// bytes a cycle, so an instruction takes its lanes in groups, and a group whose lanes want different words of
// one bank takes extra cycles. Those are the conflicts.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <vector>

#include "emulator.h"

namespace emulator {

static const char *const path = getenv("LLMHIP_EMU_COUNTS");
const bool counting = path != nullptr;

struct Access {
    uintptr_t address;
    size_t bytes;
    bool is_store;
};

static std::vector<Access> lds_accesses[64]; // of each lane, since the wave last met
static std::vector<uintptr_t> global_loads[64];
static std::set<std::pair<unsigned, uintptr_t>> chiplet_lines;
static std::map<unsigned, uintptr_t> first_loads; // of each block's first thread
static size_t global_bytes, loaded_lines, lds_cycles, lds_conflicts;

void count_access(const void *address, size_t bytes, bool is_store) {
    unsigned lane = current_thread % family().wave;
    uintptr_t at = reinterpret_cast<uintptr_t>(address);
    if (is_shared_memory(address)) return lds_accesses[lane].push_back({at, bytes, is_store});
    global_bytes += bytes;
    if (is_store) return;
    global_loads[lane].push_back(at);
    if (current_thread == 0) first_loads.insert({current_block, at});
}

// Lanes go in order, except in CDNA 3's 16-byte loads, which pair lanes 0-3 with 20-23,
// 4-7 with 16-19, and so on.
static int lane_in_turn(int turn, const Access &access) {
    if (strcmp(family().name, "gfx942") != 0 || access.is_store || access.bytes != 16) return turn;
    int first = turn / 32 * 32 + turn % 32 / 8 * 4 + turn % 4;
    return turn % 8 < 4 ? first : first ^ 20;
}

static void count_instruction(size_t index) {
    constexpr size_t BANKS = 32;
    const Access &first = lds_accesses[0][index];
    size_t words = std::max<size_t>(first.bytes / 4, 1);
    for (int group = 0; group < family().wave; group += int(BANKS / words)) {
        std::vector<uintptr_t> wanted[BANKS];
        size_t cycles = 0;
        for (int turn = group; turn < group + int(BANKS / words); turn++) {
            const std::vector<Access> &lane = lds_accesses[lane_in_turn(turn, first)];
            for (size_t i = 0; index < lane.size() && i < words; i++) {
                uintptr_t word = lane[index].address / 4 + i;
                std::vector<uintptr_t> &bank = wanted[word % BANKS];
                if (std::find(bank.begin(), bank.end(), word) == bank.end()) bank.push_back(word);
                cycles = std::max(cycles, bank.size());
            }
        }
        lds_cycles += cycles;
        lds_conflicts += cycles ? cycles - 1 : 0;
    }
}

static void count_lines(size_t index) {
    std::set<uintptr_t> lines;
    for (const std::vector<uintptr_t> &lane : global_loads)
        if (index < lane.size()) lines.insert(lane[index] / 128);
    loaded_lines += lines.size();
    for (uintptr_t line : lines) chiplet_lines.insert({current_block % family().chiplets, line});
}

// The lanes of a wave make the same accesses in the same order, so the n-th of each is one instruction.
void count_wave() {
    for (size_t index = 0; index < lds_accesses[0].size(); index++) count_instruction(index);
    for (std::vector<Access> &lane : lds_accesses) lane.clear();
    for (size_t index = 0; index < global_loads[0].size(); index++) count_lines(index);
    for (std::vector<uintptr_t> &lane : global_loads) lane.clear();
}

static FILE *open_report() {
    FILE *file = fopen(path, "a");
    if (!file) fault("LLMHIP_EMU_COUNTS=%s: cannot be written", path);
    return file;
}

void report_copy(bool to_device, size_t bytes) {
    FILE *file = open_report();
    fprintf(file, "{\"kernel\":\"copy to the %s\",\"bytes\":%zu}\n", to_device ? "device" : "host", bytes);
    fclose(file);
}

void report_counts(const char *kernel, unsigned blocks) {
    std::set<uintptr_t> channels;
    for (auto [block, address] : first_loads) channels.insert(address / 256 % 16);
    FILE *file = open_report();
    fprintf(file,
            "{\"kernel\":\"%s\",\"blocks\":%u,\"global_bytes\":%zu,\"loaded_lines\":%zu,"
            "\"chiplet_lines\":%zu,\"first_channels\":%zu,\"lds_cycles\":%zu,\"lds_conflicts\":%zu}\n",
            kernel, blocks, global_bytes, loaded_lines, chiplet_lines.size(), channels.size(), lds_cycles,
            lds_conflicts);
    fclose(file);
    global_bytes = loaded_lines = lds_cycles = lds_conflicts = 0;
    chiplet_lines.clear();
    first_loads.clear();
}

} // namespace emulator
