#include "base.h"

#include <stdlib.h>

#include "../base/fail.h"
#include "../base/paths.h"

const char *const base_names[] = {"base.safetensors", "base.bin", "init/model.safetensors", "init/model.bin"};

char *base_find_in(const char *folder) {
    for (int i = 0; i < BASE_NAMES; i++) {
        char *path = format_text("%s/%s", folder, base_names[i]);
        if (path_exists(path)) return path;
        free(path);
    }
    return NULL;
}

static char *find_for(const char *adapters) {
    char *folder = folder_of(adapters), *found = base_find_in(folder);
    free(folder);
    if (!found)
        fail(EXIT_BAD_INPUT,
             "%s: holds only adapters, and their base model is not beside it as base.* or init/model.*. Put "
             "that back, or give the trainer --base FILE.",
             adapters);
    return found;
}

static void require_same(const char *flag, double given, double stored, const char *path) {
    if (given != UNSET && given != stored)
        fail(EXIT_USAGE,
             "%s %g: %s was trained with %g. Leave the flag out, or start another run from its merged model: "
             "llmhip convert %s merged.safetensors",
             flag, given, path, stored, path);
}

static int bits(int in_nf4) { return in_nf4 == UNSET ? UNSET : in_nf4 ? 4 : 16; }

static Lora choose_lora(const Options *options, const char *name, Lora stored, bool resumes) {
    Lora given = options->lora;
    if (stored.rank || resumes) require_same("--lora", given.rank, stored.rank, name);
    if (stored.rank) {
        require_same("--lora-alpha", given.alpha, stored.alpha, name);
        if (resumes) require_same("--base-bits", bits(given.in_nf4), bits(stored.in_nf4), name);
        if (given.targets && given.targets != stored.targets)
            fail(EXIT_USAGE, "--lora-targets: %s was trained with %s. Leave the flag out.", name,
                 spell_lora_targets(stored.targets));
        if (given.in_nf4 != UNSET) stored.in_nf4 = given.in_nf4;
        return stored;
    }
    if (options->base)
        fail(EXIT_USAGE, "--base: is for a file of adapters, which %s is not. Leave it out.", name);
    if (given.rank > 0)
        return (Lora){given.rank, given.alpha == UNSET ? (float)given.rank : given.alpha,
                      .in_nf4 = given.in_nf4 == 1, .targets = given.targets};
    if (given.targets) fail(EXIT_USAGE, "--lora-targets: is for adapters. Add --lora 16, or leave it out.");
    if (given.alpha == UNSET && only_runs_model(options)) return (Lora){.in_nf4 = given.in_nf4 == 1};
    if (given.in_nf4 == 1 || given.alpha != UNSET)
        fail(EXIT_USAGE, "%s: is for a frozen model with adapters. Add --lora 16, or leave it out.",
             given.in_nf4 == 1 ? "--base-bits 4" : "--lora-alpha");
    return (Lora){0};
}

Base base_open(const Options *options, const char *name, const ModelFile *model, bool resumes) {
    Base base = {choose_lora(options, name, model->lora, resumes), .has_adapters = model->lora.rank,
                 .pipe = options->weights, .pipe_has_bf16 = options->stored_in_bf16};
    if (!base.lora.rank || options->plan) return base;
    base.source = !base.has_adapters ? format_text("%s", name)
                  : options->base    ? format_text("%s", options->base)
                                     : find_for(name);
    if (base.pipe) return base; // its writer has matched it with the adapters
    if (base.has_adapters || is_model_path(base.source))
        base.checksum = model_file_checksum(base.source);
    else if (base.lora.in_nf4 && options->output)
        fail(EXIT_USAGE,
             "--base-bits 4: needs a model file, which the run can keep, but %s is a new model. Save it "
             "first with -x 0 -o DIR.",
             base.source);
    if (base.has_adapters && base.checksum != model->base_checksum)
        fail(EXIT_BAD_INPUT,
             "%s: is not the model that %s was trained on: it has changed, or is another. Restore it, or "
             "give the trainer --base FILE.",
             base.source, name);
    return base;
}

ModelFile base_header(const Base *base, const ModelFile *adapters) {
    ModelFile file = base->pipe ? (ModelFile){.config = config_from_descriptor(base->source, base->source)}
                                : model_file_open(base->source);
    model_file_close(&file);
    if (file.lora.rank || !config_equal_but_for_padding(&file.config, &adapters->config))
        fail(EXIT_BAD_INPUT,
             "%s: has a different shape from the model that %s was made for. Convert both again.",
             base->source, adapters->file.path);
    return file;
}
