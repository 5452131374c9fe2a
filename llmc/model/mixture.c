// The tensors and activations of a mixture of experts. train_gpt2.hip and layers/routing.c compute with them.
#include <string.h>

#include "kinds.h"

// The router decides which rows go where, so it is never rounded to NF4, and as in PEFT it has no adapter.
// A gated shared expert's gate is its last row.
static Linear declare_router(Declaring d) {
    int logits = d.config->experts.E + (d.config->experts.shared == SHARED_GATED);
    return (Linear){declare_table(d, "routerw", (logits + 7) / 8 * 8, logits), &no_tensor, &no_tensor,
                    .up = &no_tensor};
}

static void declare_experts(Declaring d, Branch *branch) {
    const Config *c = d.config;
    const ExpertsConfig *sizes = &c->experts;
    Experts *e = &branch->experts;
    bool is_beside = layer_letter(&c->mlps, d.layer) == 'b';
    e->router_norm = declare_norm(d, is_beside ? "routernormw" : NULL, NULL, c->C);
    e->router = declare_router(d);
    e->scales = declare(d, (Tensor){is_beside ? "expertscale" : NULL, .rows = (sizes->E + 7) / 8 * 8,
                                    .used_rows = sizes->E, .start = {START_CONSTANT, .value = 1}});
    e->is_first = d.layer == (int)strcspn(c->mlps.letters, "eb");
    e->routed = declare_mlp(d, LINEAR_NAMES("expertgate"), LINEAR_NAMES("expertfc"),
                            (LinearShape){sizes->F, c->C, .experts = sizes->E}, true);
    branch->out = declare_linear(d, LINEAR_NAMES("expertproj"),
                                 (LinearShape){c->C, sizes->F, .experts = sizes->E, .joins_stream = true,
                                               .targets = EXPERTS_DOWN_PROJ});
    if (sizes->shared) {
        e->shared = declare_mlp(d, LINEAR_NAMES("gate"), LINEAR_NAMES("fc"), (LinearShape){c->F, .C = c->C},
                                c->fused_mlp);
        e->shared_out = declare_linear(d, LINEAR_NAMES("fcproj"),
                                       (LinearShape){c->C, c->F, .joins_stream = true, .targets = DOWN_PROJ});
    }
}

static void *keep_words(Layout *layout, size_t count) {
    return keep_bytes(layout, 4 * count, RECOMPUTE_BLOCKS);
}

static void lay_out_experts(Layout *layout, Branch *branch) {
    Model *model = layout->model;
    const Config *c = &model->config;
    const ExpertsConfig *sizes = &c->experts;
    Experts *e = &branch->experts;
    int K = expert_choices(sizes);

    e->load = layer_scratch(layout, (size_t)sizes->E * sizeof(int32_t));
    keep_norm(layout, &e->router_norm, false);
    e->logits = keep_rows(layout, e->router.weight->rows);
    e->chosen = keep_words(layout, most_rows(model) * (size_t)sizes->k);
    e->weights = keep_words(layout, most_rows(model) * (size_t)K);
    e->places = keep_words(layout, most_rows(model) * (size_t)K);
    e->starts = keep_words(layout, (size_t)sizes->E + 1);
    e->rows = layer_scratch(layout, bytes_of_rows(model, K * c->C));
    e->drows = backward_scratch(layout, bytes_of_rows(model, K * c->C));
    keep_mlp(layout, &e->routed);
    if (sizes->shared) keep_mlp(layout, &e->shared), keep_adapter(layout, &e->shared_out);
    model->wide = max(model->wide, sizes->k * sizes->F + (sizes->shared ? c->F : 0));
}

const Kind experts_kind = {declare_experts, lay_out_experts};
