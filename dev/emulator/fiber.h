// Threads of control that hand over to each other explicitly. A matrix instruction costs a switch for every
// lane, which rules out ucontext: it makes a system call each time.
#pragma once

#include <cstddef>

namespace emulator {

struct Fiber {
    void *stack_pointer = nullptr;
    const void *stack = nullptr; // its lowest address
    size_t stack_bytes = 0;
};

// `body` starts at the first switch to the fiber, and must never return.
Fiber create_fiber(void (*body)());
void switch_fiber(Fiber &from, Fiber &to);

} // namespace emulator
