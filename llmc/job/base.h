// Under LoRA, the frozen model that the adapters go with. A run keeps its own copy, and each file of adapters
// has that copy's checksum, so a base is neither lost nor changed unnoticed.
#pragma once

#include "../formats/model_file.h"
#include "../options/options.h"

typedef struct {
    Lora lora;
    char *source; // a model file or a descriptor, for free(); NULL without LoRA
    uint32_t checksum;
    bool has_adapters; // in -e, so that they are not new

    const char *pipe; // from which a descriptor's weights come, with LoRA or without; or NULL
    bool pipe_has_bf16;
} Base;

// From the flags and from `model`, the header of what `name` names. Exits if they do not agree.
Base base_open(const Options *options, const char *name, const ModelFile *model, bool resumes);

// The header of the file that `adapters` go with, closed. Its config is theirs, but for its padding.
ModelFile base_header(const Base *base, const ModelFile *adapters);

// Where in a run's folder the trainer puts it, and then where `llmhip train` does.
enum { OWN_BASE_NAMES = 2, BASE_NAMES = 4 };
extern const char *const base_names[BASE_NAMES];
char *base_find_in(const char *folder); // for free(); or NULL
