#include "trainer.h"

#include "../formats/model_file.h"
#include "../model/frozen.h"
#include "../model/initial.h"

static void lay_out(Trainer *trainer, const Blueprint *plan, Task *task, void *device_memory,
                    void *pinned_memory) {
    Model *model = &trainer->model;
    trainer->pinned = (Arena){.memory = pinned_memory};
    trainer->arena = (Arena){.memory = device_memory, .guard = model->ops->guard};
    model_lay_out_parameters(model, &trainer->arena);
    frozen_lay_out(model, &trainer->arena, &trainer->pinned, plan->rank, plan->ranks);
    if (model->trains) optimizer_lay_out(&trainer->optimizer, &trainer->arena, &trainer->pinned);
    model_lay_out_activations(model, &trainer->arena, &trainer->pinned);
    if (task->objective->lay_out) task->objective->lay_out(task, model, &trainer->arena);
}

static void measure(Trainer *trainer, const Blueprint *plan, Fit fit) {
    Model *model = &trainer->model;
    *model = model_describe(plan->ops, &plan->config, plan->lora, plan->purpose, fit);
    Range all = {0, model->trains ? model->tensors.parameters : 0};
    trainer->optimizer = (Optimizer){
        .model = model,
        .kind = plan->optimizer,
        .offloaded = fit.offload && model->trains,
        .sharers = plan->shards_state ? plan->ranks : 0,
        .share = plan->shards_state ? share_of_rank(&model->tensors, plan->optimizer, plan->rank, plan->ranks)
                                    : all,
    };
    Task untouched = *plan->task;
    lay_out(trainer, plan, &untouched, NULL, NULL);
}

Footprint trainer_footprint(const Trainer *trainer) {
    return (Footprint){trainer->arena, trainer->pinned.used};
}

Footprint trainer_measure(const Blueprint *blueprint, Fit fit) {
    Trainer trainer;
    measure(&trainer, blueprint, fit);
    model_free(&trainer.model);
    return trainer_footprint(&trainer);
}

int trainer_fullest_rank(const Blueprint *plan) {
    Model model = model_describe(plan->ops, &plan->config, plan->lora, plan->purpose, (Fit){0});
    int fullest = 0;
    size_t most = 0;
    for (int rank = 0; plan->shards_state && rank < plan->ranks; rank++) {
        Range share = share_of_rank(&model.tensors, plan->optimizer, rank, plan->ranks);
        if (share.end - share.first > most) most = share.end - share.first, fullest = rank;
    }
    model_free(&model);
    return fullest;
}

bool trainer_allocate(Trainer *trainer, const Blueprint *blueprint, Fit fit) {
    const Backend *ops = blueprint->ops;
    measure(trainer, blueprint, fit);
    void *memory = ops->allocate(trainer->arena.used);
    if (!memory) {
        model_free(&trainer->model);
        return false;
    }
    lay_out(trainer, blueprint, blueprint->task, memory,
            trainer->pinned.used ? ops->allocate_pinned(trainer->pinned.used) : NULL);
    model_ready(&trainer->model);
    return true;
}

void trainer_free(Trainer *trainer) {
    trainer->model.ops->release(trainer->arena.memory);
    if (trainer->pinned.used) trainer->model.ops->release_pinned(trainer->pinned.memory);
    model_free(&trainer->model);
}

static void load(Trainer *trainer, const char *model, const Base *base, uint32_t seed) {
    if (is_model_path(model))
        model_file_read(model, state_store_weights, &trainer->optimizer);
    else if (base->pipe)
        model_pipe_read(base->pipe, &trainer->model.config, base->pipe_has_bf16, state_store_weights,
                        &trainer->optimizer);
    else
        initial_weights(&trainer->model.tensors, trainer->model.config.L, seed, state_store_weights,
                        &trainer->optimizer);
}

void trainer_load_base(Trainer *trainer, const Base *base, uint32_t seed) {
    if (base->source) load(trainer, base->source, base, seed);
}

void trainer_start(Trainer *trainer, const char *model, const Base *base, uint32_t seed) {
    if (base->lora.rank && !base->has_adapters)
        initial_adapters(&trainer->model.tensors, seed, state_store_weights, &trainer->optimizer);
    else
        load(trainer, model, base, seed);
    optimizer_zero_moments(&trainer->optimizer);
}
