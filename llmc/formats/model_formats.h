// What model_file.c needs of each format.
#pragma once

#include "model_file.h"

typedef struct {
    const Config *config;
    const Tensors *tensors;
    Precision precision;
    ModelNotes notes;
    uint32_t checksum;
} ModelHeader;

typedef struct {
    const char *suffix;
    bool has_padding; // the rows of the vocabulary that are not used
    void (*open)(ModelFile *model_file, const char *path);
    // The tensors are to follow, in the order of their table.
    OutputFile (*create)(const char *path, const ModelHeader *header);
    uint32_t (*shape_checksum)(const ModelHeader *header);
    size_t (*spell_score)(Score score, char bytes[32]); // always in as many bytes
} ModelFormat;

extern const ModelFormat llm_c_format, safetensors_format;
