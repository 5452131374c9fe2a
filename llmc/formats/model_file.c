#include "model_file.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../base/checksum.h"
#include "../base/fail.h"
#include "../base/paths.h"
#include "model_formats.h"

enum { PIECE = 1 << 17 }; // which stays in the cache while it is checked and converted

static bool has_suffix(const char *text, const ModelFormat *format) {
    size_t length = strlen(text), suffix = strlen(format->suffix);
    return length >= suffix && strcmp(text + length - suffix, format->suffix) == 0;
}

bool is_safetensors_path(const char *text) { return has_suffix(text, &safetensors_format); }

static const ModelFormat *format_of(const char *path) {
    return is_safetensors_path(path) ? &safetensors_format : &llm_c_format;
}

bool is_model_path(const char *text) { return has_suffix(text, format_of(text)); }

// ---- Reading

ModelFile model_file_open(const char *path) {
    ModelFile m = {.in_bf16 = true};
    format_of(path)->open(&m, path);
    for (int i = 0; i < m.tensors.count; i++)
        if (m.tensors.items[i].is_matrix && m.stored[i].precision != PRECISION_BF16) m.in_bf16 = false;
    return m;
}

void model_file_close(ModelFile *model_file) {
    input_close(&model_file->file);
    tensors_free(&model_file->tensors);
    free(model_file->stored);
    free(model_file->origin);
}

Config model_file_config(const char *path) {
    ModelFile model_file = model_file_open(path);
    model_file_close(&model_file);
    return model_file.config;
}

static size_t next_piece(size_t done, size_t total) { return total - done < PIECE ? total - done : PIECE; }

// The first loop has no early exit, so that it becomes vector code.
static size_t first_not_finite(const float *values, size_t count) {
    int faults = 0;
    for (size_t i = 0; i < count; i++) faults |= !isfinite(values[i]);
    size_t first = faults ? 0 : count;
    while (first < count && isfinite(values[first])) first++;
    return first;
}

// Closes the file. A tensor that starts at -1 follows the one before it.
static void read_tensors(ModelFile m, WeightSink *sink, void *context) {
    const char *path = m.file.path;
    float *values = host_allocate(PIECE, sizeof *values);
    uint32_t checksum = m.shape_checksum;
    for (int index = 0; index < m.tensors.stored_count; index++) {
        const Tensor *tensor = m.tensors.stored[index];
        Stored stored = m.stored[tensor - m.tensors.items];
        size_t held = (size_t)stored.rows * (size_t)tensor->columns, size = precision_bytes(stored.precision);
        if (stored.start >= 0) input_seek(&m.file, stored.start);
        for (size_t done = 0, count; done < tensor_size(tensor); done += count) {
            count = next_piece(done, done < held ? held : tensor_size(tensor));
            if (done < held) {
                input_read(&m.file, values, count * size);
                if (m.has_checksum) checksum = checksum_add(checksum, values, count * size);
                widen_to_fp32(stored.precision, values, count);
            } else {
                memset(values, 0, count * sizeof *values); // the padding
            }
            size_t fault = first_not_finite(values, count);
            if (fault < count)
                fail(EXIT_BAD_INPUT, "%s: the weight %s holds %f. Use an earlier model, or convert it again.",
                     path, tensor->name, values[fault]);
            if (sink) sink(context, tensor, done, values, count);
        }
    }
    free(values);
    model_file_close(&m);
    if (m.has_checksum && checksum != m.checksum)
        fail(
            EXIT_BAD_INPUT,
            "%s: is damaged: its checksum is wrong. Restore it from a copy, or use another model of its run.",
            path);
}

void model_file_read(const char *path, WeightSink *sink, void *context) {
    read_tensors(model_file_open(path), sink, context);
}

void model_pipe_read(const char *path, const Config *config, bool in_bf16, WeightSink *sink, void *context) {
    ModelFile m = {.file = {.path = path, .stream = fopen(path, "rb")},
                   .tensors = tensors_of(config, (Lora){0})};
    if (!m.file.stream) fail(EXIT_BAD_INPUT, "--weights %s: %s.", path, strerror(errno));
    m.stored = host_allocate((size_t)m.tensors.count, sizeof *m.stored);
    for (int i = 0; i < m.tensors.count; i++) {
        const Tensor *each = &m.tensors.items[i];
        m.stored[i] =
            (Stored){-1, each->used_rows, in_bf16 && each->is_matrix ? PRECISION_BF16 : PRECISION_FP32};
    }
    read_tensors(m, sink, context);
}

uint32_t model_file_checksum(const char *path) {
    InputFile file = input_open_headerless(path, MAGIC_MODEL, "Restore it from a copy.");
    uint32_t checksum = input_checksum(&file, file.payload_bytes);
    input_close(&file);
    return checksum;
}

// ---- Writing

// What a copy that was killed has left is known by its bytes.
static void remove_partial_copy(const char *to, InputFile *source) {
    char *path = format_text("%s" UNFINISHED, to);
    struct stat left;
    if (path_lstat(path, &left) == 0 && S_ISREG(left.st_mode) && left.st_size <= source->payload_bytes &&
        model_file_checksum(path) == input_checksum(source, left.st_size))
        path_remove(path);
    free(path);
    input_seek(source, 0);
}

void model_file_copy(const char *to, const char *from, uint32_t checksum) {
    InputFile source = input_open_headerless(from, MAGIC_MODEL, "Restore it from a copy.");
    remove_partial_copy(to, &source);
    OutputFile copy = output_create(to, MAGIC_MODEL, "", 0);
    char *piece = host_allocate(PIECE, 1);
    for (size_t done = 0, total = (size_t)source.payload_bytes; done < total; done += PIECE) {
        input_read(&source, piece, next_piece(done, total));
        output_write(&copy, piece, next_piece(done, total));
    }
    free(piece);
    input_close(&source);
    if (copy.checksum != checksum) {
        output_discard(&copy);
        fail(EXIT_BAD_INPUT, "%s: changed while it was being read. Start again when it is whole.", from);
    }
    struct stat status;
    if (fstat(fileno(copy.stream), &status) == 0) fchmod(fileno(copy.stream), status.st_mode & 0555);
    output_finish(&copy);
}

// A checksum alone is too short to tell two models apart.
static bool is_copy(const char *path, InputFile *source, uint32_t checksum) {
    InputFile file = input_open_headerless(path, MAGIC_MODEL, "Restore it from a copy.");
    char *ours = host_allocate(2, PIECE), *theirs = ours + PIECE;
    bool is_same = file.payload_bytes == source->payload_bytes;
    uint32_t found = 0;
    for (size_t done = 0, total = (size_t)file.payload_bytes; is_same && done < total; done += PIECE) {
        size_t bytes = next_piece(done, total);
        input_read(&file, ours, bytes);
        input_read(source, theirs, bytes);
        is_same = memcmp(ours, theirs, bytes) == 0;
        found = checksum_add(found, ours, bytes);
    }
    free(ours);
    input_close(&file);
    return is_same && found == checksum;
}

bool model_file_link(const char *to, const char *earlier, const char *from, uint32_t checksum) {
    InputFile source = input_open_headerless(from, MAGIC_MODEL, "Restore it from a copy.");
    remove_partial_copy(to, &source);
    // Checked once it is linked, when the other run can no longer take it away.
    char *unfinished = format_text("%s" UNFINISHED, to);
    bool is_linked = path_link(earlier, unfinished) == 0;
    bool is_done = is_linked && is_copy(unfinished, &source, checksum) && path_rename(unfinished, to) == 0;
    if (is_done)
        sync_folder_of(to);
    else if (is_linked)
        path_remove(unfinished);
    free(unfinished);
    input_close(&source);
    return is_done;
}

void model_file_rescore(const char *path, Score score) {
    ModelFile model_file = model_file_open(path);
    model_file_close(&model_file);
    char spelled[32];
    size_t bytes = format_of(path)->spell_score(score, spelled);
    int file = path_open(path, O_WRONLY);
    if (file < 0 || pwrite(file, spelled, bytes, model_file.score_start) != (ssize_t)bytes ||
        fsync(file) != 0 || close(file) != 0)
        fail_to_write(path, errno);
}

static Precision saved_precision(const Model *model, const float *masters) {
    return masters ? PRECISION_FP32 : model->ops->precision;
}

// `count` of a tensor's weights from `first` on, in that precision.
static void download_piece(float *piece, const Model *model, const float *masters, const Tensor *tensor,
                           size_t first, size_t count) {
    if (masters && !tensor->is_frozen) {
        model->ops->download(piece, masters + tensor->offset + first, count * sizeof *piece);
        return;
    }
    model->ops->download(piece, (const char *)tensor->value + bytes_of(model, first), bytes_of(model, count));
    if (masters) widen_to_fp32(model->ops->precision, piece, count);
}

// Writes the weights to `file`, or with none, checks them and continues `checksum`.
static const Tensor *download(const Model *model, const float *masters, bool with_padding, OutputFile *file,
                              uint32_t *checksum) {
    Precision precision = saved_precision(model, masters);
    float *piece = host_allocate(PIECE, sizeof *piece);
    const Tensor *fault = NULL;
    for (int index = 0; index < model->tensors.stored_count && !fault; index++) {
        const Tensor *each = model->tensors.stored[index];
        size_t total = (size_t)(with_padding ? each->rows : each->used_rows) * (size_t)each->columns;
        for (size_t done = 0; done < total; done += PIECE) {
            size_t count = next_piece(done, total), bytes = count * precision_bytes(precision);
            download_piece(piece, model, masters, each, done, count);
            if (file) {
                output_write(file, piece, bytes);
                continue;
            }
            *checksum = checksum_add(*checksum, piece, bytes);
            widen_to_fp32(precision, piece, count);
            if (first_not_finite(piece, count) < count) fault = each;
        }
    }
    free(piece);
    return fault;
}

const Tensor *model_file_write(const char *path, const Model *model, const float *masters, ModelNotes notes,
                               uint32_t *file_checksum) {
    const ModelFormat *format = format_of(path);
    ModelHeader header = {.config = &model->config,
                          .tensors = &model->tensors,
                          .precision = saved_precision(model, masters),
                          .notes = notes};
    header.checksum = format->shape_checksum(&header);
    const Tensor *fault = download(model, masters, format->has_padding, NULL, &header.checksum);
    if (fault) return fault;
    OutputFile file = format->create(path, &header);
    download(model, masters, format->has_padding, &file, NULL);
    output_finish(&file);
    *file_checksum = file.checksum;
    return NULL;
}
