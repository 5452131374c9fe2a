#include "gpt2.h"

#include <stdlib.h>

#include "fail.h"

static void *take_rows(GPT2 *model, int rows, int width) {
    return arena_take(&model->arena, bytes_of(model, (size_t)rows * (size_t)width));
}

static void *take_words(GPT2 *model, size_t count) { return arena_take(&model->arena, 4 * count); }

static Normed take_normed(GPT2 *model, const Normed *shared) {
    int N = model->B * model->T;
    Normed normed = {.out = shared ? shared->out : take_rows(model, N, model->config.C)};
    normed.mean = take_words(model, (size_t)N);
    normed.rstd = take_words(model, (size_t)N);
    return normed;
}

// Gives every tensor its place in the arena. Runs twice: to measure, and then over real memory.
static void lay_out(GPT2 *model) {
    int N = model->B * model->T, C = model->config.C, L = model->config.L;
    size_t P = model->parameter_count;
    size_t padded_T = (size_t)(model->T + ATTENTION_PADDING - 1) / ATTENTION_PADDING * ATTENTION_PADDING;
    size_t queries = (size_t)model->B * (size_t)model->config.NH * padded_T;

    model->master = take_words(model, P);
    bool is_fp32 = model->ops->precision == PRECISION_FP32;
    model->params = is_fp32 ? model->master : arena_take(&model->arena, bytes_of(model, P));
    model->grads = take_words(model, P);
    model->m = take_words(model, P);
    model->v = take_words(model, P);
    if (model->optimizer == OPTIMIZER_MUON) model->muon = muon_take_scratch(&model->arena, C);

    model->tokens = take_words(model, (size_t)N + 1);
    model->order = take_words(model, (size_t)N);
    model->lnf = take_normed(model, NULL);
    const Normed *shared_norm = model->recompute >= RECOMPUTE_LAYERNORM ? &model->lnf : NULL;
    for (int l = 0; l < L; l++) {
        Block *block = &model->blocks[l];
        block->input = take_rows(model, N, C);
        block->ln1 = take_normed(model, shared_norm);
        block->qkv = take_rows(model, N, 3 * C);
        block->attention = take_rows(model, N, C);
        block->lse = take_words(model, queries);
        block->attended = take_rows(model, N, C);
        block->ln2 = take_normed(model, shared_norm);
        block->fc = take_rows(model, N, 4 * C);
        bool shares_gelu = l > 0 && model->recompute >= RECOMPUTE_GELU;
        block->gelu = shares_gelu ? model->blocks[0].gelu : take_rows(model, N, 4 * C);
    }
    model->blocks[L].input = take_rows(model, N, C);
    model->logits = take_rows(model, model->head_rows, model->config.Vp);
    model->results = take_words(model, (size_t)N + 1);

    model->dresidual = take_rows(model, N, C);
    model->dnarrow = take_rows(model, N, C);
    model->dwide = take_rows(model, N, 4 * C);
    model->delta = take_words(model, queries);
    model->workspace = arena_take(&model->arena, model->ops->workspace_bytes(C));
}

GPT2 gpt2_create(const Backend *ops, const Job *job, const Options *options) {
    int N = job->B * job->T;
    // Each chunk of the head rewrites wte's whole gradient, which costs 3% of a GPU step at 4,096 tokens.
    int head_rows = ops->precision == PRECISION_BF16 ? 4096 : 1024;
    GPT2 model = {
        .ops = ops,
        .config = job->config,
        .B = job->B,
        .T = job->T,
        .head_rows = min(N, head_rows),
        .recompute = (Recompute)options->recompute,
        .optimizer = (Optimizer)options->optimizer,
        .parameter_count = model_parameter_count(&job->config),
        .arena = {.backend = ops},
        .blocks = host_allocate((size_t)job->config.L + 1, sizeof(Block)),
        .host_order = host_allocate((size_t)N, sizeof(int32_t)),
        .host_token_counts = host_allocate((size_t)job->config.V + 1, sizeof(int32_t)),
        .host_results = host_allocate((size_t)N + 1, sizeof(float)),
    };
    lay_out(&model);
    size_t bytes = model.arena.used;
    model.arena = (Arena){.backend = ops, .memory = ops->allocate(bytes)};
    if (!model.arena.memory)
        fail(EXIT_DEVICE,
             "%s: has no room for the %zu MiB that this run needs. Lower -b (-d %d keeps the tokens in a "
             "step), "
             "add -r 2, or choose a smaller model.",
             ops->name, bytes >> 20, N * job->batches_per_step);
    lay_out(&model);
    ops->use_workspace(model.workspace, ops->workspace_bytes(job->config.C));
    return model;
}

void gpt2_start_from(GPT2 *model, float *parameters) {
    const Backend *ops = model->ops;
    size_t P = model->parameter_count;
    ops->upload(model->master, parameters, P * sizeof(float));
    if (model->params != model->master) {
        narrow_from_fp32(ops->precision, parameters, P);
        ops->upload(model->params, parameters, bytes_of(model, P));
    }
    free(parameters);
    ops->zero(model->grads, P * sizeof(float)); // positions past T never get a gradient
    ops->zero(model->m, P * sizeof(float));
    ops->zero(model->v, P * sizeof(float));
}

void gpt2_free(GPT2 *model) {
    model->ops->release(model->arena.memory);
    free(model->blocks);
    free(model->host_order);
    free(model->host_token_counts);
    free(model->host_results);
}
