#include "file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../fail.h"

static const char *kind_of_file(int32_t magic) {
    switch (magic) {
    case MAGIC_MODEL: return "a model";
    case MAGIC_DEBUG_STATE: return "a debug state";
    case MAGIC_TOKENIZER: return "a tokenizer";
    case MAGIC_SHARD: return "a token shard";
    case MAGIC_EVAL: return "an evaluation set";
    case MAGIC_OPTIMIZER_STATE: return "an optimizer state";
    case MAGIC_LLAMA_SHARD: return "a Llama 3 shard";
    default: return "in none of llm.c's formats";
    }
}

InputFile input_open(const char *path, Magic magic, const char *remedy) {
    struct stat status;
    if (stat(path, &status) != 0) fail(EXIT_BAD_INPUT, "%s: %s. %s", path, strerror(errno), remedy);
    if (!S_ISREG(status.st_mode))
        fail(EXIT_BAD_INPUT, "%s: is %s, but %s is needed. %s", path,
             S_ISDIR(status.st_mode) ? "a folder" : "not a plain file", kind_of_file(magic), remedy);
    if (status.st_size < HEADER_BYTES)
        fail(EXIT_BAD_INPUT, "%s: has %lld bytes, too few for the header of %s. %s", path,
             (long long)status.st_size, kind_of_file(magic), remedy);

    InputFile file = {
        .path = path, .stream = fopen(path, "rb"), .payload_bytes = status.st_size - HEADER_BYTES};
    if (!file.stream) fail(EXIT_BAD_INPUT, "%s: %s. Check who may read it.", path, strerror(errno));
    input_read(&file, file.header, HEADER_BYTES);
    if (file.header[0] != (int32_t)magic)
        fail(EXIT_BAD_INPUT, "%s: is %s, but %s is needed. %s", path, kind_of_file(file.header[0]),
             kind_of_file(magic), remedy);
    return file;
}

void input_seek(InputFile *file, int64_t payload_offset) {
    if (fseeko(file->stream, HEADER_BYTES + payload_offset, SEEK_SET) != 0)
        fail(EXIT_BAD_INPUT, "%s: %s.", file->path, strerror(errno));
}

void input_read(InputFile *file, void *data, size_t bytes) {
    if (fread(data, 1, bytes, file->stream) != bytes)
        fail(EXIT_BAD_INPUT, "%s: %s. Copy or make it again.", file->path,
             ferror(file->stream) ? strerror(errno) : "ends before its header says it should");
} // NOLINT(clang-analyzer-unix.Stream): it takes a read into the header to overwrite the whole struct

void input_close(InputFile *file) {
    if (file->stream) fclose(file->stream);
    file->stream = NULL;
}

__attribute__((noreturn)) static void abandon(OutputFile *file) {
    const char *cause = strerror(errno);
    unlink(file->temporary_path);
    fail(EXIT_BAD_INPUT, "%s: cannot be written: %s. Check the folder and its free space.", file->path,
         cause);
}

OutputFile output_create(const char *path, const int32_t header[HEADER_INTS]) {
    OutputFile file = {.path = format_text("%s", path), .temporary_path = format_text("%s.partial", path)};
    file.stream = fopen(file.temporary_path, "wb");
    if (!file.stream) abandon(&file);
    output_write(&file, header, HEADER_BYTES);
    return file;
}

void output_write(OutputFile *file, const void *data, size_t bytes) {
    if (fwrite(data, 1, bytes, file->stream) != bytes) abandon(file);
}

void output_finish(OutputFile *file) {
    if (fflush(file->stream) != 0 || fsync(fileno(file->stream)) != 0 || fclose(file->stream) != 0 ||
        rename(file->temporary_path, file->path) != 0)
        abandon(file);
    free(file->path);
    free(file->temporary_path);
}

bool make_folders(const char *folder) {
    char *path = format_text("%s/", folder);
    bool made = true;
    for (char *slash = strchr(path + 1, '/'); slash && made; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        made = mkdir(path, 0777) == 0 || errno == EEXIST;
        *slash = '/';
    }
    free(path);
    return made;
}
