#include "tile_cache.h"

#include <stdlib.h>

#include "../base/fail.h"
#include "user_cache.h"

static const char FILE_NAME[] = "tiles.txt";

static char *key_for(const ActiveGpu *gpu, unsigned build, const char *gemm) {
    return format_text("%s\t%s\t%d\t%s\t%u\t%s", printable(gpu->info.name).text,
                       printable(gpu->info.target).text, gpu->info.compute_units, gpu->runtime.compiler,
                       build, gemm);
}

GemmTile tile_cache_find(const ActiveGpu *gpu, unsigned build, const char *gemm) {
    char *key = key_for(gpu, build, gemm), *name = user_cache_find(FILE_NAME, key);
    GemmTile tile = name ? gemm_tile_named(name) : TILE_TUNED;
    free(name);
    free(key);
    return tile;
}

void tile_cache_add(const ActiveGpu *gpu, unsigned build, const char *gemm, GemmTile tile) {
    char *key = key_for(gpu, build, gemm);
    user_cache_add(FILE_NAME, key, gemm_tile_names[tile]);
    free(key);
}
