// Runs GPU kernels and the CPU back end on the same made-up tensors, and compares what they leave.
#pragma once

#include "../ops.h"

// Every kernel of the open GPU, in both precisions. Prints a table, and returns whether all agree.
bool self_test(int gpu_index, const Backend *cpu);

// A few small products and an attention: all that uses the matrix instruction. Exits unless they agree.
void self_test_briefly(const Backend *gpu, const Backend *cpu);
