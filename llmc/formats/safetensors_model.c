// Any model as a safetensors file: the length of a JSON header, the header, and the tensors under the names
// of our table. docs/contributing/formats.md lists the metadata.
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "../base/checksum.h"
#include "../base/fail.h"
#include "../base/parse.h"
#include "model_formats.h"

enum { MOST_HEADER_BYTES = 1 << 24, SCORE_BYTES = 26 };
#define PASSTHROUGH "passthrough/" // starts the name of a tensor that only Python's exports need

static const char remedy[] = "Make one with: llmhip convert MODEL model.safetensors";
static const char *const type_names[] = {[PRECISION_FP32] = "F32", [PRECISION_BF16] = "BF16"};

// ---- As much of JSON as the header needs

typedef struct {
    const char *path;
    char *start, *next;
} Json;

static void require(const Json *json, bool condition) {
    if (!condition)
        fail(EXIT_BAD_INPUT, "%s: its header is damaged at byte %td. Copy or convert it again.", json->path,
             json->next - json->start + 8);
}

static bool take(Json *json, char symbol) {
    json->next += strspn(json->next, " \t\r\n");
    bool is_there = *json->next == symbol;
    json->next += is_there;
    return is_there;
}

// With its escapes as they are: ours have none, and the origin is only handed on.
static char *take_string(Json *json) {
    require(json, take(json, '"'));
    char *text = json->next;
    for (; *json->next != '"'; json->next++) {
        json->next += *json->next == '\\';
        require(json, (unsigned char)*json->next >= ' ');
    }
    *json->next++ = '\0';
    return text;
}

// For text that an error may quote.
static const char *as_ascii(const Json *json, const char *text) {
    for (const char *each = text; *each; each++) require(json, isascii(*each));
    return text;
}

// Of an object's next member, or NULL at its end.
static char *take_key(Json *json, bool is_first) {
    if (is_first) require(json, take(json, '{'));
    if (take(json, '}')) return NULL;
    require(json, is_first || take(json, ','));
    char *key = take_string(json);
    require(json, take(json, ':'));
    return key;
}

// Keeps the first two, and returns how many there are.
static int take_numbers(Json *json, int64_t first_two[2]) {
    int count = 0;
    for (require(json, take(json, '[')); !take(json, ']'); count++) {
        require(json, !count || take(json, ','));
        json->next += strspn(json->next, " \t\r\n");
        require(json, isdigit((unsigned char)*json->next));
        int64_t number = strtoll(json->next, &json->next, 10);
        if (count < 2) first_two[count] = number;
    }
    return count;
}

// ---- Reading

typedef struct {
    const char *name, *type;
    int dimensions;
    int64_t shape[2], span[2];
} Entry;

static Entry take_entry(Json *json, const char *name) {
    Entry entry = {.name = as_ascii(json, name), .type = "", .span = {1, 0}};
    for (char *key = take_key(json, true); key; key = take_key(json, false)) {
        if (strcmp(key, "dtype") == 0)
            entry.type = take_string(json);
        else if (strcmp(key, "shape") == 0)
            entry.dimensions = take_numbers(json, entry.shape);
        else
            require(json, strcmp(key, "data_offsets") == 0 && take_numbers(json, entry.span) == 2);
    }
    return entry;
}

// The texts that say what tensors a file has.
typedef struct {
    ModelFile *model_file;
    const char *descriptor, *adapters; // or NULL
} Described;

static void take_metadata(Json *json, Described *described) {
    ModelFile *m = described->model_file;
    for (char *key = take_key(json, true); key; key = take_key(json, false)) {
        char *value = take_string(json), *rest;
        if (strcmp(key, "llmhip") == 0) described->descriptor = as_ascii(json, value);
        if (strcmp(key, "adapters") == 0) described->adapters = as_ascii(json, value);
        if (strcmp(key, "origin") == 0 && !m->origin) m->origin = format_text("%s", value);
        if (strcmp(key, "checksum") == 0)
            m->has_checksum = true, m->checksum = (uint32_t)strtoul(value, NULL, 16);
        if (strcmp(key, "score") != 0 || strlen(value) != SCORE_BYTES) continue;
        m->score.step = (int32_t)strtol(value, &rest, 10);
        m->score.loss = strtof(rest, NULL);
        m->score_start = value - json->start + 8;
    }
}

static void place(ModelFile *m, const Entry *entry, int64_t data_start) {
    const char *path = m->file.path;
    if (entry->span[0] > entry->span[1] || entry->span[1] > m->file.payload_bytes - data_start)
        fail(EXIT_BAD_INPUT, "%s: is cut short or damaged, at %.40s. Copy or convert it again.", path,
             entry->name);
    int64_t start = data_start + entry->span[0], bytes = entry->span[1] - entry->span[0];
    if (strcmp(entry->name, "tokenizer") == 0) {
        m->tokenizer_start = start, m->tokenizer_bytes = bytes;
        return;
    }
    if (strncmp(entry->name, PASSTHROUGH, strlen(PASSTHROUGH)) == 0) return;
    const Tensor *tensor = tensor_named(&m->tensors, entry->name);
    if (!tensor || tensor->is_frozen)
        fail(EXIT_BAD_INPUT, "%s: has a tensor %.40s, which its model does not use. %s", path, entry->name,
             remedy);
    Precision precision =
        strcmp(entry->type, type_names[PRECISION_BF16]) == 0 ? PRECISION_BF16 : PRECISION_FP32;
    bool has_shape = entry->dimensions == 1 + tensor->is_matrix && entry->shape[0] == tensor->used_rows &&
                     (!tensor->is_matrix || entry->shape[1] == tensor->columns);
    if (!has_shape || strcmp(entry->type, type_names[precision]) != 0 ||
        bytes != (int64_t)tensor->used_rows * tensor->columns * (int64_t)precision_bytes(precision))
        fail(EXIT_BAD_INPUT, "%s: %s must be %d x %d, in F32 or BF16. Convert it again.", path, tensor->name,
             tensor->used_rows, tensor->columns);
    m->stored[tensor - m->tensors.items] = (Stored){start, tensor->used_rows, precision};
}

// Of the next key=value in a list.
static const char *take_value(char **list, const char *key) {
    const char *pair = *list ? strsep(list, ",") : "";
    if (strncmp(pair, key, strlen(key)) != 0) fail(EXIT_BAD_INPUT, "its adapters lack %s.", key);
    return pair + strlen(key);
}

static const char TARGETS[] = "targets="; // comes last, as its value has commas

static void read_adapters(ModelFile *m, const char *text) {
    char *copy = format_text("%s", text), *rest = copy;
    m->lora.rank = parse_integer("rank", take_value(&rest, "rank="), 1, MAX_RANK);
    m->lora.alpha = parse_number("alpha", take_value(&rest, "alpha="));
    m->lora.in_nf4 = parse_choice("base_bits", take_value(&rest, "base_bits="), "16|4");
    m->base_checksum = (uint32_t)strtoul(take_value(&rest, "base="), NULL, 16);
    if (rest && strncmp(rest, TARGETS, strlen(TARGETS)) != 0)
        fail(EXIT_BAD_INPUT, "its adapters have an unknown setting, %.40s.", rest);
    if (rest) m->lora.targets = parse_lora_targets("targets", rest + strlen(TARGETS));
    free(copy);
}

static void read_descriptor(void *context) {
    Described *described = context;
    described->model_file->config = config_from_descriptor(described->descriptor, "its descriptor");
    if (described->adapters) read_adapters(described->model_file, described->adapters);
}

static uint32_t checksum_of_texts(const char *descriptor, const char *adapters) {
    uint32_t checksum = checksum_add(0, descriptor, strlen(descriptor));
    return adapters ? checksum_add(checksum, adapters, strlen(adapters)) : checksum;
}

static void open_model(ModelFile *m, const char *path) {
    m->file = input_open_headerless(path, MAGIC_MODEL, remedy);
    uint64_t length = 0;
    if (m->file.payload_bytes >= 8) input_read(&m->file, &length, sizeof length);
    if (length < 2 || length > MOST_HEADER_BYTES || (int64_t)length > m->file.payload_bytes - 8)
        fail(EXIT_BAD_INPUT, "%s: is cut short, or is not a safetensors file. %s", path, remedy);
    Json json = {.path = path, .start = host_allocate(length + 2, 1)};
    input_read(&m->file, json.next = json.start, length);

    Described described = {.model_file = m};
    Entry *entries = host_allocate(length / 6 + 1, sizeof *entries); // "":{}, is the shortest
    size_t count = 0;
    for (char *key = take_key(&json, true); key; key = take_key(&json, false)) {
        if (strcmp(key, "__metadata__") == 0)
            take_metadata(&json, &described);
        else
            entries[count++] = take_entry(&json, key);
    }
    if (!described.descriptor)
        fail(EXIT_BAD_INPUT,
             "%s: was not written by llmhip. If it is part of a Hugging Face folder, convert that. %s", path,
             remedy);
    char *fault = attempt(read_descriptor, &described);
    if (fault) fail(EXIT_BAD_INPUT, "%s: %s Convert it again, or update llmhip.", path, fault);
    m->shape_checksum = checksum_of_texts(described.descriptor, described.adapters);
    m->tensors = tensors_of(&m->config, m->lora);
    m->stored = host_allocate((size_t)m->tensors.count, sizeof *m->stored);
    int64_t data_start = 8 + (int64_t)length, unclaimed = m->file.payload_bytes - data_start;
    for (size_t i = 0; i < count; i++) {
        place(m, &entries[i], data_start);
        unclaimed -= entries[i].span[1] - entries[i].span[0];
    }
    for (int i = 0; i < m->tensors.count; i++)
        if (!m->tensors.items[i].is_frozen && !m->stored[i].rows)
            fail(EXIT_BAD_INPUT, "%s: lacks the tensor %s. Convert it again.", path,
                 m->tensors.items[i].name);
    if (unclaimed) fail(EXIT_BAD_INPUT, "%s: its size is not that of its tensors. Copy it again.", path);
    free(entries);
    free(json.start);
}

// ---- Writing

// For free(); NULL if it has none.
static char *describe_adapters(const ModelHeader *model) {
    Lora lora = model->tensors->lora;
    if (!lora.rank) return NULL;
    Text text;
    text_begin(&text);
    fprintf(text.stream, "rank=%d,alpha=%.9g,base_bits=%d,base=%08x", lora.rank, lora.alpha,
            lora.in_nf4 ? 4 : 16, model->notes.base_checksum);
    char *targets = spell_lora_targets(lora.targets);
    if (lora.targets) fprintf(text.stream, ",%s%s", TARGETS, targets);
    free(targets);
    return text_end(&text);
}

static uint32_t shape_checksum(const ModelHeader *model) {
    char *descriptor = config_descriptor(model->config), *adapters = describe_adapters(model);
    uint32_t checksum = checksum_of_texts(descriptor, adapters);
    free(descriptor);
    free(adapters);
    return checksum;
}

static size_t spell_score(Score score, char bytes[32]) {
    snprintf(bytes, 32, "%10d %15.8e", score.step, score.loss);
    return SCORE_BYTES;
}

static OutputFile create(const char *path, const ModelHeader *model) {
    char *descriptor = config_descriptor(model->config), *adapters = describe_adapters(model), score[32];
    size_t offset = 0;
    Text header;
    text_begin(&header);
    FILE *text = header.stream;
    spell_score(model->notes.score, score);
    fprintf(text, "12345678" SAFETENSORS_START "\"%s\",\"checksum\":\"%08x\",\"llmhip\":\"%s\"", score,
            model->checksum, descriptor);
    if (adapters) fprintf(text, ",\"adapters\":\"%s\"", adapters);
    fprintf(text, model->notes.origin ? ",\"origin\":\"%s\"}" : "}", model->notes.origin);
    for (int index = 0; index < model->tensors->stored_count; index++) {
        const Tensor *each = model->tensors->stored[index];
        size_t end =
            offset + (size_t)each->used_rows * (size_t)each->columns * precision_bytes(model->precision);
        fprintf(text, ",\"%s\":{\"dtype\":\"%s\",\"data_offsets\":[%zu,%zu],", each->name,
                type_names[model->precision], offset, end);
        fprintf(text, each->is_matrix ? "\"shape\":[%d,%d]}" : "\"shape\":[%d]}", each->used_rows,
                each->columns);
        offset = end;
    }
    fputc('}', text);
    while (ftell(text) % 8) fputc(' ', text);
    text_end(&header);
    memcpy(header.bytes, &(uint64_t){header.length - 8}, 8);
    OutputFile file = output_create(path, MAGIC_MODEL, header.bytes, header.length);
    free(header.bytes);
    free(descriptor);
    free(adapters);
    return file;
}

const ModelFormat safetensors_format = {.suffix = ".safetensors",
                                        .open = open_model,
                                        .create = create,
                                        .shape_checksum = shape_checksum,
                                        .spell_score = spell_score};
