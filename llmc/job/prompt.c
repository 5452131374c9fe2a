// GPT-2's byte-pair encoding needs no list of merges: the pair that makes the lowest id is joined first.
#include "prompt.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

#include "../base/fail.h"

// ---- Cutting text into words, which tokens never cross

typedef enum { END, SPACE, LETTER, DIGIT, OTHER } CharacterKind;

typedef struct {
    CharacterKind kind;
    int bytes;
} Character;

static Character character_at(const char *text) {
    wchar_t wide;
    int bytes = (int)mbrtowc(&wide, text, MB_LEN_MAX, &(mbstate_t){0});
    if (bytes <= 0) return bytes ? (Character){OTHER, 1} : (Character){END, 0};
    wint_t c = (wint_t)wide;
    return (Character){iswspace(c) ? SPACE : iswdigit(c) ? DIGIT : iswalpha(c) ? LETTER : OTHER, bytes};
}

enum { LONGEST_WORD = 256 };

// A word is a contraction, or a run of one kind of character after at most one space.
static int word_length(const char *text) {
    static const char *const contractions[] = {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"};
    for (size_t i = 0; i < sizeof contractions / sizeof *contractions; i++)
        if (strncmp(text, contractions[i], strlen(contractions[i])) == 0) return (int)strlen(contractions[i]);
    int length = text[0] == ' ' && character_at(text + 1).kind > SPACE, last = 0;
    Character first = character_at(text + length), next = first;
    for (; next.kind == first.kind && length + next.bytes <= LONGEST_WORD; next = character_at(text + length))
        last = length, length += next.bytes;
    return first.kind == SPACE && next.kind > SPACE && last ? last : length; // the next word takes the last
}

// ---- Joining a word's bytes into tokens

static int compare_entries(const void *a, const void *b) {
    const uint8_t *left = **(uint8_t **const *)a, *right = **(uint8_t **const *)b;
    return left[0] != right[0] ? left[0] - right[0] : memcmp(left + 1, right + 1, left[0]);
}

typedef struct {
    const Tokenizer *tokenizer;
    uint8_t ***sorted; // pointers into its entries, but for the added tokens
    size_t count;
} Dictionary;

// INT_MAX if no token has these bytes.
static int look_up(Dictionary dictionary, const char *text, int length) {
    if (length > UINT8_MAX) return INT_MAX;
    uint8_t bytes[1 + UINT8_MAX] = {(uint8_t)length}, *entry = bytes, **key = &entry;
    memcpy(bytes + 1, text, (size_t)length);
    uint8_t ***found = (uint8_t ***)bsearch((void *)&key, (void *)dictionary.sorted, dictionary.count,
                                            sizeof key, compare_entries);
    return found ? (int)(*found - dictionary.tokenizer->entries) : INT_MAX;
}

static void add_word(Prompt *prompt, Dictionary dictionary, const char *word, int length) {
    int starts[LONGEST_WORD + 1], count = length;
    for (int i = 0; i <= length; i++) starts[i] = i;
    while (true) {
        int lowest = INT_MAX, pair = 0;
        for (int i = 0; i + 1 < count; i++) {
            int token = look_up(dictionary, word + starts[i], starts[i + 2] - starts[i]);
            if (token < lowest) lowest = token, pair = i;
        }
        if (lowest == INT_MAX) break;
        memmove(starts + pair + 1, starts + pair + 2, (size_t)(--count - pair) * sizeof *starts);
    }
    for (int i = 0; i < count; i++) {
        int token = look_up(dictionary, word + starts[i], starts[i + 1] - starts[i]);
        if (token == INT_MAX)
            fail(EXIT_BAD_INPUT,
                 "--prompt: the tokenizer has no token for the byte 0x%02x. Use --prompt-tokens.",
                 (uint8_t)word[starts[i]]);
        prompt->tokens[prompt->count++] = token;
    }
}

// ---- Special tokens and added words, which are found first

// The end-of-text token comes last, as a file of llm.c's lists none.
static AddedToken added_at(const Tokenizer *tokenizer, int index) {
    return index < tokenizer->added_count ? tokenizer_added(tokenizer, index)
                                          : (AddedToken){tokenizer->end_of_text, true};
}

// The longest that `text` starts with, or -1.
static int added_token_in(const Tokenizer *tokenizer, const char *text, bool markers_as_text) {
    int found = -1, longest = 0;
    size_t left = strnlen(text, UINT8_MAX);
    for (int i = 0; i <= tokenizer->added_count; i++) {
        AddedToken token = added_at(tokenizer, i);
        const uint8_t *entry = tokenizer->entries[token.id];
        if (!(token.is_special && markers_as_text) && entry[0] > longest && entry[0] <= left &&
            memcmp(text, entry + 1, entry[0]) == 0)
            found = token.id, longest = entry[0];
    }
    return found;
}

static Dictionary dictionary_of(const Tokenizer *tokenizer) {
    Dictionary dictionary = {tokenizer,
                             (uint8_t ***)host_allocate((size_t)tokenizer->count, sizeof(uint8_t **)), 0};
    bool *is_added = host_allocate((size_t)tokenizer->count, sizeof *is_added);
    for (int i = 0; i <= tokenizer->added_count; i++) is_added[added_at(tokenizer, i).id] = true;
    for (int i = 0; i < tokenizer->count; i++)
        if (!is_added[i]) dictionary.sorted[dictionary.count++] = tokenizer->entries + i;
    free(is_added);
    qsort((void *)dictionary.sorted, dictionary.count, sizeof *dictionary.sorted, compare_entries);
    return dictionary;
}

static void add_text(Prompt *prompt, const Tokenizer *tokenizer, const char *text, bool markers_as_text) {
    if (!tokenizer->count)
        fail(EXIT_BAD_INPUT,
             "--prompt: needs a tokenizer. Name one with --tokenizer, or use --prompt-tokens.");
    if (tokenizer->is_unlike_gpt2)
        fail(EXIT_BAD_INPUT, "--prompt: the trainer can split text only as GPT-2 does, and this tokenizer "
                             "differs. Use llmhip sample, or --prompt-tokens.");
    Dictionary dictionary = dictionary_of(tokenizer);
    while (*text) {
        int plain = 0, added = -1;
        while (text[plain] && (added = added_token_in(tokenizer, text + plain, markers_as_text)) < 0) plain++;
        char *words = format_text("%.*s", plain, text);
        for (int at = 0, length; at < plain; at += length)
            add_word(prompt, dictionary, words + at, length = word_length(words + at));
        free(words);
        text += plain;
        if (added < 0) break;
        prompt->tokens[prompt->count++] = added;
        text += tokenizer->entries[added][0];
    }
    free((void *)dictionary.sorted);
}

Prompt prompt_of_ids(const char *source, const char *ids, int V) {
    Prompt prompt = {.tokens = host_allocate(strlen(ids) + 1, sizeof(int32_t))};
    char *copy = format_text("%s", ids);
    for (char *rest = copy; rest;)
        prompt.tokens[prompt.count++] = parse_integer(source, strsep(&rest, ","), 0, V - 1);
    free(copy);
    return prompt;
}

Prompt prompt_open(const Options *options, const Tokenizer *tokenizer, int V) {
    if (options->prompt_tokens && *options->prompt_tokens)
        return prompt_of_ids("--prompt-tokens", options->prompt_tokens, V);
    const char *given = options->prompt ? options->prompt : "";
    Prompt prompt = {.tokens = host_allocate(strlen(given) + 1, sizeof(int32_t))};
    if (*given)
        add_text(&prompt, tokenizer, given, options->markers_as_text);
    else if (tokenizer->start.exists)
        prompt.tokens[prompt.count++] = tokenizer->start.id;
    else
        prompt.tokens[prompt.count++] = tokenizer->count ? tokenizer->end_of_text : V - 1;
    for (int i = 0; i < prompt.count; i++)
        if (prompt.tokens[i] >= V)
            fail(EXIT_BAD_INPUT, "--prompt: has token %d, but the model's vocabulary has only %d.",
                 prompt.tokens[i], V);
    return prompt;
}
