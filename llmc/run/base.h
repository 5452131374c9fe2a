// Under LoRA, the frozen model that the adapters go with. A run keeps its own copy, and each file of adapters
// has that copy's checksum, so a base is neither lost nor changed unnoticed.
#pragma once

#include "../formats/model_file.h"
#include "options.h"

typedef struct {
    Lora lora;
    char *source; // a model file or a descriptor, for free(); NULL without LoRA
    uint32_t checksum;
    bool has_adapters; // in -e, so that they are not new
} Base;

// From the flags and from `model`, which is what -e names. Exits if they do not agree.
Base base_open(const Options *options, const ModelFile *model, bool resumes);

// The config of `adapters`, but with the padding that their base has.
Config base_config(const Base *base, const ModelFile *adapters);

// Sees that the folder holds it. One from a descriptor is saved from the device.
void base_keep(Base *base, const Model *model, const char *folder);
