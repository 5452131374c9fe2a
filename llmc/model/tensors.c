#include "tensors.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../base/fail.h"

const Tensor no_tensor;

Tensors tensors_begin(int most, Lora lora) {
    return (Tensors){.items = host_allocate((size_t)most, sizeof(Tensor)),
                     .stored = (Tensor **)host_allocate((size_t)most, sizeof(Tensor *)),
                     .lora = lora};
}

static void freeze(Tensors *tensors, Tensor *tensor) {
    tensor->is_frozen = true, tensor->is_nf4 = tensor->is_projection && tensors->lora.in_nf4;
}

const Tensor *tensors_add(Tensors *tensors, Tensor tensor) {
    snprintf(tensor.name, sizeof tensor.name, tensor.layer < 0 ? "%s" : "%s[%d]", tensor.series,
             tensor.layer);
    tensor.is_matrix = tensor.columns > 0;
    if (!tensor.is_matrix) tensor.columns = 1;
    if (!tensor.experts) tensor.experts = 1;
    if (!tensor.used_rows) tensor.used_rows = tensor.rows;
    if (tensors->lora.rank && !tensor.is_adapter) freeze(tensors, &tensor);
    tensors->items[tensors->count] = tensor;
    return &tensors->items[tensors->count++];
}

static void store_series(Tensors *tensors, Tensor *first) {
    Range range = {.first = tensors->parameters};
    int begun = tensors->stored_count;
    for (Tensor *each = first; each < tensors->items + tensors->count; each++) {
        if (strcmp(each->series, first->series) != 0) continue;
        each->offset = tensors->parameters;
        range.end = tensors->parameters += tensor_size(each);
        tensors->stored[tensors->stored_count++] = each;
    }
    for (int i = begun; i < tensors->stored_count; i++) tensors->stored[i]->series_range = range;
}

void tensors_end(Tensors *tensors) {
    require_lora_targets(tensors->lora.targets, tensors->offered);
    for (Tensor *each = tensors->items; each < tensors->items + tensors->count; each++)
        if (!each->is_frozen && !each->series_range.end) store_series(tensors, each);
}

void tensors_freeze(Tensors *tensors, const char *name) {
    Tensor *last = tensors->stored[tensors->stored_count - 1];
    if (strcmp(last->name, name) != 0) return;
    freeze(tensors, last);
    tensors->parameters = last->offset;
}

void tensors_freeze_all(Tensors *tensors) {
    for (int i = 0; i < tensors->count; i++) freeze(tensors, &tensors->items[i]);
    tensors->stored_count = 0, tensors->parameters = 0;
}

void tensors_free(Tensors *tensors) {
    free(tensors->items);
    free((void *)tensors->stored);
}

static size_t count_used(const Tensors *tensors, bool with_frozen) {
    size_t count = 0;
    for (const Tensor *each = tensors->items; each < tensors->items + tensors->count; each++)
        if (!each->is_adapter && !each->is_buffer && (with_frozen || !each->is_frozen))
            count += (size_t)each->used_rows * (size_t)each->columns;
    return count;
}

size_t count_parameters(const Tensors *tensors) { return count_used(tensors, true); }

size_t count_trained_parameters(const Tensors *tensors) {
    return tensors->lora.rank ? tensors->adapter_values : count_used(tensors, false);
}

const Tensor *tensor_named(const Tensors *tensors, const char *name) {
    for (const Tensor *each = tensors->items; each < tensors->items + tensors->count; each++)
        if (strcmp(each->name, name) == 0) return each;
    return NULL;
}

const Tensor *tensor_holding(const Tensors *tensors, size_t offset) {
    int low = 0, high = tensors->stored_count;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        *(tensors->stored[middle]->offset <= offset ? &low : &high) = middle;
    }
    return tensors->stored[low];
}
