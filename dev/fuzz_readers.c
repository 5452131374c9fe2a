// A libFuzzer target for the trainer's readers of users' files. The magic number chooses the reader. Refusing
// a file is fine; crashing, hanging or touching memory out of bounds is not.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/fail.h"
#include "formats/eval_file.h"
#include "formats/model_file.h"
#include "formats/state_file.h"
#include "job/prompt.h"
#include "job/settings.h"
#include "report/report.h"

// ---- A reader that refuses a file leaks what it holds, so the linker wraps these to clear up after it.

enum { MOST_HELD = 64 };
static void *blocks[MOST_HELD], *streams[MOST_HELD];

static void *replace(void **list, const void *old, void *new) {
    for (int i = 0; i < MOST_HELD; i++)
        if (list[i] == old) return list[i] = new;
    return new;
}

void *__real_host_allocate(size_t count, size_t size), __real_free(void *block);
FILE *__real_fopen(const char *path, const char *mode);
int __real_fclose(FILE *stream);

void *__wrap_host_allocate(size_t count, size_t size) {
    return replace(blocks, NULL, __real_host_allocate(count, size));
}
FILE *__wrap_fopen(const char *path, const char *mode) {
    return replace(streams, NULL, __real_fopen(path, mode));
}

void __wrap_free(void *block) {
    replace(blocks, block, NULL);
    __real_free(block);
}

int __wrap_fclose(FILE *stream) {
    replace(streams, stream, NULL);
    return __real_fclose(stream);
}

// ---- The readers

static char path[32], safetensors_path[64];
enum { V = 257, T = 8 };

static void read_pairs(Loader *loader) {
    for (int step = 0; step < 5; step++)
        for (int i = 0, batches = loader_begin_pairs(loader); i < batches; i++) {
            const Texts *texts = &loader_pairs(loader, i)->texts;
            int last = texts->count - 1, length = text_length(texts, last);
            if (length > T || (text_tokens(texts, last)[length - 1] & ~SCORED) >= V) abort();
        }
}

static void read_preferences(Loader *loader) {
    loader_pairs_checksum(loader);
    loader_begin_pairs(loader);
    int count, *records = loader_pair_numbers(loader, &count);
    for (int i = 0; i < 2 * count; i++) {
        const int64_t *start = &loader->pairs.starts[2 * records[i / 2] + i % 2];
        int32_t text[T];
        if (start[1] - start[0] < 2) abort(); // it would have no row
        shards_read(&loader->shards, start[0], (int)(start[1] - start[0]), V, text);
    }
    free(records);
}

static void read_shard(void *headerless) {
    Shards shards = shards_open("-i", path, headerless);
    int count = holds_pairs(shards.kind) ? 1 : 2;
    Loader loader = loader_open(shards, (LoaderSettings){2, T, V, count - 1, count, 3, true, 42, 0});
    shards_checksum(&loader.shards);
    if (loader.pairs.records) (shards.kind == SHARD_OF_PREFERENCES ? read_preferences : read_pairs)(&loader);
    for (int i = 0; i < 20 && !loader.pairs.records; i++)
        if (loader_next(&loader, 2).targets[2 * T - 1] >= V) abort();
    loader_close(&loader);
}

static void read_tokenizer(void *unused) {
    (void)unused;
    Tokenizer tokenizer = tokenizer_read(path);
    char *text =
        tokenizer_decode(&tokenizer, (int32_t[]){0, 1, 2, 3, tokenizer.end_of_text, tokenizer.count}, 6);
    prompt_open(&(Options){.prompt = text}, &tokenizer, tokenizer.count);
}

static void check_piece(void *tensors, StateArray array, size_t offset, float *values, size_t count) {
    (void)array, (void)values;
    if (offset + count > ((const Tensors *)tensors)->parameters) abort();
}

static void check_weights(void *tensors, const Tensor *tensor, size_t first, float *values, size_t count) {
    check_piece(tensors, MASTER_WEIGHTS, tensor->offset + first, values, count);
}

static void read_model(void *name) {
    ModelFile file = model_file_open(name);
    free(config_descriptor(&file.config));
    model_file_read(name, check_weights, &file.tensors);
    if (file.tokenizer_bytes) tokenizer_read_within(name, file.tokenizer_start, file.tokenizer_bytes);
}

static void read_eval(void *unused) {
    (void)unused;
    EvalSet set = eval_file_read(path, V, T);
    Passage last = set.examples[set.count - 1].endings[ENDINGS - 1];
    if (last.tokens[last.count - 1] >= V) abort();
}

static void read_state(void *unused) {
    (void)unused;
    Config config = config_of_gpt2(2, 2, 2, 1, 1, 2);
    Tensors tensors = tensors_of(&config, (Lora){0});
    StateRecord record = state_file_read(path, &tensors);
    state_file_read_arrays(path, &record, &tensors, check_piece, &tensors);
    static const unsigned char text[40];
    Shards shards = shards_of_text(text, sizeof text);
    shards.is_one_text = false;
    Loader loader = loader_open(shards, (LoaderSettings){1, T, V, 0, 1, 1, true, 42, 0});
    if (loader_resume(&loader, &record.cursor)) loader_next(&loader, 1);
    loader_close(&loader);
    if (!record.settings) return;
    zscore_add(&record.history.losses, 1);
    settings_report_changes(record.settings, "-b=4\n-t=8\n");
    state_file_verify(path);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    static int file;
    if (!file) {
        snprintf(path, sizeof path, "/proc/self/fd/%d", file = memfd_create("input", 0));
        snprintf(safetensors_path, sizeof safetensors_path, "input-%d.safetensors", getpid());
        if (symlink(path, safetensors_path) != 0) abort(); // a model's format goes by its name
        report_configure(false, false);
    }
    if (ftruncate(file, 0) != 0 || pwrite(file, data, bytes, 0) != (ssize_t)bytes) abort();
    memset(blocks, 0, sizeof blocks); // libFuzzer's own are not ours to close
    memset(streams, 0, sizeof streams);
    int32_t magic = 0;
    memcpy(&magic, data, bytes < sizeof magic ? bytes : sizeof magic);
    switch (magic) {
    case MAGIC_RECORDS:
    case MAGIC_PAIRS:
    case MAGIC_WIDE_SHARD:
    case MAGIC_SHARD: free(attempt(read_shard, NULL)); break;
    case MAGIC_TOKENIZER: free(attempt(read_tokenizer, NULL)); break;
    case MAGIC_MODEL: free(attempt(read_model, path)); break;
    case MAGIC_EVAL: free(attempt(read_eval, NULL)); break;
    case MAGIC_OPTIMIZER_STATE: free(attempt(read_state, NULL)); break;
    default:
        free(bytes > 8 && data[8] == '{' ? attempt(read_model, safetensors_path) : attempt(read_shard, path));
    }
    for (int i = 0; i < MOST_HELD; i++) {
        __real_free(blocks[i]);
        if (streams[i]) __real_fclose(streams[i]);
    }
    return 0;
}
