// llm.c's model file: the shape, then every parameter in fp32 or bf16.
#pragma once

#include "../model.h"
#include "../ops.h"
#include "file.h"

bool is_model_path(const char *text);

// Reads only the header, and checks it against the file's size.
Config model_file_config(const char *path);
// Exits at a weight that is not finite, or if the file has a checksum that is wrong. `sink` may be NULL.
void model_file_read(const char *path, WeightSink *sink, void *context);
uint32_t model_file_checksum(const char *path); // of all its bytes

// What the best model of a run is marked with, in slots that llm.c does not read. In other models it is zero.
typedef struct {
    int32_t step;
    float loss;
} Score;
Score model_file_score(const char *path);
void model_file_rescore(const char *path, Score score);

// A header's checksum is this, continued over the parameters. It leaves out the score.
uint32_t model_file_shape_checksum(const Config *config, Precision precision);

// Writes the header. The parameters are to follow.
OutputFile model_file_create(const char *path, const Config *config, Precision precision, Score score,
                             uint32_t checksum);
