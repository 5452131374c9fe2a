#include "gpt2.h"

#include <stdlib.h>

#include "fail.h"
#include "ranks/ranks.h"

// Shares are equal, but for starting on an aligned element, or at the nearer end of a matrix that Muon takes.
static size_t start_of_share(const Config *config, Optimizer optimizer, int rank) {
    enum { ALIGNMENT = 64 };
    size_t P = model_parameter_count(config),
           start = P * (size_t)rank / (size_t)ranks.count / ALIGNMENT * ALIGNMENT;
    if (rank == ranks.count) return P;
    for (TensorKind kind = WTE; kind < TENSOR_KINDS; kind++) {
        Tensor tensor = model_tensor(config, kind);
        size_t size = tensor_layer_size(tensor);
        if (is_muons(optimizer, tensor, kind) && start >= tensor.offset &&
            start < tensor.offset + tensor_size(tensor))
            return tensor.offset + (start - tensor.offset + size / 2) / size * size;
    }
    return start;
}

Range share_of_rank(const Config *config, Optimizer optimizer, int rank) {
    return (Range){start_of_share(config, optimizer, rank), start_of_share(config, optimizer, rank + 1)};
}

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

static State take_state(const GPT2 *model, Arena *arena, size_t count) {
    State state = {.master = has_master(model) ? arena_take(arena, count * sizeof(float)) : NULL};
    state.m = arena_take(arena, count * sizeof(float));
    state.v = arena_take(arena, count * sizeof(float));
    return state;
}

static size_t count_queries(const GPT2 *model) {
    return (size_t)model->B * (size_t)model->config.NH * (size_t)padded_T(model->T);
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

static void lay_out_training(GPT2 *model) {
    int N = model->B * model->T, C = model->config.C;
    size_t P = model->parameter_count;
    model->arena.kind = GRADIENTS;
    model->grads = take_words(model, P);
    model->arena.kind = OPTIMIZER_STATE;
    model->state = take_state(model, model->offloaded ? &model->pinned : &model->arena,
                              model->share.end - model->share.first);
    model->piece_size = model->offloaded ? (size_t)4 * (size_t)C * (size_t)C : P; // Muon needs a matrix whole
    if (model->offloaded) model->piece = take_state(model, &model->arena, model->piece_size);

    model->arena.kind = SCRATCH;
    model->dresidual = take_rows(model, N, C);
    model->dnarrow = take_rows(model, N, C);
    model->dwide = take_rows(model, N, 4 * C);
    model->delta = take_words(model, count_queries(model));
    if (model->optimizer == OPTIMIZER_MUON) model->muon = muon_take_scratch(&model->arena, C);
    if (model->shards_state) model->share_norms = take_words(model, (size_t)ranks.count);
}

// Gives every tensor its place. Without memory behind the arenas, it measures them.
static void lay_out(GPT2 *model, void *device_memory, void *pinned_memory) {
    int N = model->B * model->T, C = model->config.C, L = model->config.L;
    static const Backend unguarded;
    model->pinned = (Arena){.backend = &unguarded, .memory = pinned_memory};
    model->arena = (Arena){.backend = model->ops, .memory = device_memory, .kind = WEIGHTS};
    model->params = arena_take(&model->arena, bytes_of(model, model->parameter_count));
    if (model->trains) lay_out_training(model);

    model->arena.kind = ACTIVATIONS;
    model->tokens = take_words(model, (size_t)N);
    model->targets = take_words(model, (size_t)N);
    model->order = take_words(model, (size_t)N);
    model->lnf = take_normed(model, NULL);
    for (int l = 0; l < L; l++) lay_out_block(model, &model->blocks[l]);
    model->blocks[L].input = take_rows(model, N, C);
    model->arena.kind = LOGITS;
    model->logits = take_rows(model, model->head_rows, model->config.Vp);
    model->results = take_words(model, (size_t)N + 1);

    model->arena.kind = SCRATCH;
    model->workspace = arena_take(&model->arena, model->ops->workspace_bytes(C));
}

static GPT2 measured_model(const Blueprint *blueprint, Fit fit) {
    const Config *config = &blueprint->config;
    GPT2 model = {
        .ops = blueprint->ops,
        .config = *config,
        .B = fit.slice,
        .T = blueprint->T,
        .head_rows = fit.head_rows,
        .recompute = fit.recompute,
        .offloaded = fit.offload && blueprint->trains,
        .optimizer = blueprint->optimizer,
        .trains = blueprint->trains,
        .shards_state = blueprint->shards_state,
        .parameter_count = model_parameter_count(config),
        .blocks = host_allocate((size_t)config->L + 1, sizeof(Block)),
    };
    if (model.trains)
        model.share = model.shards_state ? share_of_rank(config, model.optimizer, ranks.rank)
                                         : (Range){0, model.parameter_count};
    lay_out(&model, NULL, NULL);
    return model;
}

Footprint gpt2_measure(const Blueprint *blueprint, Fit fit) {
    GPT2 model = measured_model(blueprint, fit);
    free(model.blocks);
    return (Footprint){model.arena, model.pinned.used};
}

bool gpt2_allocate(GPT2 *model, const Blueprint *blueprint, Fit fit) {
    const Backend *ops = blueprint->ops;
    *model = measured_model(blueprint, fit);
    void *memory = ops->allocate(model->arena.used);
    if (!memory) {
        free(model->blocks);
        return false;
    }
    lay_out(model, memory, model->offloaded ? ops->allocate_pinned(model->pinned.used) : NULL);
    ops->use_workspace(model->workspace, ops->workspace_bytes(model->config.C));
    if (model->trains)
        ops->zero(model->grads, model->parameter_count * sizeof(float)); // positions past T get none
    size_t N = (size_t)model->B * (size_t)model->T;
    model->host_order = host_allocate(N, sizeof(int32_t));
    model->host_token_counts = host_allocate((size_t)model->config.V + 1, sizeof(int32_t));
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
