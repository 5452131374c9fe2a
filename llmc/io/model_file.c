#include "model_file.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../checksum.h"
#include "../fail.h"
#include "../precision.h"

enum { VERSION_FP32 = 3, VERSION_BF16 = 5, SCORE_SLOT = 8, HAS_CHECKSUM_SLOT = 10, CHECKSUM_SLOT = 11 };

static const char remedy[] =
    "Make one with: llmhip convert gpt2 gpt2_124M.bin, or train from scratch with -e d12.";

bool is_model_path(const char *text) {
    size_t length = strlen(text);
    return length >= 4 && strcmp(text + length - 4, ".bin") == 0;
}

static InputFile open_model(const char *path, Config *config, Precision *precision) {
    InputFile file = input_open(path, MAGIC_MODEL, remedy);
    const int32_t *h = file.header;
    if (h[1] != VERSION_FP32 && h[1] != VERSION_BF16)
        fail(EXIT_BAD_INPUT, "%s: is a model of version %d; only 3 (fp32) and 5 (bf16) can be read. %s", path,
             h[1], remedy);
    *precision = h[1] == VERSION_BF16 ? PRECISION_BF16 : PRECISION_FP32;
    *config = (Config){.max_T = h[2], .V = h[3], .L = h[4], .NH = h[5], .C = h[6], .Vp = h[7]};
    config_check(config, path);
    size_t expected = model_parameter_count(config) * precision_bytes(*precision);
    if ((size_t)file.payload_bytes != expected)
        fail(EXIT_BAD_INPUT,
             "%s: has %lld bytes of weights, but its header describes %zu. Copy or convert it again.", path,
             (long long)file.payload_bytes, expected);
    return file;
}

Config model_file_config(const char *path) {
    Config config;
    Precision precision;
    InputFile file = open_model(path, &config, &precision);
    input_close(&file);
    return config;
}

void model_file_read(const char *path, WeightSink *sink, void *context) {
    enum { PIECE = 1 << 20 };
    Config config;
    Precision precision;
    InputFile file = open_model(path, &config, &precision);
    float *values = host_allocate(PIECE, sizeof *values);
    bool has_checksum = file.header[HAS_CHECKSUM_SLOT];
    uint32_t checksum = model_file_shape_checksum(&config, precision);
    for (size_t offset = 0, total = model_parameter_count(&config); offset < total; offset += PIECE) {
        size_t count = total - offset < PIECE ? total - offset : PIECE;
        input_read(&file, values, count * precision_bytes(precision));
        if (has_checksum) checksum = checksum_add(checksum, values, count * precision_bytes(precision));
        widen_to_fp32(precision, values, count);
        for (size_t i = 0; i < count; i++)
            if (!isfinite(values[i]))
                fail(EXIT_BAD_INPUT, "%s: the weight %s holds %f. Use an earlier model, or convert it again.",
                     path, model_name_parameter(&config, offset + i).text, values[i]);
        if (sink) sink(context, offset, values, count);
    }
    free(values);
    input_close(&file);
    if (has_checksum && checksum != (uint32_t)file.header[CHECKSUM_SLOT])
        fail(
            EXIT_BAD_INPUT,
            "%s: is damaged: its checksum is wrong. Restore it from a copy, or use another model of its run.",
            path);
}

uint32_t model_file_checksum(const char *path) {
    InputFile file = input_open(path, MAGIC_MODEL, remedy);
    uint32_t checksum = input_checksum(&file, file.payload_bytes);
    input_close(&file);
    return checksum;
}

Score model_file_score(const char *path) {
    InputFile file = input_open(path, MAGIC_MODEL, remedy);
    input_close(&file);
    Score score;
    memcpy(&score, file.header + SCORE_SLOT, sizeof score);
    return score;
}

void model_file_rescore(const char *path, Score score) {
    int file = open(path, O_WRONLY | O_CLOEXEC);
    if (file < 0 || pwrite(file, &score, sizeof score, SCORE_SLOT * sizeof(int32_t)) != sizeof score ||
        fsync(file) != 0 || close(file) != 0)
        fail_to_write(path, errno);
}

static void describe_shape(int32_t *header, const Config *config, Precision precision) {
    int32_t version = precision == PRECISION_BF16 ? VERSION_BF16 : VERSION_FP32;
    int32_t shape[SCORE_SLOT] = {MAGIC_MODEL, version,    config->max_T, config->V,
                                 config->L,   config->NH, config->C,     config->Vp};
    memcpy(header, shape, sizeof shape);
}

uint32_t model_file_shape_checksum(const Config *config, Precision precision) {
    int32_t shape[SCORE_SLOT];
    describe_shape(shape, config, precision);
    return checksum_add(0, shape, sizeof shape);
}

OutputFile model_file_create(const char *path, const Config *config, Precision precision, Score score,
                             uint32_t checksum) {
    int32_t header[HEADER_INTS] = {[HAS_CHECKSUM_SLOT] = 1, [CHECKSUM_SLOT] = (int32_t)checksum};
    describe_shape(header, config, precision);
    memcpy(header + SCORE_SLOT, &score, sizeof score);
    return output_create(path, header);
}
