// The folder that -o names.
#pragma once

#include "tokenizer.h"

// Creates it, starts its main.log and puts the tokenizer in it. Exits if it holds an earlier run's model.
void run_folder_create(const char *folder, const Tokenizer *tokenizer);

// For free().
char *run_folder_model_path(const char *folder, int step);
