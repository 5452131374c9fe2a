#include "dump.h"

#include <stdlib.h>

#include "../formats/debug_state.h"

static void dump_logits(const Passes *passes, const Model *model, Batch batch, OutputFile *file) {
    int N = batch.B * model->T;
    batch.targets = batch.inputs; // so that no row is left out
    Model pass = batch_upload(model, batch);
    passes->forward(&pass, whole_batch(&pass));
    for (int first = 0; first < N; first += model->head_rows) {
        int rows = min(model->head_rows, N - first);
        float *logits = passes->logits(model, first, rows);
        for (size_t row = 0; row < (size_t)rows; row++)
            output_write(file, logits + row * (size_t)model->config.Vp,
                         (size_t)model->config.V * sizeof *logits);
        free(logits);
    }
}

static OutputFile dump_batch(const Passes *passes, const Model *model, Job *job, const char *path) {
    OutputFile file = debug_state_create(path, job->B, job->T);
    size_t batch_bytes = (size_t)job->B * (size_t)job->T * sizeof(int32_t);
    Batch batch = loader_next(&job->train, job->B); // its slices lie end to end
    output_write(&file, batch.inputs, batch_bytes);
    output_write(&file, batch.targets, batch_bytes);
    loader_rewind(&job->train);
    for (int done = 0; done < job->B; done += model->B)
        dump_logits(passes, model, loader_next(&job->train, job->B), &file);
    loader_rewind(&job->train);
    return file;
}

void dump_state(const Passes *passes, const Optimizer *optimizer, Job *job, const char *path) {
    const Model *model = optimizer->model;
    OutputFile file = model->texts ? debug_state_create(path, 0, 0) : dump_batch(passes, model, job, path);
    float loss = passes->step_loss(optimizer, job);
    loader_rewind(&job->train);
    debug_state_finish(&file, model, loss);
}
