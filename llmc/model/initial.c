#include "initial.h"

#include <stdlib.h>
#include <string.h>

#include "../base/fail.h"
#include "../base/random.h"

static void start(const Tensor *tensor, int rank, Mersenne *generator, WeightSink *sink, void *context) {
    size_t used = (size_t)tensor->used_rows * (size_t)tensor->columns;
    float *values = host_allocate(tensor_size(tensor), sizeof *values), value = tensor->start.value;
    switch (tensor->start.kind) {
    case START_NORMAL: fill_normal(generator, values, used, value); break;
    case START_UNIFORM:
        for (size_t i = 0; i < used; i++)
            values[i] =
                tensor->start.centre + value * ((float)(mersenne_next(generator) >> 8) * 0x1p-23f - 1);
        break;
    case START_CONSTANT:
        for (size_t i = 0; i < used; i++) values[i] = value;
    }
    size_t adapter = (size_t)rank * (size_t)tensor->columns;
    for (size_t i = 0, idle = tensor->idle_adapters; idle; i++, idle >>= 1)
        if (idle & 1) memset(values + i * adapter, 0, adapter * sizeof *values);
    sink(context, tensor, 0, values, tensor_size(tensor));
    free(values);
}

// What lies outside the blocks goes with the first, which for GPT-2 gives the numbers of llm.c and PyTorch.
void initial_weights(const Tensors *tensors, int layers, uint32_t seed, WeightSink *sink, void *context) {
    Mersenne generator = mersenne_seed(seed);
    for (int layer = 0; layer < layers; layer++)
        for (const Tensor *each = tensors->items; each < tensors->items + tensors->count; each++)
            if (!each->is_adapter && (each->layer < 0 ? 0 : each->layer) == layer)
                start(each, 0, &generator, sink, context);
}

void initial_adapters(const Tensors *tensors, uint32_t seed, WeightSink *sink, void *context) {
    Mersenne generator = mersenne_seed(seed);
    for (int i = 0; i < tensors->stored_count; i++)
        start(tensors->stored[i], tensors->lora.rank, &generator, sink, context);
}
