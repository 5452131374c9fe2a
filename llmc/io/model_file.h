// llm.c's model file: the shape, then every parameter in fp32 or bf16.
#pragma once

#include "../model.h"
#include "../ops.h"

bool is_model_path(const char *text);

// Reads only the header, and checks it against the file's size.
Config model_file_config(const char *path);
void model_file_read(const char *path, float *parameters);
void model_file_write(const char *path, const Config *config, Precision precision, const void *parameters);
