#include "debug_state.h"

#include <stdlib.h>

#include "../base/fail.h"
#include "../base/paths.h"

__attribute__((noreturn)) static void refuse(const char *path) {
    fail(EXIT_BAD_INPUT,
         "%s: already exists, with other contents. Move it, or give --dump-state another name.", path);
}

void debug_state_check_path(const char *path) {
    if (path_exists(path) && !is_of_kind(path, MAGIC_DEBUG_STATE)) refuse(path);
}

OutputFile debug_state_create(const char *path, int B, int T) {
    return output_create(path, MAGIC_DEBUG_STATE, (int32_t[HEADER_INTS]){MAGIC_DEBUG_STATE, 2, B, T},
                         HEADER_BYTES);
}

static void write_gradients(OutputFile *file, const Model *model) {
    enum { PIECE = 1 << 20 };
    float *piece = host_allocate(PIECE, sizeof *piece);
    for (size_t done = 0, total = model->tensors.parameters; done < total; done += PIECE) {
        size_t bytes = (total - done < PIECE ? total - done : PIECE) * sizeof *piece;
        model->ops->download(piece, model->grads + done, bytes);
        output_write(file, piece, bytes);
    }
    free(piece);
}

void debug_state_finish(OutputFile *file, const Model *model, float loss) {
    output_write(file, &loss, sizeof loss);
    write_gradients(file, model);
    if (!path_exists(file->path)) {
        output_finish(file);
        return;
    }
    char *path = format_text("%s", file->path);
    uint32_t checksum = file->checksum;
    output_discard(file);
    InputFile present = input_open_headerless(path, MAGIC_DEBUG_STATE, "Give --dump-state another name.");
    if (present.payload_bytes == 0 || input_checksum(&present, present.payload_bytes) != checksum)
        refuse(path);
    input_close(&present);
    free(path);
}
