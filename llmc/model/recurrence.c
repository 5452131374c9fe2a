// The tensors and activations of Mamba-2 and of DeltaNet. layers/recurrent.c computes with them.
#include <math.h>

#include "kinds.h"

// So that exp() of it, or softplus() of it where that is small, lies between the two.
static Start log_uniform(float least, float most) {
    return (Start){START_UNIFORM, logf(most / least) / 2, logf(most * least) / 2};
}

static void declare_recurrence(Declaring d, Branch *branch) {
    const Config *c = d.config;
    const ScanConfig *s = &c->scan;
    Recurrence *r = &branch->recurrence;
    bool is_delta = branch->kind == BRANCH_DELTA;
    int I = value_width(s), X = conv_width(s), H = s->H;
    Start one = {START_CONSTANT, .value = 1};

    r->in = declare_linear(
        d, LINEAR_NAMES("scanin"),
        is_delta ? (LinearShape){I + X, c->C, s->has_bias, .second = I, .targets = IN_PROJ_Z | IN_PROJ_QKV}
                 : (LinearShape){I + X + H, c->C, s->has_bias, .targets = IN_PROJ});
    if (is_delta)
        r->gates = declare_linear(d, LINEAR_NAMES("scangates"),
                                  (LinearShape){2 * H, c->C, .second = H, .targets = IN_PROJ_A | IN_PROJ_B});
    r->conv_weight = declare(
        d, (Tensor){"convw", .rows = X, .columns = CONV_TAPS, .start = {START_UNIFORM, .value = 0.5f}});
    r->conv_bias = declare(d, (Tensor){s->conv_bias ? "convb" : NULL, .rows = X});
    r->log_rate = declare(d, (Tensor){"decay", .rows = H, .start = log_uniform(1, 16)});
    r->step_bias = declare(d, (Tensor){"stepb", .rows = H, .start = log_uniform(0.001f, 0.1f)});
    r->skip = declare(d, (Tensor){is_delta ? NULL : "skip", .rows = H, .start = one});
    r->norm = declare(d, (Tensor){"scannormw", .rows = is_delta ? s->V : I, .start = one});
    // Mamba-2's fused kernels elsewhere read this weight directly, and would skip an adapter.
    branch->out = declare_linear(
        d, LINEAR_NAMES("scanout"),
        (LinearShape){c->C, I, s->has_bias, .joins_stream = true, .targets = is_delta ? OUT_PROJ : 0});
}

// A micro-batch's rows may also come as one long sequence, or as many short ones.
static size_t scratch_bytes(const Model *model, bool has_beta) {
    const ScanConfig *s = &model->config.scan;
    int rows = model->B * padded_T(model->T), T = ATTENTION_PADDING;
    size_t one = model->ops->scan_scratch_bytes(1, rows, s->H, s->G, s->K, s->V, has_beta, model->trains),
           many =
               model->ops->scan_scratch_bytes(rows / T, T, s->H, s->G, s->K, s->V, has_beta, model->trains);
    return one > many ? one : many;
}

// What only a convolution or a norm makes is cheap to make again, and is half of all that is kept.
static void lay_out_recurrence(Layout *layout, Branch *branch) {
    Model *model = layout->model;
    const ScanConfig *s = &model->config.scan;
    Recurrence *r = &branch->recurrence;
    bool is_delta = branch->kind == BRANCH_DELTA;
    int I = value_width(s), X = conv_width(s), W = r->in.weight->rows;

    keep_adapter(layout, &r->in);
    r->projected = keep_rows(layout, W);
    r->convolved = keep_bytes(layout, bytes_of_rows(model, X), RECOMPUTE_NORMS);
    r->scanned = keep_rows(layout, I);
    r->normed = keep_bytes(layout, bytes_of_rows(model, I), RECOMPUTE_NORMS);
    r->dconvolved = backward_scratch(layout, bytes_of_rows(model, X));
    r->scratch = layer_scratch(layout, scratch_bytes(model, is_delta));
    if (is_delta) {
        keep_adapter(layout, &r->gates);
        r->dt_beta = keep_rows(layout, 2 * s->H);
        r->unit_qk = keep_bytes(layout, bytes_of_rows(model, X - I), RECOMPUTE_NORMS);
        r->d_dt_beta = backward_scratch(layout, bytes_of_rows(model, 2 * s->H));
        r->dunit_qk = backward_scratch(layout, bytes_of_rows(model, X - I));
    }
    size_t slots = (size_t)model->cache_slots;
    if (slots) {
        r->state = arena_take(layout->arena, sizeof(float) * slots * (size_t)I * (size_t)s->K);
        r->history = arena_take(layout->arena, bytes_of(model, slots * (CONV_TAPS - 1) * (size_t)X));
    }
    model->cache_rewinds = false;
    model->narrow = max(model->narrow, I), model->wide = max(model->wide, W);
    model->widest_sum = max(model->widest_sum, X);
}

const Kind recurrent_kind = {declare_recurrence, lay_out_recurrence};
