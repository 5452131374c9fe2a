// Runs GPU kernels and the CPU back end on the same made-up tensors, and compares what they leave.
#pragma once

#include "../ops.h"

// Every kernel of the open GPU, in both precisions. Prints a table, and returns whether all agree.
bool self_test_gpu(int index, const Backend *cpu);
bool self_test_cpu(const Backend *cpu); // likewise, against its portable code

// Every kernel in the GPU's precision, or else a few small GEMMs and an attention: all that uses the
// matrix instruction.
void self_test_or_exit(const Backend *gpu, const Backend *cpu, bool is_thorough);
