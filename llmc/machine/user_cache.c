#include "user_cache.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../base/fail.h"
#include "../base/paths.h"

static FILE *open_cache(const char *file_name, const char *mode) {
    const char *caches = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (!(caches && *caches) && !home) return NULL;
    char *folder =
        caches && *caches ? format_text("%s/llmhip", caches) : format_text("%s/.cache/llmhip", home);
    char *path = format_text("%s/%s", folder, file_name);
    FILE *file = *mode == 'r' || make_folders(folder) ? fopen(path, mode) : NULL;
    free(path);
    free(folder);
    return file;
}

char *user_cache_find(const char *file_name, const char *key) {
    FILE *file = open_cache(file_name, "r");
    if (!file) return NULL;
    char *value = NULL, line[1024];
    for (size_t length = strlen(key); fgets(line, sizeof line, file);) {
        if (strncmp(line, key, length) != 0 || line[length] != '\t') continue;
        free(value); // the last line wins, as it may replace a damaged one
        value = format_text("%.*s", (int)strcspn(line + length + 1, "\n"), line + length + 1);
    }
    fclose(file);
    return value;
}

void user_cache_add(const char *file_name, const char *key, const char *value) {
    FILE *file = open_cache(file_name, "a");
    if (!file) return;
    fprintf(file, "%s\t%s\n", key, value); // one short append, so that runs at the same time do not mix lines
    fclose(file);
}
