// The tensors and activations of attention and of the MLP. train_gpt2.hip computes with them.
#include "kinds.h"

// ---- Attention

// Queries, keys and values are rounded to NF4 as one matrix. That differs from bitsandbytes only if the size
// of one is not a multiple of 64.
static void declare_attention(Declaring d, Branch *branch) {
    const Config *c = d.config;
    Attention *a = &branch->attention;
    Heads h = a->shape = heads_of(c, d.layer);
    a->borrows = h.lender != d.layer;
    bool is_fused = c->fused_qkv || config_is_gpt2(c);
    LinearShape in = {h.projected, c->C, c->qkv_bias, .targets = is_fused ? QKV_PROJ : Q_PROJ};
    if (!is_fused && !a->borrows) {
        in.second = h.gates + h.queries, in.targets |= K_PROJ;
        if (h.projected == h.W) in.third = in.second + h.keys, in.targets |= V_PROJ;
    }
    a->in = declare_linear(d, LINEAR_NAMES("qkv"), in);
    a->q_norm = declare_norm(d, c->qk_norm ? "qnormw" : NULL, NULL, h.D).weight;
    a->k_norm = declare_norm(d, c->qk_norm && !a->borrows ? "knormw" : NULL, NULL, h.D).weight;
    branch->out =
        declare_linear(d, LINEAR_NAMES("attproj"),
                       (LinearShape){c->C, h.queries, c->out_bias, .joins_stream = true, .targets = O_PROJ});
}

// Or that layer itself, if it lends to none.
static int last_borrower(const Model *model, int lender) {
    int layer = model->config.L - 1;
    for (; layer > lender; layer--) {
        const Branch *mixer = model->blocks[layer].first;
        if (mixer->kind == BRANCH_ATTENTION && mixer->attention.shape.lender == lender) break;
    }
    return layer;
}

// What is lent outlasts the lender's other activations, which later blocks may overwrite.
static void lay_out_loan(Layout *layout, Attention *a, int layer) {
    const Model *model = layout->model;
    int last = last_borrower(model, a->shape.lender);
    if (a->borrows) {
        const Attention *lender = &model->blocks[a->shape.lender].first->attention;
        a->lent = lender->lent, a->dlent = lender->dlent, a->is_last_borrower = layer == last;
    } else if (last > layer) {
        size_t bytes = bytes_of_rows(model, 2 * a->shape.keys);
        a->lent = arena_take(layout->arena, bytes);
        a->dlent = model->trains ? arena_take(layout->arena, bytes) : NULL;
    }
}

static void *cache_for(const Layout *layout, const Attention *a) {
    const Model *model = layout->model;
    if (a->borrows) return model->blocks[a->shape.lender].first->attention.cache;
    if (model->trains) return a->qkv; // each layer has its own, which is idle between steps
    size_t rows = (size_t)model->cache_slots * (size_t)model->T;
    return arena_take(layout->arena, bytes_of(model, rows * 2 * (size_t)a->shape.keys));
}

static void lay_out_attention(Layout *layout, Branch *branch) {
    Model *model = layout->model;
    const Config *c = &model->config;
    Attention *a = &branch->attention;
    Heads h = a->shape;
    int layer = a->in.weight->layer, normed = h.queries + (a->borrows      ? 0
                                                           : c->value_norm ? 2 * h.keys
                                                                           : h.keys);
    size_t statistics = sizeof(float) * (size_t)model->B * (size_t)h.NH * (size_t)padded_T(model->T);
    if (layer_has(&c->rotated, layer)) a->rope = h.window ? model->window_rope : model->rope;
    keep_adapter(layout, &a->in);
    a->qkv = keep_rows(layout, h.W);
    a->projected = layer_scratch(layout, bytes_of_rows(model, h.projected < h.W ? h.projected : 0));
    a->raw = keep_rows(layout, c->qk_norm ? normed : 0);
    a->heads = keep_rows(layout, h.queries);
    a->gated = h.gates ? keep_rows(layout, h.queries) : a->heads;
    a->lse = keep_bytes(layout, statistics, RECOMPUTE_BLOCKS);
    a->delta = backward_scratch(layout, statistics);
    size_t queries = (size_t)model->B * (size_t)model->T * (size_t)h.queries;
    a->dq_sums = backward_scratch(layout, model->ops->is_gpu ? 0 : sizeof(float) * queries);
    if (c->borrowing_layers) lay_out_loan(layout, a, layer);
    if (model->cache_slots) a->cache = cache_for(layout, a);
    model->narrow = max(model->narrow, h.queries), model->wide = max(model->wide, h.W);
}

// ---- The MLP

static void declare_dense(Declaring d, Branch *branch) {
    const Config *c = d.config;
    LinearShape wide = {mlp_width(c, d.layer), c->C, .has_bias = c->mlp_bias};
    branch->mlp = declare_mlp(d, LINEAR_NAMES("gate"), LINEAR_NAMES("fc"), wide, c->fused_mlp);
    branch->out =
        declare_linear(d, LINEAR_NAMES("fcproj"),
                       (LinearShape){c->C, wide.OC, c->mlp_bias, .joins_stream = true, .targets = DOWN_PROJ});
}

static void lay_out_dense(Layout *layout, Branch *branch) {
    keep_mlp(layout, &branch->mlp);
    layout->model->wide = max(layout->model->wide, branch->mlp.up.weight->rows);
}

const Kind attention_kind = {declare_attention, lay_out_attention}, mlp_kind = {declare_dense, lay_out_dense};
