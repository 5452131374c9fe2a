#include "fiber.h"

#include <sys/mman.h>

#include "emulator.h"
#include "sanitizer.h"

// Pushes the registers that a call must preserve, changes stacks, and pops the other fiber's.
extern "C" void swap_stacks(void **save, void *load);

#if defined(__x86_64__)
asm(R"(
    .pushsection .text
    .globl swap_stacks
swap_stacks:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection)");
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;
#elif defined(__aarch64__)
asm(R"(
    .pushsection .text
    .globl swap_stacks
swap_stacks:
    stp x29, x30, [sp, -160]!
    stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]; stp x23, x24, [sp, 48]; stp x25, x26, [sp, 64]; stp x27, x28, [sp, 80]
    stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
    mov x2, sp; str x2, [x0]
    mov sp, x1
    ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
    ldp x19, x20, [sp, 16]; ldp x21, x22, [sp, 32]; ldp x23, x24, [sp, 48]; ldp x25, x26, [sp, 64]; ldp x27, x28, [sp, 80]
    ldp x29, x30, [sp], 160
    ret
    .popsection)");
constexpr int FRAME_WORDS = 20, RETURN_WORD = 1;
#else
#error "The emulator's fibers are written for x86-64 and AArch64."
#endif

namespace emulator {

static Fiber *previous;
static void (*fiber_body)();

// Tells AddressSanitizer that the switch is over. That is also how the first fiber learns the host's stack.
static void arrive(void *fake_stack) {
    __sanitizer_finish_switch_fiber(fake_stack, &previous->stack, &previous->stack_bytes);
}

static void start() {
    arrive(nullptr);
    fiber_body();
}

Fiber create_fiber(void (*body)()) {
    constexpr size_t STACK_BYTES = 1 << 19, FENCE_BYTES = 1 << 16;
    void *stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stack == MAP_FAILED) fault("no memory for a fiber's stack");
    mprotect(stack, FENCE_BYTES, PROT_NONE);
    static size_t created;
    size_t stagger = created++ % 64 * 1088; // or every lane's registers would fall in the same cache sets
    void **frame =
        reinterpret_cast<void **>(static_cast<char *>(stack) + STACK_BYTES - stagger) - FRAME_WORDS;
    frame[RETURN_WORD] = reinterpret_cast<void *>(start);
    fiber_body = body;
    return {frame, stack, STACK_BYTES};
}

void switch_fiber(Fiber &from, Fiber &to) {
    void *fake_stack = nullptr;
    previous = &from;
    __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
    swap_stacks(&from.stack_pointer, to.stack_pointer);
    arrive(fake_stack);
}

} // namespace emulator
