// The file that --dump-state names. The command may be repeated, but replaces no other contents.
#pragma once

#include "../model/model.h"
#include "file.h"

// Exits if something else has that name.
void debug_state_check_path(const char *path);

// Writes llm.c's header. The inputs, targets and logits are to follow.
OutputFile debug_state_create(const char *path, int B, int T);
void debug_state_finish(OutputFile *file, const Model *model, float loss); // with the gradients
