#include "dump.h"

#include <stdlib.h>

#include "../formats/debug_state.h"
#include "../network.h"

static void dump_logits(const Model *model, Batch batch, OutputFile *file) {
    Pass pass = inputs_upload(model, batch);
    network_forward(&pass);
    for (int first = 0; first < pass.N; first += model->head.chunk) {
        int rows = min(model->head.chunk, pass.N - first);
        float *logits = head_logits(model, first, rows);
        for (size_t row = 0; row < (size_t)rows; row++)
            output_write(file, logits + row * (size_t)model->config.Vp,
                         (size_t)model->config.V * sizeof *logits);
        free(logits);
    }
}

static OutputFile dump_batch(const Model *model, Task *task, const char *path) {
    OutputFile file = debug_state_create(path, task->B, task->T);
    size_t batch_bytes = (size_t)task->B * (size_t)task->T * sizeof(int32_t);
    Batch batch = loader_next(&task->train, task->B); // its slices lie end to end
    output_write(&file, batch.inputs, batch_bytes);
    output_write(&file, batch.targets, batch_bytes);
    loader_rewind(&task->train);
    for (int done = 0; done < task->B; done += model->B)
        dump_logits(model, loader_next(&task->train, task->B), &file);
    loader_rewind(&task->train);
    return file;
}

void dump_state(const Optimizer *optimizer, Task *task, const char *path) {
    const Model *model = optimizer->model;
    OutputFile file =
        task->objective->shares_batches ? debug_state_create(path, 0, 0) : dump_batch(model, task, path);
    float loss = (float)download_outcome(model, task_gradients(task, optimizer)).loss;
    loader_rewind(&task->train);
    debug_state_finish(&file, model, loss);
}
