#include "gpt2.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "fail.h"
#include "io/model_file.h"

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

static bool has_master(const GPT2 *model) { return model->ops->precision != PRECISION_FP32; }

static State take_state(const GPT2 *model, Arena *arena, size_t count) {
    State state = {.master = has_master(model) ? arena_take(arena, count * sizeof(float)) : model->params};
    state.m = arena_take(arena, count * sizeof(float));
    state.v = arena_take(arena, count * sizeof(float));
    return state;
}

static size_t count_queries(const GPT2 *model) {
    size_t padded_T = (size_t)(model->T + ATTENTION_PADDING - 1) / ATTENTION_PADDING * ATTENTION_PADDING;
    return (size_t)model->B * (size_t)model->config.NH * padded_T;
}

// Whatever is recomputed has one place, which every block uses in turn.
static void lay_out_block(GPT2 *model, Block *block) {
    int N = model->B * model->T, C = model->config.C;
    bool is_first = block == model->blocks;
    if (!is_first && model->recompute == RECOMPUTE_BLOCKS) {
        *block = model->blocks[0];
    } else {
        const Normed *shared_norm = model->recompute == RECOMPUTE_LAYERNORM ? &model->lnf : NULL;
        block->ln1 = take_normed(model, shared_norm);
        block->qkv = take_rows(model, N, 3 * C);
        block->attention = take_rows(model, N, C);
        block->lse = take_words(model, count_queries(model));
        block->attended = take_rows(model, N, C);
        block->ln2 = take_normed(model, shared_norm);
        block->fc = take_rows(model, N, 4 * C);
        block->gelu = !is_first && model->recompute >= RECOMPUTE_GELU ? model->blocks[0].gelu
                                                                      : take_rows(model, N, 4 * C);
    }
    block->input = take_rows(model, N, C);
}

// Gives every tensor its place. Without memory behind the arenas, it measures them.
static void lay_out(GPT2 *model, void *device_memory, void *pinned_memory) {
    int N = model->B * model->T, C = model->config.C, L = model->config.L;
    size_t P = model->parameter_count;
    static const Backend unguarded;
    model->pinned = (Arena){.backend = &unguarded, .memory = pinned_memory};
    model->arena = (Arena){.backend = model->ops, .memory = device_memory, .kind = WEIGHTS};
    model->params = arena_take(&model->arena, bytes_of(model, P));
    model->arena.kind = GRADIENTS;
    model->grads = take_words(model, P);
    model->arena.kind = OPTIMIZER_STATE;
    model->state = take_state(model, model->offloaded ? &model->pinned : &model->arena, P);
    model->piece_size = model->offloaded ? (size_t)4 * (size_t)C * (size_t)C : P; // Muon needs a matrix whole
    if (model->offloaded) model->piece = take_state(model, &model->arena, model->piece_size);

    model->arena.kind = ACTIVATIONS;
    model->tokens = take_words(model, (size_t)N + 1);
    model->order = take_words(model, (size_t)N);
    model->lnf = take_normed(model, NULL);
    for (int l = 0; l < L; l++) lay_out_block(model, &model->blocks[l]);
    model->blocks[L].input = take_rows(model, N, C);
    model->arena.kind = LOGITS;
    model->logits = take_rows(model, model->head_rows, model->config.Vp);
    model->results = take_words(model, (size_t)N + 1);

    model->arena.kind = SCRATCH;
    model->dresidual = take_rows(model, N, C);
    model->dnarrow = take_rows(model, N, C);
    model->dwide = take_rows(model, N, 4 * C);
    model->delta = take_words(model, count_queries(model));
    model->workspace = arena_take(&model->arena, model->ops->workspace_bytes(C));
    if (model->optimizer == OPTIMIZER_MUON) model->muon = muon_take_scratch(&model->arena, C);
}

static GPT2 measured_model(const Backend *ops, const Config *config, int T, Fit fit, Optimizer optimizer) {
    GPT2 model = {
        .ops = ops,
        .config = *config,
        .B = fit.slice,
        .T = T,
        .head_rows = fit.head_rows,
        .recompute = fit.recompute,
        .offloaded = fit.offload,
        .optimizer = optimizer,
        .parameter_count = model_parameter_count(config),
        .blocks = host_allocate((size_t)config->L + 1, sizeof(Block)),
    };
    lay_out(&model, NULL, NULL);
    return model;
}

Footprint gpt2_measure(const Backend *ops, const Config *config, int T, Fit fit, Optimizer optimizer) {
    GPT2 model = measured_model(ops, config, T, fit, optimizer);
    free(model.blocks);
    return (Footprint){model.arena, model.pinned.used};
}

bool gpt2_allocate(GPT2 *model, const Backend *ops, const Config *config, int T, Fit fit,
                   Optimizer optimizer) {
    *model = measured_model(ops, config, T, fit, optimizer);
    void *memory = ops->allocate(model->arena.used);
    if (!memory) {
        free(model->blocks);
        return false;
    }
    lay_out(model, memory, fit.offload ? ops->allocate_pinned(model->pinned.used) : NULL);
    ops->use_workspace(model->workspace, ops->workspace_bytes(config->C));
    size_t N = (size_t)model->B * (size_t)T;
    model->host_order = host_allocate(N, sizeof(int32_t));
    model->host_token_counts = host_allocate((size_t)config->V + 1, sizeof(int32_t));
    model->host_results = host_allocate(N + 1, sizeof(float));
    return true;
}

void gpt2_free(GPT2 *model) {
    model->ops->release(model->arena.memory);
    if (model->offloaded) model->ops->release_pinned(model->pinned.memory);
    free(model->blocks);
    free(model->host_order);
    free(model->host_token_counts);
    free(model->host_results);
}

static void store_weights(void *context, size_t offset, float *values, size_t count) {
    const GPT2 *model = context;
    if (has_master(model) && model->offloaded)
        memcpy(model->state.master + offset, values, count * sizeof *values);
    else if (has_master(model))
        model->ops->upload(model->state.master + offset, values, count * sizeof *values);
    narrow_from_fp32(model->ops->precision, values, count);
    model->ops->upload((char *)model->params + bytes_of(model, offset), values, bytes_of(model, count));
}

void gpt2_start(GPT2 *model, const Options *options) {
    if (is_model_path(options->model))
        model_file_read(options->model, store_weights, model);
    else
        model_initialize(&model->config, (uint32_t)options->seed, store_weights, model);
    size_t bytes = model->parameter_count * sizeof(float);
    model->ops->zero(model->grads, bytes); // positions past T never get a gradient
    for (int i = 0; i < 2; i++) {
        float *moment = i ? model->state.v : model->state.m;
        if (model->offloaded)
            memset(moment, 0, bytes);
        else
            model->ops->zero(moment, bytes);
    }
}

bool gpt2_write(const GPT2 *model, OutputFile *file, const void *device, Precision precision) {
    enum { PIECE = 1 << 20 };
    float *piece = host_allocate(PIECE, sizeof *piece);
    size_t total = model->parameter_count, size = precision_bytes(precision);
    bool finite = true;
    for (size_t done = 0; done < total; done += PIECE) {
        size_t count = total - done < PIECE ? total - done : PIECE;
        model->ops->download(piece, (const char *)device + done * size, count * size);
        output_write(file, piece, count * size);
        widen_to_fp32(precision, piece, count);
        for (size_t i = 0; i < count; i++) finite = finite && isfinite(piece[i]);
    }
    free(piece);
    return finite;
}

static State state_at(State state, size_t offset) {
    return (State){state.master + offset, state.m + offset, state.v + offset};
}

static void copy_state(const GPT2 *model, State to, State from, size_t count, bool to_device) {
    if (has_master(model)) model->ops->copy_pinned(to.master, from.master, count * sizeof(float), to_device);
    model->ops->copy_pinned(to.m, from.m, count * sizeof(float), to_device);
    model->ops->copy_pinned(to.v, from.v, count * sizeof(float), to_device);
}

State gpt2_borrow_state(const GPT2 *model, size_t offset, size_t count) {
    State home = state_at(model->state, offset), piece = model->piece;
    if (!model->offloaded) return home;
    if (!has_master(model)) piece.master = home.master; // the weights themselves, which never leave
    copy_state(model, piece, home, count, true);
    return piece;
}

void gpt2_return_state(const GPT2 *model, size_t offset, size_t count) {
    if (model->offloaded) copy_state(model, state_at(model->state, offset), model->piece, count, false);
}
