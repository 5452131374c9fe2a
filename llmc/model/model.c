#include "model.h"

#include <stdlib.h>

#include "../base/fail.h"
#include "kinds.h"
#include "rope.h"

// ---- Tensors

enum { MOST_IN_BLOCK = 4, MOST_TENSORS_IN_BRANCH = 24 };
static const char HEAD[] = "headw";

static const Kind *const kinds[BRANCH_KINDS] = {
    [BRANCH_ATTENTION] = &attention_kind, [BRANCH_MLP] = &mlp_kind,
    [BRANCH_EXPERTS] = &experts_kind,     [BRANCH_MAMBA] = &recurrent_kind,
    [BRANCH_DELTA] = &recurrent_kind,     [BRANCH_LAYER_INPUT] = &layer_input_kind,
};

static BranchKind mixer_of(const Config *c, int layer) {
    char letter = layer_letter(&c->mixers, layer);
    return letter == 'm' ? BRANCH_MAMBA : letter == 'd' ? BRANCH_DELTA : BRANCH_ATTENTION;
}

// The series of a branch's norms, or NULL for one that it lacks.
typedef struct {
    const char *before, *bias, *after;
} NormNames;

static void declare_branch(Declaring d, Branch *branch, BranchKind kind, NormNames names) {
    branch->kind = kind;
    branch->before = declare_norm(d, names.before, names.bias, d.config->C);
    kinds[kind]->declare(d, branch);
    branch->after = declare_norm(d, d.config->post_norms ? names.after : NULL, NULL, d.config->C);
}

// `spare` is for a branch beside another.
static Block declare_block(Declaring d, Branch *first, Branch *spare) {
    const Config *c = d.config;
    Branch *branch = first;
    declare_branch(d, branch++, mixer_of(c, d.layer), (NormNames){"ln1w", "ln1b", "ln1postw"});
    char mlp = layer_letter(&c->mlps, d.layer);
    if (mlp == 'b') {
        declare_branch(d, branch, BRANCH_MLP, (NormNames){"ln2w", .after = "ln2mlpw"});
        declare_branch(d, branch->beside = spare, BRANCH_EXPERTS,
                       (NormNames){"ln2expertw", .after = "ln2expertpostw"});
        branch++->sum = declare_norm(d, "ln2postw", NULL, c->C);
    } else if (mlp != '0') {
        declare_branch(d, branch++, mlp == 'e' ? BRANCH_EXPERTS : BRANCH_MLP,
                       (NormNames){"ln2w", "ln2b", "ln2postw"});
    }
    if (c->layer_input) {
        declare_branch(d, branch, BRANCH_LAYER_INPUT, (NormNames){.after = "ln3postw"});
        branch++->after.epsilon *= 2; // the same as dividing its input by sqrt(2): see layers/layer_input.c
    }
    // The scale is padded, so that the parameters after it stay aligned.
    Tensor scale = {c->layer_scales ? "layerscale" : NULL, .rows = 8, .used_rows = 1, .is_buffer = true,
                    .start = {START_CONSTANT, .value = 1}};
    return (Block){first, branch, .scale = declare(d, scale)};
}

static Model declare_model(const Config *c, Lora lora) {
    int most_branches = MOST_IN_BLOCK * c->L + 1;
    Model model = {.config = *c,
                   .tensors = tensors_begin(most_branches * MOST_TENSORS_IN_BRANCH, lora),
                   .blocks = host_allocate((size_t)c->L + 1, sizeof(Block)),
                   .branches = host_allocate((size_t)most_branches, sizeof(Branch))};
    Declaring d = {c, &model.tensors, BEFORE_BLOCKS};
    model.wte = declare_table(d, "wte", c->Vp, c->V);
    model.tensors.items->is_looked_up = !c->tied; // as a head reads all of it
    int positions = c->first_position + c->max_T;
    model.wpe = declare_table(d, learns_positions(c) ? "wpe" : NULL, positions, positions);
    model.wtt = declare_table(d, c->token_types ? "wtt" : NULL, c->token_types, c->token_types);
    declare_layer_inputs(d);

    Branch *next = model.branches, *spare = model.branches + most_branches;
    for (d.layer = 0; d.layer < c->L; d.layer++) {
        model.blocks[d.layer] = declare_block(d, next, --spare);
        next = model.blocks[d.layer].end;
    }
    model.blocks[c->L] = (Block){next, .end = next};

    d.layer = AFTER_BLOCKS;
    model.final_norm = declare_norm(d, "lnfw", "lnfb", c->C);
    model.head.weight = c->tied ? model.wte : declare_table(d, HEAD, c->Vp, c->V);
    tensors_end(&model.tensors);
    return model;
}

Tensors tensors_of(const Config *config, Lora lora) {
    Model model = declare_model(config, lora);
    free(model.blocks);
    free(model.branches);
    return model.tensors;
}

void tensors_freeze_head(Tensors *tensors) { tensors_freeze(tensors, HEAD); }

// The large frozen tensors, which only linear layers and embeddings read.
static void keep_in_bf16(Model *model) {
    for (Tensor *each = model->tensors.items; each < model->tensors.items + model->tensors.count; each++) {
        bool is_table = each == model->wte || each == model->head.weight || each->is_looked_up;
        each->in_bf16 = each->is_frozen && !each->is_nf4 && (each->is_projection || is_table);
    }
}

Model model_describe(const Backend *ops, const Config *config, Lora lora, Purpose purpose, Fit fit) {
    Model model = declare_model(config, lora);
    model.ops = ops;
    model.B = fit.slice, model.T = purpose.T, model.head.chunk = fit.head_rows;
    model.recompute = fit.recompute, model.placement = fit.placement;
    model.sharing_blocks = fit.recompute == RECOMPUTE_BLOCKS ? max(config->L - fit.kept_blocks, 0) : 0;
    model.trains = purpose.trains, model.uses_head = purpose.uses_head;
    model.offloads_inputs = purpose.trains && fit.offload >= OFFLOAD_INPUTS;
    model.cache_rewinds = true;
    model.cache_slots = purpose.generates && fit.recompute < RECOMPUTE_BLOCKS ? max(fit.prompts, 1) : 0;
    if (purpose.is_read_only && !lora.rank)
        tensors_freeze_all(&model.tensors);
    else if (!purpose.uses_head)
        tensors_freeze_head(&model.tensors);
    if (purpose.frozen_in_bf16) keep_in_bf16(&model);
    return model;
}

void model_lay_out_parameters(Model *model, Arena *arena) {
    Tensors *tensors = &model->tensors;
    arena->kind = GRADIENTS;
    if (model->trains) model->grads = arena_take(arena, tensors->parameters * sizeof(float));
    arena->kind = WEIGHTS;
    model->weights = arena_take(arena, bytes_of(model, tensors->parameters));
    for (Tensor *each = tensors->items; each < tensors->items + tensors->count; each++) {
        if (each->is_frozen || !model->weights) continue;
        each->value = (char *)model->weights + bytes_of(model, each->offset);
        each->grad = model->trains ? model->grads + each->offset : NULL;
    }
}

// ---- Activations

// (N, width), or NULL for a width of 0.
static void *take_rows(const Model *model, Arena *arena, int width) {
    return width ? arena_take(arena, bytes_of(model, most_rows(model) * (size_t)width)) : NULL;
}

static void *take_word_a_row(const Model *model, Arena *arena) {
    return arena_take(arena, 4 * most_rows(model));
}

static void lay_out_branch(Layout *layout, Branch *branch, bool keeps_input) {
    layout->next = layout->latest[branch->kind];
    branch->input = keep_rows(layout, keeps_input ? layout->model->config.C : 0);
    keep_norm(layout, &branch->before, layout->model->recompute >= RECOMPUTE_NORMS);
    keep_norm(layout, &branch->after, false);
    keep_adapter(layout, &branch->out);
    kinds[branch->kind]->lay_out(layout, branch);
    if (!branch->beside) return;
    keep_norm(layout, &branch->sum, false);
    lay_out_branch(layout, branch->beside, false);
    branch->beside->input = branch->input;
}

// Returns the most values that an adapter has for a token.
static int lay_out_blocks(Model *model, Arena *arena, Arena *pinned) {
    Layout layout = {model, .arena = arena};
    int C = model->narrow = model->widest_sum = model->config.C, L = model->config.L;
    for (int l = 0; l <= L; l++) {
        Block *block = &model->blocks[l];
        layout.recompute =
            l < model->sharing_blocks ? RECOMPUTE_BLOCKS : min(model->recompute, RECOMPUTE_NORMS);
        for (Branch *each = block->first; each < block->end; each++)
            lay_out_branch(&layout, each, each != block->first);
        block->first->input =
            l < 2 || keeps_inputs(model) ? take_rows(model, arena, C) : block[-2].first->input;
        if (model->offloads_inputs && l < L - 1) block->offloaded_input = take_rows(model, pinned, C);
    }
    return layout.most_low;
}

static void lay_out_head(Model *model, Arena *arena) {
    Head *head = &model->head;
    head->targets = take_word_a_row(model, arena);
    head->picks = take_word_a_row(model, arena);
    head->unpicks = take_word_a_row(model, arena);
    arena->kind = LOGITS;
    head->picked = arena_take(arena, bytes_of(model, (size_t)head->chunk * (size_t)model->config.C));
    head->logits = arena_take(arena, bytes_of(model, (size_t)head->chunk * (size_t)model->config.Vp));
}

static size_t rope_bytes(const Model *model, int D) { return (size_t)model->T * (size_t)D * sizeof(float); }

static size_t workspace_bytes(const Model *model) {
    return model->ops->workspace_bytes(max(model->widest_sum, (model->wide + 3) / 4));
}

// Room for the largest NF4 matrix, which is 112 MiB in an 8B model. Experts have too few rows each to gain.
// And once blocks travel, the room is better spent on keeping more of them.
static size_t unpacked_bytes(const Model *model) {
    bool travels = model->placement.sharded_blocks || model->placement.streamed_blocks;
    if (!model->ops->is_gpu || most_rows(model) < UNPACKING_ROWS || travels) return 0;
    size_t most = 0;
    for (Tensor *each = model->tensors.items; each < model->tensors.items + model->tensors.count; each++)
        if (each->is_nf4 && each->experts == 1 && tensor_size(each) > most) most = tensor_size(each);
    return bytes_of(model, most);
}

void model_lay_out_activations(Model *model, Arena *arena, Arena *pinned) {
    const Config *c = &model->config;
    arena->kind = ACTIVATIONS;
    model->tokens = take_word_a_row(model, arena);
    model->positions = take_word_a_row(model, arena);
    model->cache_rows = model->by_token = take_word_a_row(model, arena); // no pass needs both
    if (learns_positions(c)) model->by_position = take_word_a_row(model, arena);
    if (c->token_types) model->token_types = take_word_a_row(model, arena);
    if (c->rope.theta) model->rope = arena_take(arena, rope_bytes(model, c->D));
    model->window_rope =
        c->window_rope.theta ? arena_take(arena, rope_bytes(model, c->window_D ?: c->D)) : model->rope;
    model->embedded = take_rows(model, arena, c->layer_input ? c->C : 0);
    model->final_norm.rows = take_rows(model, arena, c->C);
    if (c->norm == NORM_LAYER) model->final_norm.mean = take_word_a_row(model, arena);
    model->final_norm.rstd = take_word_a_row(model, arena);
    int most_low = lay_out_blocks(model, arena, pinned);
    if (model->uses_head) lay_out_head(model, arena);
    model->losses = arena_take(arena, (loss_rows(model) + 1) * sizeof(float));

    arena->kind = SCRATCH;
    model->unscaled = take_rows(model, arena, c->branch_scale != 1 ? c->C : 0);
    model->aside = take_rows(model, arena, strchr(c->mlps.letters, 'b') ? c->C : 0);
    if (model->trains) {
        model->dembedded = take_rows(model, arena, c->layer_input && !model->wte->is_frozen ? c->C : 0);
        model->dresidual = take_rows(model, arena, c->C);
        model->dbranch = model->unscaled ?: take_rows(model, arena, c->post_norms ? c->C : 0);
        model->dnarrow = take_rows(model, arena, model->narrow);
        model->dwide = take_rows(model, arena, model->wide);
        model->dlow = take_rows(model, arena, most_low);
    }
    size_t unpacked = unpacked_bytes(model);
    model->unpacked = unpacked ? arena_take(arena, unpacked) : NULL;
    model->workspace = arena_take(arena, workspace_bytes(model));
}

static void upload_rope(const Model *model, const Rope *rope, float *device, int D) {
    if (!rope->theta) return;
    float *table = rope_table(rope, model->T, D, model->config.rope_channels ?: D);
    model->ops->upload(device, table, rope_bytes(model, D));
    free(table);
}

// Some are never written, such as those of the positions past T.
void model_zero_gradients(const Model *model) {
    model->ops->zero(model->grads, model->tensors.parameters * sizeof(float));
}

void model_ready(Model *model) {
    model->ops->use_workspace(model->workspace, workspace_bytes(model));
    if (model->trains) model_zero_gradients(model);
    const Config *c = &model->config;
    if (c->token_types) model->ops->zero(model->token_types, most_rows(model) * sizeof(int32_t));
    upload_rope(model, &c->rope, model->rope, c->D);
    upload_rope(model, &c->window_rope, model->window_rope, c->window_D ?: c->D);
    model->gradient_norm = model->losses + loss_rows(model);
    model->host_order = host_allocate(most_rows(model), sizeof(int32_t));
    model->host_counts = host_allocate((size_t)max(model->config.V, model->T) + 1, sizeof(int32_t));
    model->host_losses = host_allocate(loss_rows(model) + 1, sizeof(float));
}

void model_free(Model *model) {
    tensors_free(&model->tensors);
    free(model->blocks);
    free(model->branches);
    free(model->host_order);
    free(model->host_counts);
    free(model->host_losses);
}
