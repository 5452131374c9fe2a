#include "parallel.h"

#include <stdlib.h>

#include "../base/fail.h"
#include "ranks.h"

static Range share(const Optimizer *optimizer, int rank) {
    return share_of_rank(&optimizer->model->tensors, optimizer->kind, rank, ranks.count);
}

// The lowest rank whose share ends after `offset`.
static int owner_of(const Optimizer *optimizer, size_t offset) {
    int low = 0, high = ranks.count - 1;
    while (low < high) {
        int middle = (low + high) / 2;
        if (share(optimizer, middle).end > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static void sum_range(const Optimizer *optimizer, Range range) {
    while (range.first < range.end) {
        int root = optimizer->sharers ? owner_of(optimizer, range.first) : EVERY_RANK;
        Range part = optimizer->sharers ? overlap(range, share(optimizer, root)) : range;
        collectives->sum(optimizer->model->grads + part.first, part.end - part.first, root);
        range.first = part.end;
    }
}

void sum_gradients(const Optimizer *optimizer, int layer) {
    const Model *model = optimizer->model;
    if (ranks.count == 1 || (layer < 0 && model->tensors.lora.rank)) return;
    collectives->begin();
    for (int i = 0; i < model->tensors.stored_count; i++) {
        const Tensor *each = model->tensors.stored[i];
        if (each->layer != layer || each->is_frozen) continue;
        int positions = model->config.first_position + model->T; // later ones have no gradient
        int rows = each == model->wpe ? min(positions, each->rows) : each->rows;
        sum_range(optimizer, (Range){each->offset, each->offset + (size_t)rows * (size_t)each->columns});
    }
    collectives->end();
}

void measure_gradients(const Optimizer *optimizer) {
    const Backend *ops = optimizer->model->ops;
    float *norm = optimizer->model->gradient_norm;
    if (ranks.count > 1) collectives->join();
    GlobalNorm own = {norm, optimizer->model->grads + optimizer->share.first,
                      optimizer->share.end - optimizer->share.first};
    if (!optimizer->sharers) {
        ops->global_norm(&own);
        return;
    }
    // The norm of the whole is the norm of the shares' norms.
    ops->zero(optimizer->share_norms, (size_t)ranks.count * sizeof(float));
    own.norm = optimizer->share_norms + ranks.rank;
    if (own.count) ops->global_norm(&own);
    collectives->begin();
    collectives->sum(optimizer->share_norms, (size_t)ranks.count, EVERY_RANK);
    collectives->end();
    collectives->join();
    ops->global_norm(&(GlobalNorm){norm, optimizer->share_norms, (size_t)ranks.count});
}

// Of an array with `size` bytes for each parameter.
static void gather_shares(const Optimizer *optimizer, char *array, size_t size) {
    if (!optimizer->sharers) return;
    collectives->begin();
    for (int rank = 0; rank < ranks.count; rank++) {
        Range range = share(optimizer, rank);
        if (range.first < range.end)
            collectives->broadcast(array + size * range.first, size * (range.end - range.first), rank);
    }
    collectives->end();
    collectives->join();
}

void gather_weights(const Optimizer *optimizer) {
    gather_shares(optimizer, optimizer->model->weights, bytes_of(optimizer->model, 1));
}

void gather_masters(const Optimizer *optimizer, float *device) {
    enum { PIECE = 1 << 20 };
    float *piece = host_allocate(PIECE, sizeof *piece);
    for (size_t at = optimizer->share.first; at < optimizer->share.end; at += PIECE) {
        size_t left = optimizer->share.end - at, count = left < PIECE ? left : PIECE;
        state_fetch((void *)optimizer, MASTER_WEIGHTS, at, piece, count);
        optimizer->model->ops->upload(device + at, piece, count * sizeof *piece);
    }
    free(piece);
    gather_shares(optimizer, (char *)device, sizeof *device);
}
