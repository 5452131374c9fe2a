// llm.c's files: 256 little-endian int32 of header, then a payload. Every failure exits, naming the file.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

enum { HEADER_INTS = 256, HEADER_BYTES = 4 * HEADER_INTS };

typedef enum {
    MAGIC_MODEL = 20240326,
    MAGIC_DEBUG_STATE = 20240327,
    MAGIC_TOKENIZER = 20240328,
    MAGIC_SHARD = 20240520,
    MAGIC_EVAL = 20240522,
    MAGIC_OPTIMIZER_STATE = 20240527,
    MAGIC_WIDE_SHARD = 20240801,
    MAGIC_RECORDS = 20261230,
    MAGIC_PAIRS = 20261231,
} Magic;

// After its length, this is how a .safetensors model that we write begins.
#define SAFETENSORS_START "{\"__metadata__\":{\"score\":"

bool is_magic(int32_t word);

typedef struct {
    const char *path;
    FILE *stream;
    int64_t payload_start, payload_bytes;
    int32_t header[HEADER_INTS];
} InputFile;

// `remedy` says how to get a good file of this kind.
InputFile input_open(const char *path, Magic magic, const char *remedy);
// The same for a file that lies inside another, or with 0 `bytes`, that is all of it.
InputFile input_open_within(const char *path, int64_t start, int64_t bytes, Magic magic, const char *remedy);
InputFile input_open_headerless(const char *path, Magic magic, const char *remedy);
void input_seek(InputFile *file, int64_t payload_offset);
void input_read(InputFile *file, void *data, size_t bytes);
// Of the header and the start of the payload, after which it leaves the file.
uint32_t input_checksum(InputFile *file, int64_t payload_bytes);
// From 16 bits to 32, in place.
void widen_ids(uint32_t *ids, size_t count);
void input_close(InputFile *file);

// Written under a temporary name, so that the real one never holds half a file. Finishing replaces whatever
// has the real name, so the caller must know that to be ours.
#define UNFINISHED ".partial"
typedef struct {
    char *path, *temporary_path;
    FILE *stream;
    uint32_t checksum; // of all that has been written
} OutputFile;

OutputFile output_create(const char *path, Magic kind, const void *header, size_t header_bytes);
void output_write(OutputFile *file, const void *data, size_t bytes);
void output_finish(OutputFile *file);
void output_discard(OutputFile *file);

// Whether it is a plain file that is empty, or starts as ours of that kind do: all that our writing can
// leave.
bool is_of_kind(const char *path, Magic magic);
void remove_if_of_kind(const char *path, Magic magic);
