// Runs a launch: sets up each block's waves as the hardware would, and steps them from barrier to barrier.
// tinygrad's own loop is in Python, gives all waves the same scratch, and starts registers and LDS at zero.
#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "wave.h"

// program.py has a twin of each of these.
typedef enum { UNKNOWN, COMPILED, CORRECTED, BARRIER, END } Kind;

typedef struct {
    Kind kind;
    int bytes;
    void *function;
    bool whole_wave; // it reads every lane, so every lane must be active
    int buffers[6];  // which of advance()'s buffers a COMPILED function takes
} Step;

typedef struct {
    uint64_t code, code_bytes, entry, arguments;
    Step *steps;                    // one for each word of the code
    void (*prepare)(uint64_t word); // fills a step, when it is first reached
    int blocks, threads, lanes, lds_bytes, scratch_bytes;
    int block_register;
    uint64_t executed, last_address; // results
} Dispatch;

typedef enum { DONE, CANNOT_EXECUTE, BAD_ACCESS, BAD_JUMP, ENDLESS, LANES_OFF, NO_MEMORY } Outcome;

// tinygrad reads and rewrites LDS at an inactive lane's address too, whatever that is.
static const size_t LDS_REACH = (size_t)1 << 33;
static const uint64_t MOST_STEPS_IN_BLOCK = 1000000000;
static sigjmp_buf escape;

static void on_bad_access(int signal) {
    (void)signal;
    siglongjmp(escape, BAD_ACCESS);
}

// Whatever the hardware leaves undefined is all ones: NaN, or an address that faults.
static void start(Wave *wave, const Dispatch *dispatch, int block, int first_thread) {
    static const float FLOATS[] = {0.5f, -0.5f, 1, -1, 2, -2, 4, -4, 0.15915494f};
    memset(wave, 0xff, sizeof *wave);
    memset(&wave->scalar[VCC], 0, (SCALARS - VCC) * sizeof(uint32_t));
    for (int i = 0; i <= 80; i++) wave->scalar[FIRST_CONSTANT + i] = i <= 64 ? i : 64 - i;
    memcpy(&wave->scalar[240], FLOATS, sizeof FLOATS);

    wave->lanes = dispatch->lanes;
    uint64_t active = 0;
    for (int lane = 0; lane < wave->lanes && first_thread + lane < dispatch->threads; lane++) {
        wave->vector[lane] = first_thread + lane;
        active |= (uint64_t)1 << lane;
    }
    write_pair(wave, EXEC, active);
    write_pair(wave, PC, dispatch->entry);
    write_pair(wave, 0, dispatch->arguments);
    wave->scalar[dispatch->block_register] = block;
    wave->scalar[SCRATCH_STRIDE] = dispatch->scratch_bytes;
}

// Runs a wave past its next barrier. False if it has reached its end instead.
static bool advance(Wave *wave, Dispatch *dispatch, void *lds, void *scratch, uint64_t limit) {
    void *buffers[] = {wave->scalar, wave->vector, NULL, lds, scratch, wave->accumulator};
    for (; dispatch->executed < limit; dispatch->executed++) {
        uint64_t address = read_pair(wave, PC);
        if (address - dispatch->code >= dispatch->code_bytes) siglongjmp(escape, BAD_JUMP);
        dispatch->last_address = address - dispatch->code;
        Step *step = &dispatch->steps[dispatch->last_address / 4];
        if (step->kind == UNKNOWN) dispatch->prepare(dispatch->last_address / 4);
        if (step->whole_wave && read_pair(wave, EXEC) != UINT64_MAX >> (64 - wave->lanes))
            siglongjmp(escape, LANES_OFF);

        const int *which = step->buffers;
        switch (step->kind) {
        case UNKNOWN: siglongjmp(escape, CANNOT_EXECUTE);
        case END: return false;
        case BARRIER: write_pair(wave, PC, address + step->bytes); return true;
        case CORRECTED:
            write_pair(wave, PC, address + step->bytes);
            ((Correction *)step->function)(wave, (const uint32_t *)address);
            break;
        case COMPILED: // the calling convention lets a function ignore arguments that it has no use for
            ((void (*)(void *, void *, void *, void *, void *, void *))step->function)(
                buffers[which[0]], buffers[which[1]], buffers[which[2]], buffers[which[3]], buffers[which[4]],
                buffers[which[5]]);
        }
    }
    siglongjmp(escape, ENDLESS);
}

static Outcome run_blocks(Dispatch *dispatch, Wave *waves, int count, void *lds, char *scratch) {
    Outcome outcome = sigsetjmp(escape, true);
    if (outcome != DONE) return outcome;
    size_t wave_scratch = (size_t)dispatch->lanes * dispatch->scratch_bytes;
    for (int block = 0; block < dispatch->blocks; block++) {
        memset(lds, 0xff, dispatch->lds_bytes);
        for (int i = 0; i < count; i++) start(&waves[i], dispatch, block, i * dispatch->lanes);
        uint64_t limit = dispatch->executed + MOST_STEPS_IN_BLOCK;
        for (bool running = true; running;) {
            running = false;
            for (int i = 0; i < count; i++)
                running |= advance(&waves[i], dispatch, lds, scratch + i * wave_scratch, limit);
        }
    }
    return DONE;
}

Outcome run(Dispatch *dispatch) {
    int count = (dispatch->threads + dispatch->lanes - 1) / dispatch->lanes;
    size_t bytes = count * (sizeof(Wave) + (size_t)dispatch->lanes * dispatch->scratch_bytes) + LDS_REACH;
    Wave *waves =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (waves == MAP_FAILED) return NO_MEMORY;
    char *lds = (char *)(waves + count);

    struct sigaction handler = {.sa_handler = on_bad_access}, before;
    sigaction(SIGSEGV, &handler, &before);
    Outcome outcome = run_blocks(dispatch, waves, count, lds, lds + LDS_REACH);
    sigaction(SIGSEGV, &before, NULL);

    munmap(waves, bytes);
    return outcome;
}
