// Model files: llm.c's .bin for GPT-2, and .safetensors for any model or its adapters. The suffix tells
// which. A file of adapters holds nothing of their base.
#pragma once

#include "../model/model.h"
#include "file.h"

// What the best model of a run is marked with. In other models it is zero.
typedef struct {
    int32_t step;
    float loss;
} Score;

// What a file says beside its tensors.
typedef struct {
    const char *origin; // or NULL
    Score score;
    uint32_t base_checksum;
} ModelNotes;

// Where a tensor's rows lie in the file.
typedef struct {
    int64_t start;
    int rows;
    Precision precision;
} Stored;

typedef struct {
    InputFile file;
    Config config;
    Lora lora;
    uint32_t base_checksum; // of all the bytes of the model file that its adapters go with
    Tensors tensors;
    Stored *stored; // for each of them
    bool in_bf16;   // all its matrices are
    char *origin;   // the config.json that it came from, which only Python reads; or NULL

    Score score;
    int64_t score_start;
    bool has_checksum;
    uint32_t checksum, shape_checksum; // the first is the second, continued over the tensors
    int64_t tokenizer_start, tokenizer_bytes;
} ModelFile;

bool is_model_path(const char *text);
bool is_safetensors_path(const char *text);

// Reads only the header, and checks it against the file's size.
ModelFile model_file_open(const char *path);
void model_file_close(ModelFile *model_file);
Config model_file_config(const char *path);

// Exits at a weight that is not finite, or if the file has a checksum that is wrong. `sink` may be NULL.
void model_file_read(const char *path, WeightSink *sink, void *context);
// The same for bare tensors, end to end in the order of their table, so that a model that Python converts
// needs no copy on disk. They are in fp32, but the matrices may be `in_bf16`.
void model_pipe_read(const char *path, const Config *config, bool in_bf16, WeightSink *sink, void *context);
uint32_t model_file_checksum(const char *path); // of all its bytes
// `from` must still have that checksum. The copy is read-only.
void model_file_copy(const char *to, const char *from, uint32_t checksum);
// In place of such a copy, makes a hard link to an earlier one. False if it cannot, or if the bytes differ.
bool model_file_link(const char *to, const char *earlier, const char *from, uint32_t checksum);
void model_file_rescore(const char *path, Score score);

// Any `masters` are the parameters in fp32, on the device, and make the file fp32. Returns a tensor that
// holds a value that is not finite, having written nothing; or NULL.
const Tensor *model_file_write(const char *path, const Model *model, const float *masters, ModelNotes notes,
                               uint32_t *file_checksum);
