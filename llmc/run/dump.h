// --dump-state: llm.c's debug state, which llmhip parity compares with PyTorch. It has the first batch and
// its logits, then the first step's loss and gradients.
#pragma once

#include "passes.h"

void dump_state(const Passes *passes, const Optimizer *optimizer, Job *job, const char *path);
