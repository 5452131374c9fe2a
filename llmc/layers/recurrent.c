#include "recurrent.h"

#include <math.h>

#include "linear.h"

static const ScanConfig *sizes(const Pass *pass) { return &pass->model->config.scan; }
static bool recomputes(const Pass *pass) { return pass->model->recompute >= RECOMPUTE_NORMS; }

// ---- What both have. The gradient of `projected` is dwide, and that of `normed` and `scanned` is dnarrow.

// Each sequence has a state of its own in the cache, so generating takes them one at a time.
static int calls_for(const Pass *pass) { return pass->slots ? pass->B : 1; }

static void conv_forward(const Pass *pass, const Recurrence *r) {
    const Model *model = pass->model;
    int X = conv_width(sizes(pass)), stride = r->in.weight->rows;
    for (int b = 0; b < calls_for(pass); b++)
        model->ops->conv_forward(&(ConvForward){
            .out = at_row(model, r->convolved, b, X),
            .history = pass->slots ? at_row(model, r->history, pass->slots[b], (CONV_TAPS - 1) * X) : NULL,
            .inp = at_column(pass, at_row(model, r->projected, b, stride), value_width(sizes(pass))),
            .weight = r->conv_weight->value,
            .bias = r->conv_bias->value,
            .positions = positions_of(pass) + b,
            .N = pass->N / calls_for(pass),
            .X = X,
            .stride = stride,
        });
}

static void conv_backward(const Pass *pass, const Recurrence *r) {
    pass->model->ops->conv_backward(&(ConvBackward){
        .dinp = at_column(pass, pass->model->dwide, value_width(sizes(pass))),
        .dweight = r->conv_weight->grad,
        .dbias = r->conv_bias->grad,
        .dout = r->dconvolved,
        .inp = at_column(pass, r->projected, value_width(sizes(pass))),
        .weight = r->conv_weight->value,
        .bias = r->conv_bias->value,
        .positions = positions_of(pass),
        .N = pass->N,
        .X = conv_width(sizes(pass)),
        .stride = r->in.weight->rows,
        .accumulate = pass->accumulate,
    });
}

// All of the scan's arguments but its rows.
static Scan scan_of(const Pass *pass, const Recurrence *r) {
    const ScanConfig *s = sizes(pass);
    return (Scan){.log_rate = r->log_rate->value,
                  .step_bias = r->step_bias->value,
                  .skip = r->skip->value,
                  .positions = positions_of(pass),
                  .scratch = r->scratch,
                  .B = pass->B,
                  .T = pass->T,
                  .H = s->H,
                  .G = s->G,
                  .K = s->K,
                  .V = s->V,
                  .v_stride = conv_width(s)};
}

static const void *row_after(const Pass *pass, const void *row, int stride) {
    return row ? at_row(pass->model, (void *)row, 1, stride) : NULL;
}

static void scan_forward(const Pass *pass, const Recurrence *r, Scan s) {
    s.B /= calls_for(pass);
    for (int b = 0; b < calls_for(pass); b++, s.positions++) {
        float *state = pass->slots ? r->state + (ptrdiff_t)pass->slots[b] * s.H * s.K * s.V : NULL;
        pass->model->ops->scan_forward(
            &(ScanForward){at_row(pass->model, r->scanned, b, s.H * s.V), state, s});
        s.q = row_after(pass, s.q, s.qk_stride), s.k = row_after(pass, s.k, s.qk_stride);
        s.dt = row_after(pass, s.dt, s.dt_stride), s.beta = row_after(pass, s.beta, s.dt_stride);
        s.v = row_after(pass, s.v, s.v_stride);
    }
}

static void scan_backward(const Pass *pass, const Recurrence *r, ScanBackward op) {
    op.dlog_rate = r->log_rate->grad, op.dstep_bias = r->step_bias->grad, op.dskip = r->skip->grad;
    op.dout = pass->model->dnarrow, op.accumulate = pass->accumulate;
    pass->model->ops->scan_backward(&op);
}

static GroupNormForward gated_norm(const Pass *pass, const Recurrence *r, int group, bool gates_first) {
    int I = value_width(sizes(pass));
    return (GroupNormForward){.out = r->normed,
                              .inp = r->scanned,
                              .gate = r->projected,
                              .weight = r->norm->value,
                              .N = pass->N,
                              .C = I,
                              .group = group,
                              .weight_size = r->norm->rows,
                              .inp_stride = I,
                              .gate_stride = r->in.weight->rows,
                              .epsilon = pass->model->config.epsilon,
                              .gates_first = gates_first};
}

static void group_norm_backward(const Pass *pass, GroupNormForward norm, GroupNormBackward op) {
    op.inp = norm.inp, op.gate = norm.gate, op.weight = norm.weight;
    op.N = norm.N, op.C = norm.C, op.group = norm.group, op.weight_size = norm.weight_size;
    op.inp_stride = norm.inp_stride, op.gate_stride = norm.gate_stride;
    op.epsilon = norm.epsilon, op.gates_first = norm.gates_first, op.accumulate = pass->accumulate;
    pass->model->ops->group_norm_backward(&op);
}

// From the scan's output through the gated norm and `out`.
static void output_forward(const Pass *pass, const Branch *branch, GroupNormForward norm, void *out,
                           const void *residual) {
    pass->model->ops->group_norm_forward(&norm);
    linear_forward(pass, &branch->out, (LinearForward){.out = out, .inp = norm.out, .residual = residual});
}

// Back through `out` and the gated norm, to the scan's output and the gate.
static void output_backward(const Pass *pass, const Branch *branch, GroupNormForward norm, const void *dout) {
    const Model *model = pass->model;
    const Recurrence *r = &branch->recurrence;
    bool needs_input = branch->out.weight->grad || branch->out.low;
    if (recomputes(pass) && needs_input) model->ops->group_norm_forward(&norm);
    linear_backward(pass, &branch->out, r->normed,
                    (LinearBackwardInput){.dinp = model->dnarrow, .dout = dout});
    group_norm_backward(
        pass, norm,
        (GroupNormBackward){
            .dinp = model->dnarrow, .dgate = model->dwide, .dweight = r->norm->grad, .dout = model->dnarrow});
}

// ---- Mamba-2. The convolution's channels are x, B and C, which are the values, the keys and the queries.

static Scan mamba_scan(const Pass *pass, const Recurrence *r) {
    const ScanConfig *s = sizes(pass);
    Scan scan = scan_of(pass, r);
    scan.v = r->convolved;
    scan.k = at_column(pass, r->convolved, value_width(s));
    scan.q = at_column(pass, r->convolved, value_width(s) + key_width(s));
    scan.dt = at_column(pass, r->projected, value_width(s) + conv_width(s));
    scan.qk_stride = conv_width(s), scan.dt_stride = r->in.weight->rows;
    scan.query_scale = scan.key_scale = 1;
    return scan;
}

static GroupNormForward mamba_norm(const Pass *pass, const Recurrence *r) {
    return gated_norm(pass, r, value_width(sizes(pass)) / sizes(pass)->norm_groups, true);
}

void mamba_forward(const Pass *pass, const Branch *branch, void *out, const void *residual) {
    const Recurrence *r = &branch->recurrence;
    linear_forward(pass, &r->in, (LinearForward){.out = r->projected, .inp = branch->before.rows});
    conv_forward(pass, r);
    scan_forward(pass, r, mamba_scan(pass, r));
    output_forward(pass, branch, mamba_norm(pass, r), out, residual);
}

void mamba_backward(const Pass *pass, const Branch *branch, const void *dout, void *dinp) {
    const Recurrence *r = &branch->recurrence;
    const ScanConfig *s = sizes(pass);
    void *dprojected = pass->model->dwide;
    output_backward(pass, branch, mamba_norm(pass, r), dout);
    if (recomputes(pass)) conv_forward(pass, r);
    scan_backward(pass, r,
                  (ScanBackward){.dq = at_column(pass, r->dconvolved, value_width(s) + key_width(s)),
                                 .dk = at_column(pass, r->dconvolved, value_width(s)),
                                 .dv = r->dconvolved,
                                 .ddt = at_column(pass, dprojected, value_width(s) + conv_width(s)),
                                 .scan = mamba_scan(pass, r)});
    conv_backward(pass, r);
    linear_backward(pass, &r->in, branch->before.rows,
                    (LinearBackwardInput){.dinp = dinp, .dout = dprojected});
}

// ---- DeltaNet. The convolution's channels are the queries, the keys and the values.

// Queries and keys get a length of 1: an RMSNorm here, and a division by sqrt(K) in the scan.
static GroupNormForward unit_norm(const Pass *pass, const Recurrence *r) {
    const ScanConfig *s = sizes(pass);
    return (GroupNormForward){.out = r->unit_qk,
                              .inp = r->convolved,
                              .N = pass->N,
                              .C = 2 * key_width(s),
                              .group = s->K,
                              .weight_size = s->K,
                              .inp_stride = conv_width(s),
                              .epsilon = 1e-6f / (float)s->K};
}

static void delta_inputs_forward(const Pass *pass, const Recurrence *r) {
    GroupNormForward unit = unit_norm(pass, r);
    conv_forward(pass, r);
    pass->model->ops->group_norm_forward(&unit);
}

static Scan delta_scan(const Pass *pass, const Recurrence *r) {
    const ScanConfig *s = sizes(pass);
    Scan scan = scan_of(pass, r);
    scan.q = r->unit_qk;
    scan.k = at_column(pass, r->unit_qk, key_width(s));
    scan.v = at_column(pass, r->convolved, 2 * key_width(s));
    scan.dt = r->dt_beta;
    scan.beta = at_column(pass, r->dt_beta, s->H);
    scan.qk_stride = 2 * key_width(s), scan.dt_stride = 2 * s->H;
    scan.key_scale = 1 / sqrtf((float)s->K), scan.query_scale = 1 / (float)s->K; // and by sqrt(K) again
    return scan;
}

static GroupNormForward delta_norm(const Pass *pass, const Recurrence *r) {
    return gated_norm(pass, r, sizes(pass)->V, false);
}

void delta_forward(const Pass *pass, const Branch *branch, void *out, const void *residual) {
    const Recurrence *r = &branch->recurrence;
    linear_forward(pass, &r->in, (LinearForward){.out = r->projected, .inp = branch->before.rows});
    linear_forward(pass, &r->gates, (LinearForward){.out = r->dt_beta, .inp = branch->before.rows});
    delta_inputs_forward(pass, r);
    scan_forward(pass, r, delta_scan(pass, r));
    output_forward(pass, branch, delta_norm(pass, r), out, residual);
}

void delta_backward(const Pass *pass, const Branch *branch, const void *dout, void *dinp) {
    const Recurrence *r = &branch->recurrence;
    const ScanConfig *s = sizes(pass);
    const void *x = branch->before.rows;
    output_backward(pass, branch, delta_norm(pass, r), dout);
    if (recomputes(pass)) delta_inputs_forward(pass, r);
    scan_backward(pass, r,
                  (ScanBackward){.dq = r->dunit_qk,
                                 .dk = at_column(pass, r->dunit_qk, key_width(s)),
                                 .dv = at_column(pass, r->dconvolved, 2 * key_width(s)),
                                 .ddt = r->d_dt_beta,
                                 .dbeta = at_column(pass, r->d_dt_beta, s->H),
                                 .scan = delta_scan(pass, r)});
    group_norm_backward(pass, unit_norm(pass, r),
                        (GroupNormBackward){.dinp = r->dconvolved, .dout = r->dunit_qk});
    conv_backward(pass, r);
    linear_backward(pass, &r->in, x, (LinearBackwardInput){.dinp = dinp, .dout = pass->model->dwide});
    linear_backward(pass, &r->gates, x,
                    (LinearBackwardInput){.dinp = dinp, .dout = r->d_dt_beta, .addend = dinp});
}
