// llm.c's model file: the shape, then every parameter in fp32 or bf16.
#pragma once

#include "../model.h"
#include "../ops.h"
#include "file.h"

bool is_model_path(const char *text);

// Reads only the header, and checks it against the file's size.
Config model_file_config(const char *path);
void model_file_read(const char *path, WeightSink *sink, void *context);

// Writes the header. The parameters are to follow.
OutputFile model_file_create(const char *path, const Config *config, Precision precision);
