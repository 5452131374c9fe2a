// llm.c's evaluation file, which holds HellaSwag: contexts, each with four endings of which one is right.
// Our version 2 is the same in 32-bit words, for larger vocabularies.
#pragma once

#include <stdint.h>

enum { ENDINGS = 4 };

typedef struct {
    const int32_t *tokens;
    int count;
} Passage;

typedef struct {
    Passage context, endings[ENDINGS];
    int label;
} Example;

typedef struct {
    Example *examples;
    int count;   // 0 if there is no such set
    int longest; // context and ending together
    int32_t *words;
} EvalSet;

// Exits unless every token is below V, and every ending is shorter than T.
EvalSet eval_file_read(const char *path, int V, int T);
void eval_set_free(EvalSet *set);
