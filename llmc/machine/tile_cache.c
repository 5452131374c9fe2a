#include "tile_cache.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../base/fail.h"
#include "../base/paths.h"

static FILE *open_cache(const char *mode) {
    const char *caches = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (!(caches && *caches) && !home) return NULL;
    char *folder =
        caches && *caches ? format_text("%s/llmhip", caches) : format_text("%s/.cache/llmhip", home);
    char *path = format_text("%s/tiles.txt", folder);
    FILE *file = *mode == 'r' || make_folders(folder) ? fopen(path, mode) : NULL;
    free(path);
    free(folder);
    return file;
}

// A line is this, and then the tile's name.
static char *key_for(const ActiveGpu *gpu, unsigned build, const char *product) {
    return format_text("%s\t%s\t%d\t%s\t%u\t%s\t", printable(gpu->info.name).text,
                       printable(gpu->info.target).text, gpu->info.compute_units, gpu->runtime.compiler,
                       build, product);
}

GemmTile tile_cache_find(const ActiveGpu *gpu, unsigned build, const char *product) {
    FILE *file = open_cache("r");
    if (!file) return TILE_TUNED;
    char *key = key_for(gpu, build, product), line[1024];
    GemmTile tile = TILE_TUNED;
    while (!tile && fgets(line, sizeof line, file)) {
        line[strcspn(line, "\n")] = '\0';
        if (strncmp(line, key, strlen(key)) == 0) tile = gemm_tile_named(line + strlen(key));
    }
    free(key);
    fclose(file);
    return tile;
}

void tile_cache_add(const ActiveGpu *gpu, unsigned build, const char *product, GemmTile tile) {
    FILE *file = open_cache("a"); // one short append, so that runs at the same time do not mix their lines
    if (!file) return;
    char *key = key_for(gpu, build, product);
    fprintf(file, "%s%s\n", key, gemm_tile_names[tile]);
    free(key);
    fclose(file);
}
