// llm.c's tokenizer file: the bytes of every token, which is enough to decode.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
    int count; // 0 if there is no tokenizer
    int end_of_text;
    uint8_t *table; // for each token, its length and then its bytes
    size_t table_bytes;
    uint8_t **entries; // into the table
} Tokenizer;

Tokenizer tokenizer_read(const char *path);
Tokenizer tokenizer_of_bytes(void); // ids 0 to 255 are bytes, and 256 ends a text
void tokenizer_write(const Tokenizer *tokenizer, const char *path);
void tokenizer_free(Tokenizer *tokenizer);

// The tokens' bytes, for free(). A token that the tokenizer lacks is shown as its number.
char *tokenizer_decode(const Tokenizer *tokenizer, const int32_t *tokens, int count);
