#include "optimizer.h"

#include <string.h>

static bool has_master(const Optimizer *optimizer) {
    return optimizer->model->ops->precision != PRECISION_FP32;
}

// Shares are equal, but for starting on an aligned element, or at the nearer end of a matrix that Muon takes.
static size_t start_of_share(const Tensors *tensors, OptimizerKind kind, int rank, int ranks) {
    enum { ALIGNMENT = 64 };
    if (rank == ranks) return tensors->parameters;
    size_t start = tensors->parameters * (size_t)rank / (size_t)ranks / ALIGNMENT * ALIGNMENT;
    const Tensor *cut = tensor_holding(tensors, start);
    size_t size = tensor_size(cut);
    return is_muons(kind, cut) ? cut->offset + (start - cut->offset + size / 2) / size * size : start;
}

Range share_of_rank(const Tensors *tensors, OptimizerKind kind, int rank, int ranks) {
    return (Range){start_of_share(tensors, kind, rank, ranks),
                   start_of_share(tensors, kind, rank + 1, ranks)};
}

static State take_state(const Optimizer *optimizer, Arena *arena, size_t count) {
    State state = {.master = has_master(optimizer) ? arena_take(arena, count * sizeof(float)) : NULL};
    state.m = arena_take(arena, count * sizeof(float));
    state.v = arena_take(arena, count * sizeof(float));
    return state;
}

void optimizer_lay_out(Optimizer *optimizer, Arena *device, Arena *pinned) {
    const Model *model = optimizer->model;
    size_t largest = 0; // of a block's matrices, which Muon needs whole
    int longest_short_side = 0;
    for (Role role = FIRST_IN_BLOCK; role <= LAST_IN_BLOCK; role++) {
        const Tensor *each = tensor(model, role, 0);
        if (tensor_size(each) > largest) largest = tensor_size(each);
        longest_short_side = max(longest_short_side, min(each->rows, each->columns));
    }
    device->kind = OPTIMIZER_STATE;
    size_t count = optimizer->share.end - optimizer->share.first;
    optimizer->state = take_state(optimizer, optimizer->offloaded ? pinned : device, count);
    optimizer->piece_size = optimizer->offloaded ? largest : model->tensors.parameters;
    if (optimizer->offloaded) optimizer->piece = take_state(optimizer, device, largest);

    device->kind = SCRATCH;
    if (optimizer->kind == OPTIMIZER_MUON)
        optimizer->muon = muon_take_scratch(device, model->ops->precision, largest, longest_short_side);
    if (optimizer->sharers)
        optimizer->share_norms = arena_take(device, (size_t)optimizer->sharers * sizeof(float));
}

static State state_at(const Optimizer *optimizer, size_t offset) {
    const State *state = &optimizer->state;
    size_t index = offset - optimizer->share.first;
    return (State){has_master(optimizer) ? state->master + index
                                         : (float *)optimizer->model->weights + offset,
                   state->m + index, state->v + index};
}

static float *array_at(const Optimizer *optimizer, StateArray array, size_t offset) {
    State state = state_at(optimizer, offset);
    return array == FIRST_MOMENT ? state.m : array == SECOND_MOMENT ? state.v : state.master;
}

static bool is_on_host(const Optimizer *optimizer, StateArray array) {
    return optimizer->offloaded && (array != MASTER_WEIGHTS || has_master(optimizer));
}

void optimizer_zero_moments(const Optimizer *optimizer) {
    size_t bytes = (optimizer->share.end - optimizer->share.first) * sizeof(float);
    for (StateArray array = FIRST_MOMENT; array <= SECOND_MOMENT && bytes; array++) {
        float *moment = array_at(optimizer, array, optimizer->share.first);
        if (optimizer->offloaded)
            memset(moment, 0, bytes);
        else
            optimizer->model->ops->zero(moment, bytes);
    }
}

void state_store(void *context, StateArray array, size_t offset, float *values, size_t count) {
    const Optimizer *optimizer = context;
    const Model *model = optimizer->model;
    Range kept = overlap((Range){offset, offset + count}, optimizer->share);
    if (kept.first < kept.end && (array != MASTER_WEIGHTS || has_master(optimizer))) {
        float *to = array_at(optimizer, array, kept.first), *from = values + (kept.first - offset);
        size_t bytes = (kept.end - kept.first) * sizeof *values;
        if (is_on_host(optimizer, array))
            memcpy(to, from, bytes);
        else
            model->ops->upload(to, from, bytes);
    }
    if (array != MASTER_WEIGHTS) return;
    narrow_from_fp32(model->ops->precision, values, count);
    model->ops->upload((char *)model->weights + bytes_of(model, offset), values, bytes_of(model, count));
}

void state_store_weights(void *context, size_t offset, float *values, size_t count) {
    state_store(context, MASTER_WEIGHTS, offset, values, count);
}

void state_fetch(void *context, StateArray array, size_t offset, float *values, size_t count) {
    const Optimizer *optimizer = context;
    const Model *model = optimizer->model;
    if (is_on_host(optimizer, array)) {
        model->ops->download(values, model->weights, 1); // waits for the copies of the last update
        memcpy(values, array_at(optimizer, array, offset), count * sizeof *values);
    } else {
        model->ops->download(values, array_at(optimizer, array, offset), count * sizeof *values);
    }
}

static void copy_state(const Optimizer *optimizer, State to, State from, size_t count, bool to_device) {
    const Backend *ops = optimizer->model->ops;
    if (has_master(optimizer)) ops->copy_pinned(to.master, from.master, count * sizeof(float), to_device);
    ops->copy_pinned(to.m, from.m, count * sizeof(float), to_device);
    ops->copy_pinned(to.v, from.v, count * sizeof(float), to_device);
}

State state_borrow(const Optimizer *optimizer, size_t offset, size_t count) {
    State home = state_at(optimizer, offset), piece = optimizer->piece;
    if (!optimizer->offloaded) return home;
    if (!has_master(optimizer)) piece.master = home.master; // the weights themselves, which never leave
    copy_state(optimizer, piece, home, count, true);
    return piece;
}

void state_return(const Optimizer *optimizer, size_t offset, size_t count) {
    if (optimizer->offloaded)
        copy_state(optimizer, state_at(optimizer, offset), optimizer->piece, count, false);
}
