#include "state.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "checksum.h"
#include "fail.h"
#include "io/model_file.h"

static State state_at(const GPT2 *model, size_t offset) {
    size_t index = offset - model->share.first;
    return (State){has_master(model) ? model->state.master + index : (float *)model->params + offset,
                   model->state.m + index, model->state.v + index};
}

static float *array_at(const GPT2 *model, StateArray array, size_t offset) {
    State state = state_at(model, offset);
    return array == FIRST_MOMENT ? state.m : array == SECOND_MOMENT ? state.v : state.master;
}

static bool is_on_host(const GPT2 *model, StateArray array) {
    return model->offloaded && (array != MASTER_WEIGHTS || has_master(model));
}

void state_store(void *context, StateArray array, size_t offset, float *values, size_t count) {
    const GPT2 *model = context;
    Range kept = overlap((Range){offset, offset + count}, model->share);
    if (kept.first < kept.end && (array != MASTER_WEIGHTS || has_master(model))) {
        float *to = array_at(model, array, kept.first), *from = values + (kept.first - offset);
        size_t bytes = (kept.end - kept.first) * sizeof *values;
        if (is_on_host(model, array))
            memcpy(to, from, bytes);
        else
            model->ops->upload(to, from, bytes);
    }
    if (array != MASTER_WEIGHTS) return;
    narrow_from_fp32(model->ops->precision, values, count);
    model->ops->upload((char *)model->params + bytes_of(model, offset), values, bytes_of(model, count));
}

void state_store_weights(void *context, size_t offset, float *values, size_t count) {
    state_store(context, MASTER_WEIGHTS, offset, values, count);
}

void state_fetch(void *context, StateArray array, size_t offset, float *values, size_t count) {
    const GPT2 *model = context;
    if (is_on_host(model, array)) {
        model->ops->download(values, model->params, 1); // waits for the copies of the last update
        memcpy(values, array_at(model, array, offset), count * sizeof *values);
    } else {
        model->ops->download(values, array_at(model, array, offset), count * sizeof *values);
    }
}

void state_start(GPT2 *model, const Options *options) {
    if (is_model_path(options->model))
        model_file_read(options->model, state_store_weights, model);
    else
        model_initialize(&model->config, (uint32_t)options->seed, state_store_weights, model);
    size_t bytes = (model->share.end - model->share.first) * sizeof(float);
    for (StateArray array = FIRST_MOMENT; array <= SECOND_MOMENT && bytes; array++) {
        float *moment = array_at(model, array, model->share.first);
        if (model->offloaded)
            memset(moment, 0, bytes);
        else
            model->ops->zero(moment, bytes);
    }
}

enum { PIECE = 1 << 20 };

// Returns how many of the values from `first` on it has fetched.
static size_t download_piece(const GPT2 *model, void *piece, const void *device, size_t first, size_t size) {
    size_t count = model->parameter_count - first < PIECE ? model->parameter_count - first : PIECE;
    model->ops->download(piece, (const char *)device + first * size, count * size);
    return count;
}

void state_write_all(const GPT2 *model, OutputFile *file, const void *device, Precision precision) {
    size_t size = precision_bytes(precision);
    void *piece = host_allocate(PIECE, size);
    for (size_t done = 0; done < model->parameter_count; done += PIECE)
        output_write(file, piece, download_piece(model, piece, device, done, size) * size);
    free(piece);
}

size_t state_check_weights(const GPT2 *model, uint32_t *checksum) {
    float *piece = host_allocate(PIECE, sizeof *piece);
    size_t fault = SIZE_MAX;
    for (size_t done = 0; done < model->parameter_count && fault == SIZE_MAX; done += PIECE) {
        size_t count = download_piece(model, piece, model->params, done, bytes_of(model, 1));
        *checksum = checksum_add(*checksum, piece, bytes_of(model, count));
        widen_to_fp32(model->ops->precision, piece, count);
        for (size_t i = 0; i < count && fault == SIZE_MAX; i++)
            if (!isfinite(piece[i])) fault = done + i;
    }
    free(piece);
    return fault;
}

static void copy_state(const GPT2 *model, State to, State from, size_t count, bool to_device) {
    if (has_master(model)) model->ops->copy_pinned(to.master, from.master, count * sizeof(float), to_device);
    model->ops->copy_pinned(to.m, from.m, count * sizeof(float), to_device);
    model->ops->copy_pinned(to.v, from.v, count * sizeof(float), to_device);
}

State state_borrow(const GPT2 *model, size_t offset, size_t count) {
    State home = state_at(model, offset), piece = model->piece;
    if (!model->offloaded) return home;
    if (!has_master(model)) piece.master = home.master; // the weights themselves, which never leave
    copy_state(model, piece, home, count, true);
    return piece;
}

void state_return(const GPT2 *model, size_t offset, size_t count) {
    if (model->offloaded) copy_state(model, state_at(model, offset), model->piece, count, false);
}
