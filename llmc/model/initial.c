#include "initial.h"

#include <math.h>
#include <stdlib.h>

#include "../base/fail.h"
#include "../base/random.h"

static bool is_norm_weight(Role role) {
    return role == LN1_W || role == LN2_W || role == LNF_W || role == QNORM_W || role == KNORM_W ||
           role == LN1POST_W || role == LN2POST_W;
}

// A layer at a time, which for GPT-2 makes the same draws as llm.c and PyTorch.
void initial_weights(const Config *config, const Tensors *tensors, uint32_t seed, WeightSink *sink,
                     void *context) {
    // The two projections of every layer add up in the residual stream, so they start smaller.
    const float deviation = 0.02f, projection_deviation = deviation * (1 / sqrtf(2 * (float)config->L));
    Mersenne generator = mersenne_seed(seed);
    for (int layer = 0; layer < config->L; layer++)
        for (Role role = WTE; role < FIRST_ADAPTER; role++) {
            const Tensor *tensor = tensor_at(tensors, role, layer);
            size_t size = tensor_size(tensor);
            if (!size) continue;
            float *values = host_allocate(size, sizeof *values);
            if (tensor->is_matrix)
                fill_normal(&generator, values, (size_t)tensor->used_rows * (size_t)tensor->columns,
                            role == ATTPROJ_W || role == FCPROJ_W ? projection_deviation : deviation);
            for (size_t i = 0; i < size && is_norm_weight(role); i++)
                values[i] = (float)(1 - config->norm_offset);
            sink(context, tensor, 0, values, size);
            free(values);
        }
}

// As in PEFT: `up` is zero, so that the model starts as it was, and `down` is uniform.
void initial_adapters(const Tensors *tensors, uint32_t seed, WeightSink *sink, void *context) {
    Mersenne generator = mersenne_seed(seed);
    for (int index = tensors->first[FIRST_ADAPTER]; index < tensors->count; index++) {
        const Tensor *tensor = &tensors->items[index];
        float *values = host_allocate(tensor_size(tensor), sizeof *values),
              bound = 1 / sqrtf((float)tensor->columns);
        for (size_t i = 0; is_down(tensor->role) && i < (size_t)tensor->used_rows * (size_t)tensor->columns;
             i++)
            values[i] = bound * ((float)(mersenne_next(&generator) >> 8) * 0x1p-23f - 1);
        sink(context, tensor, 0, values, tensor_size(tensor));
        free(values);
    }
}
