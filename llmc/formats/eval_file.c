#include "eval_file.h"

#include <stdlib.h>

#include "../base/fail.h"
#include "file.h"

enum { RECORD_START = 65535, MOST_EXAMPLES = 65535, MOST_RECORD_BYTES = 65535 };

static const char remedy[] = "Make it with: python dev/data/hellaswag.py";

typedef struct {
    const char *path;
    const int32_t *next, *end;
    int example, V;
} Reader;

static void require(const Reader *reader, bool condition) {
    if (!condition)
        fail(EXIT_BAD_INPUT, "%s: example %d is damaged. %s", reader->path, reader->example, remedy);
}

static int read_word(Reader *reader) {
    require(reader, reader->next < reader->end && *reader->next >= 0);
    return *reader->next++;
}

static Passage read_passage(Reader *reader) {
    int count = read_word(reader);
    Passage passage = {reader->next, count};
    require(reader, count > 0);
    for (int i = 0; i < count; i++)
        if (read_word(reader) >= reader->V)
            fail(
                EXIT_BAD_INPUT,
                "%s: example %d has the token id %d, but the model's vocabulary has only %d. Prepare it with "
                "the model's own tokenizer.",
                reader->path, reader->example, passage.tokens[i], reader->V);
    return passage;
}

static Example read_example(Reader *reader) {
    const int32_t *start = reader->next;
    require(reader, read_word(reader) == RECORD_START);
    int bytes = read_word(reader);
    require(reader, read_word(reader) == reader->example);
    Example example = {.label = read_word(reader)};
    require(reader, example.label < ENDINGS && read_word(reader) == ENDINGS);
    example.context = read_passage(reader);
    for (int i = 0; i < ENDINGS; i++) example.endings[i] = read_passage(reader);
    require(reader, 2 * (reader->next - start) == bytes);
    return example;
}

EvalSet eval_file_read(const char *path, int V, int T) {
    InputFile file = input_open(path, MAGIC_EVAL, remedy);
    EvalSet set = {.count = file.header[2]};
    int version = file.header[1], width = version == 2 ? 4 : 2;
    size_t words = (size_t)file.payload_bytes / (size_t)width;
    if ((version != 1 && version != 2) || set.count < 1 || set.count > MOST_EXAMPLES ||
        file.payload_bytes % width || 2 * words > (size_t)set.count * MOST_RECORD_BYTES)
        fail(EXIT_BAD_INPUT, "%s: its header (version %d, %d examples) does not fit its %lld bytes. %s", path,
             file.header[1], set.count, (long long)file.payload_bytes, remedy);
    set.words = host_allocate(words, sizeof *set.words);
    set.examples = host_allocate((size_t)set.count, sizeof *set.examples);
    input_read(&file, set.words, (size_t)file.payload_bytes);
    input_close(&file);
    if (width == 2) widen_ids((uint32_t *)set.words, words);

    Reader reader = {path, set.words, set.words + words, 0, V};
    for (; reader.example < set.count; reader.example++) {
        Example example = set.examples[reader.example] = read_example(&reader);
        for (const Passage *ending = example.endings; ending < example.endings + ENDINGS; ending++) {
            if (ending->count >= T)
                fail(EXIT_BAD_INPUT,
                     "%s: example %d has an ending of %d tokens, too many for -t %d. Raise -t.", path,
                     reader.example, ending->count, T);
            if (example.context.count + ending->count > set.longest)
                set.longest = example.context.count + ending->count;
        }
    }
    if (reader.next < reader.end)
        fail(EXIT_BAD_INPUT, "%s: has more data after the %d examples that its header lists. %s", path,
             set.count, remedy);
    return set;
}

void eval_set_free(EvalSet *set) {
    free(set->examples);
    free(set->words);
}
