#include "base_copy.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "../base/paths.h"
#include "../report/report.h"
#include "run_folder.h"
#include "shared_base.h"

static bool is_same_file(const char *a, const char *b) {
    struct stat left, right;
    return path_stat(a, &left) == 0 && path_stat(b, &right) == 0 && left.st_dev == right.st_dev &&
           left.st_ino == right.st_ino;
}

static uint32_t save_frozen(const Model *model, const char *path) {
    Model plain = *model;
    plain.tensors = tensors_of(&model->config, (Lora){0});
    for (int i = 0; i < plain.tensors.count; i++)
        plain.tensors.items[i].value = tensor_named(&model->tensors, plain.tensors.items[i].name)->value;
    uint32_t checksum = 0;
    model_file_write(path, &plain, NULL, (ModelNotes){0}, &checksum);
    tensors_free(&plain.tensors);
    return checksum;
}

void base_keep(Base *base, const Model *model, const char *folder) {
    if (!base->source) return;
    bool is_file = is_model_path(base->source);
    char *kept = base_find_in(folder);
    bool is_kept =
        kept && is_file && (is_same_file(kept, base->source) || model_file_checksum(kept) == base->checksum);
    free(kept);
    if (is_kept) return;
    RunPath paths[OWN_BASE_NAMES];
    for (int i = 0; i < OWN_BASE_NAMES; i++) paths[i] = run_folder_file(folder, base_names[i]);
    for (int i = 0; i < OWN_BASE_NAMES; i++)
        run_folder_set_aside(paths[i], "the run's base model needs that name");
    const char *path = paths[is_file && !is_safetensors_path(base->source)].text;
    report_note("The adapters need their base model, so the run keeps it as %s.", path);
    if (is_file)
        shared_base_put(path, base->source, base->checksum);
    else
        base->checksum = save_frozen(model, path);
}
