#include "model.h"

#include <stdlib.h>

#include "../base/fail.h"
#include "nf4.h"
#include "rope.h"

Model model_describe(const Backend *ops, const Config *config, Lora lora, int T, int texts, Fit fit,
                     bool trains) {
    Tensors tensors = tensors_of(config, lora);
    if (texts) tensors_freeze_head(&tensors);
    return (Model){.ops = ops,
                   .config = *config,
                   .B = fit.slice,
                   .T = T,
                   .head_rows = fit.head_rows,
                   .texts = texts,
                   .recompute = fit.recompute,
                   .trains = trains,
                   .offloads_inputs = trains && fit.offload >= OFFLOAD_INPUTS,
                   .tensors = tensors,
                   .a.blocks = host_allocate((size_t)config->L + 1, sizeof(Block))};
}

void model_lay_out_tensors(Model *model, Arena *arena) {
    Tensors *tensors = &model->tensors;
    arena->kind = WEIGHTS;
    model->weights = arena_take(arena, bytes_of(model, tensors->parameters));
    for (Tensor *each = tensors->items; each < tensors->items + tensors->count; each++) {
        if (!each->is_frozen) continue;
        size_t size = tensor_size(each);
        each->value = arena_take(arena, each->is_nf4 ? nf4_code_bytes(size) : bytes_of(model, size));
        if (each->is_nf4) each->scales = arena_take(arena, nf4_scale_bytes(size));
    }
    arena->kind = GRADIENTS;
    if (model->trains) model->grads = arena_take(arena, tensors->parameters * sizeof(float));
    for (int index = tensors->first_trained; model->weights && index < tensors->count; index++) {
        Tensor *each = &tensors->items[index];
        if (each->is_frozen) continue;
        each->value = (char *)model->weights + bytes_of(model, each->offset);
        each->grad = model->trains ? model->grads + each->offset : NULL;
    }
}

void model_store_frozen(const Model *model, const Tensor *tensor, size_t first, float *values, size_t count) {
    if (!tensor->is_nf4) {
        narrow_from_fp32(model->ops->precision, values, count);
        model->ops->upload((char *)tensor->value + bytes_of(model, first), values, bytes_of(model, count));
        return;
    }
    uint8_t *codes = host_allocate(nf4_code_bytes(count), 1);
    float *scales = host_allocate(nf4_scale_bytes(count), 1);
    nf4_encode(codes, scales, values, count);
    model->ops->upload((char *)tensor->value + first / 2, codes, nf4_code_bytes(count));
    model->ops->upload(tensor->scales + first / NF4_BLOCK, scales, nf4_scale_bytes(count));
    free(codes);
    free(scales);
}

// ---- Activations

// (N, width), or NULL if the model has no use for it.
static void *take_rows(const Model *model, Arena *arena, int width, bool is_used) {
    return is_used ? arena_take(arena, bytes_of(model, (size_t)model->B * (size_t)model->T * (size_t)width))
                   : NULL;
}

static void *take_word_a_row(const Model *model, Arena *arena) {
    return arena_take(arena, 4 * (size_t)model->B * (size_t)model->T);
}

static float *take_float_a_query(const Model *model, Arena *arena) {
    return arena_take(arena, 4 * (size_t)model->B * (size_t)model->config.NH * (size_t)padded_T(model->T));
}

static Normed take_normed(const Model *model, Arena *arena, const Normed *shared) {
    Normed normed = {.rows = shared ? shared->rows : take_rows(model, arena, model->config.C, true)};
    if (model->config.norm == NORM_LAYER) normed.mean = take_word_a_row(model, arena);
    normed.rstd = take_word_a_row(model, arena);
    return normed;
}

// Whatever is recomputed has one place, which every block uses in turn. With no backward pass, only the keys
// and values are worth keeping, for sampling.
static void lay_out_block(Model *model, Arena *arena, Block *block) {
    const Config *c = &model->config;
    const Block *first = model->a.blocks;
    if (block != first && (model->recompute == RECOMPUTE_BLOCKS || !model->trains)) {
        *block = *first;
        if (model->recompute < RECOMPUTE_BLOCKS && !model->texts)
            block->qkv = take_rows(model, arena, qkv_width(c), true);
    } else {
        const Normed *shared_norm = model->recompute >= RECOMPUTE_NORMS ? &model->a.lnf : NULL;
        block->ln1 = take_normed(model, arena, shared_norm);
        block->qkv = take_rows(model, arena, qkv_width(c), true);
        block->raw_qk = take_rows(model, arena, (c->NH + c->NKV) * c->D, c->qk_norm);
        block->attention = take_rows(model, arena, attention_width(c), true);
        block->lse = take_float_a_query(model, arena);
        if (c->post_norms) block->ln1_post = take_normed(model, arena, NULL);
        block->attended = take_rows(model, arena, c->C, true);
        block->ln2 = take_normed(model, arena, shared_norm);
        block->gate = take_rows(model, arena, c->F, c->gated);
        block->fc = take_rows(model, arena, c->F, true);
        bool is_shared = block != first && model->recompute >= RECOMPUTE_ACTIVATION;
        block->activated = is_shared ? first->activated : take_rows(model, arena, c->F, true);
        if (c->post_norms) block->ln2_post = take_normed(model, arena, NULL);
        for (Role down = FIRST_ADAPTER; down < ROLES; down += 2) {
            int R = tensor(model, down, 0)->rows;
            block->low[(down - FIRST_ADAPTER) / 2] = take_rows(model, arena, R, R > 0);
        }
    }
}

static void lay_out_inputs(Model *model, Arena *arena, Arena *pinned) {
    Block *blocks = model->a.blocks;
    for (int l = 0, C = model->config.C, L = model->config.L; l <= L; l++) {
        blocks[l].input =
            l < 2 || keeps_inputs(model) ? take_rows(model, arena, C, true) : blocks[l - 2].input;
        blocks[l].offloaded_input = take_rows(model, pinned, C, model->offloads_inputs && l < L - 1);
    }
}

static void lay_out_gradients(Model *model, Arena *arena) {
    const Config *c = &model->config;
    model->a.dresidual = take_rows(model, arena, c->C, true);
    model->a.dbranch = take_rows(model, arena, c->C, c->post_norms);
    model->a.dnarrow = take_rows(model, arena, max(c->C, attention_width(c)), true);
    model->a.dwide = take_rows(model, arena, max(c->F, qkv_width(c)), true);
    model->a.dlow = take_rows(model, arena, tensor(model, QKV_DOWN, 0)->rows, model->tensors.lora.rank);
    model->a.delta = take_float_a_query(model, arena);
}

static size_t rope_bytes(const Model *model) {
    return (size_t)model->T * (size_t)model->config.D * sizeof(float);
}

static size_t workspace_bytes(const Model *model) {
    const Config *c = &model->config;
    return model->ops->workspace_bytes(max(c->C, (max(c->F, qkv_width(c)) + 3) / 4));
}

static void lay_out_head(Model *model, Arena *arena) {
    Activations *a = &model->a;
    a->targets = take_word_a_row(model, arena);
    a->picks = take_word_a_row(model, arena);
    a->unpicks = take_word_a_row(model, arena);
    arena->kind = LOGITS;
    a->picked = arena_take(arena, bytes_of(model, (size_t)model->head_rows * (size_t)model->config.C));
    a->logits = arena_take(arena, bytes_of(model, (size_t)model->head_rows * (size_t)model->config.Vp));
}

static void lay_out_pooling(Model *model, Arena *arena) {
    Activations *a = &model->a;
    a->text_of = take_word_a_row(model, arena);
    a->by_text = take_word_a_row(model, arena);
    a->pooled = arena_take(arena, ((size_t)model->texts + 1) * (size_t)model->config.C * sizeof(float));
}

void model_lay_out_activations(Model *model, Arena *arena, Arena *pinned) {
    const Config *c = &model->config;
    Activations *a = &model->a;
    arena->kind = ACTIVATIONS;
    a->tokens = take_word_a_row(model, arena);
    a->positions = take_word_a_row(model, arena);
    a->by_token = take_word_a_row(model, arena);
    if (learns_positions(c)) a->by_position = take_word_a_row(model, arena);
    if (c->rope.theta) a->rope = arena_take(arena, rope_bytes(model));
    a->window_rope = c->window_rope.theta ? arena_take(arena, rope_bytes(model)) : a->rope;
    a->lnf = take_normed(model, arena, NULL);
    for (int l = 0; l < c->L; l++) lay_out_block(model, arena, &a->blocks[l]);
    lay_out_inputs(model, arena, pinned);
    (model->texts ? lay_out_pooling : lay_out_head)(model, arena);
    a->results = arena_take(arena, (loss_rows(model) + 1) * sizeof(float));

    arena->kind = SCRATCH;
    if (model->trains) lay_out_gradients(model, arena);
    model->workspace = arena_take(arena, workspace_bytes(model));
}

static void upload_rope(const Model *model, const Rope *rope, float *device) {
    if (!rope->theta) return;
    float *table = rope_table(rope, model->T, model->config.D);
    model->ops->upload(device, table, rope_bytes(model));
    free(table);
}

void model_ready(Model *model) {
    model->ops->use_workspace(model->workspace, workspace_bytes(model));
    if (model->trains) // positions past T get none
        model->ops->zero(model->grads, model->tensors.parameters * sizeof(float));
    upload_rope(model, &model->config.rope, model->a.rope);
    upload_rope(model, &model->config.window_rope, model->a.window_rope);
    size_t N = (size_t)model->B * (size_t)model->T;
    model->host_order = host_allocate(N, sizeof(int32_t));
    model->host_counts = host_allocate((size_t)max(model->config.V, model->T) + 1, sizeof(int32_t));
    model->host_results = host_allocate(loss_rows(model) + 1, sizeof(float));
}

void model_free(Model *model) {
    tensors_free(&model->tensors);
    free(model->a.blocks);
    free(model->host_order);
    free(model->host_counts);
    free(model->host_results);
}
