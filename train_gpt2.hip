// Training a transformer, read top to bottom: attention, MLP, experts, stack, head, update and loop.
// This file is plain C. It reaches a device only through the table in llmc/ops.h, so the same model runs on
// HIP kernels (llmc/gpu/) and on vector instructions (llmc/cpu/).
//
// A model is a list of residual branches (llmc/model/branch.h). A tensor or an activation that it lacks is
// NULL, which an operation takes as leaving that part out. So is the gradient of a frozen tensor.
//
// B sequences of T tokens make N rows. C channels, L layers, V vocabulary, Vp padded vocabulary.
#include <math.h>

#include "llmc/base/fail.h"
#include "llmc/layers/embedding.h"
#include "llmc/layers/kv_cache.h"
#include "llmc/layers/layer_input.h"
#include "llmc/layers/linear.h"
#include "llmc/layers/norm.h"
#include "llmc/layers/qkv.h"
#include "llmc/layers/recurrent.h"
#include "llmc/layers/routing.h"
#include "llmc/network.h"
#include "llmc/ranks/parallel.h"
#include "llmc/ranks/prefetch.h"
#include "llmc/run/run.h"

// ---- Attention: heads = softmax(Q K^T / sqrt(D)) V, which some models multiply by sigmoid(gate)

static void attention_forward(const Pass *pass, const Branch *branch, void *out, const void *residual) {
    const Model *model = pass->model;
    const Attention *a = &branch->attention;
    Heads h = a->shape;
    void *all_rows = rows_for_qkv(pass, a), *new_rows = at_row(model, all_rows, pass->cached, h.W);
    qkv_forward(pass, a, branch->before.rows, new_rows);
    if (pass->slots) exchange_with_cache(pass, a, all_rows);
    if (pass->slots && pass->T == 1)
        attend_to_cache(pass, a, new_rows);
    else
        model->ops->attention_forward(&(AttentionForward){
            .out = a->heads,
            .lse = a->lse,
            .qkv = at_column(pass, all_rows, h.gates),
            .positions = model->positions,
            .B = pass->B,
            .T = pass->cached + pass->T,
            .NH = h.NH,
            .NKV = h.NKV,
            .D = h.D,
            .W = h.W,
            .window = h.window,
            .first = pass->cached,
            .scale = 1 / sqrtf(model->config.score_divisor),
            .soft_cap = model->config.attention_cap,
            .bidirectional = model->config.bidirectional,
        });
    const void *heads = at_row(model, a->heads, pass->cached, h.queries);
    if (h.gates) {
        model->ops->output_gate_forward(
            &(OutputGateForward){a->gated, heads, new_rows, pass->N, h.gates, h.W});
        heads = a->gated;
    }
    linear_forward(pass, &branch->out, (LinearForward){.out = out, .inp = heads, .residual = residual});
}

static void attention_backward(const Pass *pass, const Branch *branch, const void *dout, void *dinp) {
    const Model *model = pass->model;
    const Attention *a = &branch->attention;
    Heads h = a->shape;
    void *dheads = model->dnarrow, *drows = model->dwide;
    linear_backward(pass, &branch->out, a->gated, (LinearBackwardInput){.dinp = dheads, .dout = dout});
    if (h.gates)
        model->ops->output_gate_backward(
            &(OutputGateBackward){dheads, drows, dheads, a->heads, a->qkv, pass->N, h.gates, h.W});
    model->ops->attention_backward(&(AttentionBackward){
        .dqkv = at_column(pass, drows, h.gates),
        .delta = a->delta,
        .dq_sums = a->dq_sums,
        .dout = dheads,
        .out = a->heads,
        .qkv = at_column(pass, a->qkv, h.gates),
        .lse = a->lse,
        .positions = model->positions,
        .B = pass->B,
        .T = pass->T,
        .NH = h.NH,
        .NKV = h.NKV,
        .D = h.D,
        .W = h.W,
        .window = h.window,
        .scale = 1 / sqrtf(model->config.score_divisor),
        .soft_cap = model->config.attention_cap,
        .bidirectional = model->config.bidirectional,
    });
    qkv_backward(pass, a, branch->before.rows, drows, dinp);
}

// ---- The MLP: last(f(up(x))), or last(f(gate(x)) * up(x))

static void mlp_forward(const Pass *pass, const Mlp *mlp, const Linear *last, const void *x, void *out,
                        const void *residual) {
    if (mlp->gates) linear_forward(pass, &mlp->gate, (LinearForward){.out = mlp->gates, .inp = x});
    linear_forward(
        pass, &mlp->up,
        (LinearForward){.out = mlp->pre, .activated = mlp->activated, .inp = x, .gate = mlp->gates});
    linear_forward(pass, last, (LinearForward){.out = out, .inp = mlp->activated, .residual = residual});
}

static void mlp_backward(const Pass *pass, const Mlp *mlp, const Linear *last, const void *x,
                         const void *dout, void *dpre, void *dinp) {
    void *dgates = mlp->gates; // which are then done with
    bool restores = pass->model->recompute >= RECOMPUTE_ACTIVATION;
    linear_backward(pass, last, mlp->activated,
                    (LinearBackwardInput){.dinp = dpre,
                                          .dgate = dgates,
                                          .activated = restores ? mlp->activated : NULL,
                                          .dout = dout,
                                          .pre = mlp->pre,
                                          .gate = mlp->gates});
    linear_backward(pass, &mlp->up, x, (LinearBackwardInput){.dinp = dinp, .dout = dpre});
    if (dgates)
        linear_backward(pass, &mlp->gate, x,
                        (LinearBackwardInput){.dinp = dinp, .dout = dgates, .addend = dinp});
}

static void dense_forward(const Pass *pass, const Branch *branch, void *out, const void *residual) {
    mlp_forward(pass, &branch->mlp, &branch->out, branch->before.rows, out, residual);
}

static void dense_backward(const Pass *pass, const Branch *branch, const void *dout, void *dinp) {
    mlp_backward(pass, &branch->mlp, &branch->out, branch->before.rows, dout, pass->model->dwide, dinp);
}

// ---- Experts: the weighted sum of the MLPs that a token chooses. Its row is copied once for each, and the
// copies are sorted by expert, so that all experts together are one MLP of grouped GEMMs.

static void experts_forward(const Pass *pass, const Branch *branch, void *out, const void *residual) {
    const Experts *e = &branch->experts;
    Pass routed = routed_pass(pass, e);
    void *shared = at_row(pass->model, e->rows, routed.N, pass->model->config.C);
    route_forward(pass, branch);
    dispatch(pass, e, e->rows, branch->before.rows, NULL);
    mlp_forward(&routed, &e->routed, &branch->out, e->rows, out ? e->rows : NULL, NULL);
    if (e->shared.pre) mlp_forward(pass, &e->shared, &e->shared_out, shared, out ? shared : NULL, NULL);
    if (out) combine(pass, e, out, e->rows, e->weights, residual);
}

static void experts_backward(const Pass *pass, const Branch *branch, const void *dout, void *dinp) {
    const Model *model = pass->model;
    const Experts *e = &branch->experts;
    const void *x = branch->before.rows;
    Pass routed = routed_pass(pass, e);
    void *dshared = at_row(model, e->drows, routed.N, model->config.C),
         *shared_dpre = at_row(model, model->dwide, routed.N, model->config.experts.F);
    dispatch(pass, e, e->rows, x, NULL);
    dispatch(pass, e, e->drows, dout, e->weights);
    mlp_backward(&routed, &e->routed, &branch->out, e->rows, e->drows, model->dwide, e->drows);
    if (e->shared.pre) mlp_backward(pass, &e->shared, &e->shared_out, x, dshared, shared_dpre, dshared);
    combine(pass, e, dinp, e->drows, NULL, NULL);
    route_backward(pass, branch, model->dwide, shared_dpre, dinp);
}

// ---- A branch: x += f(norm(x)), which some models follow with a norm or a factor. An encoder such as BERT
// norms after each sum instead, which to the next branch is x = norm(x) + f(norm(x)).

// out = factor * inp + addend, on rows of C channels
static void *scale_rows(const Model *model, void *out, float factor, const void *inp, const void *addend,
                        int rows) {
    model->ops->rescale(&(Rescale){
        .out = out, .inp = inp, .addend = addend, .rows = rows, .cols = model->config.C, .factor = factor});
    return out;
}

static const struct {
    // out = f(the first norm's rows) + residual. With no `out`, only what the backward pass needs.
    void (*forward)(const Pass *pass, const Branch *branch, void *out, const void *residual);
    // From the gradient of f's result to that of those rows, unless dinp is NULL.
    void (*backward)(const Pass *pass, const Branch *branch, const void *dout, void *dinp);
} functions[BRANCH_KINDS] = {
    [BRANCH_ATTENTION] = {attention_forward, attention_backward},
    [BRANCH_MLP] = {dense_forward, dense_backward},
    [BRANCH_EXPERTS] = {experts_forward, experts_backward},
    [BRANCH_MAMBA] = {mamba_forward, mamba_backward},
    [BRANCH_DELTA] = {delta_forward, delta_backward},
    [BRANCH_LAYER_INPUT] = {layer_input_forward, layer_input_backward},
};

// output = f(norm(its input)) + residual. With no `output`, only what the backward pass needs.
static void branch_forward(const Pass *pass, const Branch *branch, void *output, const void *residual) {
    const Model *model = pass->model;
    if (branch->before.rows) norm_forward(pass, &branch->before, branch->input, branch->before.rows, NULL);
    if (model->config.normed_residual) residual = branch->before.rows;
    if (branch->after.rows) {
        functions[branch->kind].forward(pass, branch, branch->after.rows, NULL);
        norm_forward(pass, &branch->after, branch->after.rows, output ?: model->dnarrow, residual);
    } else if (model->unscaled && output) {
        functions[branch->kind].forward(pass, branch, model->unscaled, NULL);
        scale_rows(model, output, model->config.branch_scale, model->unscaled, residual, pass->N);
    } else {
        functions[branch->kind].forward(pass, branch, output, residual);
    }
}

// From the gradient of its output, adds its share to the residual stream's.
static void branch_backward(const Pass *pass, const Branch *branch, const void *doutput) {
    const Model *model = pass->model;
    void *dresidual = model->dresidual, *dinp = model->dnarrow;
    if (branch == model->branches && model->wte->is_frozen) dinp = NULL; // nothing below it learns
    if (branch->after.rows)
        norm_backward(pass, &branch->after, doutput, branch->after.rows, model->dbranch, NULL);
    if (model->unscaled)
        scale_rows(model, model->dbranch, model->config.branch_scale, doutput, NULL, pass->N);
    if (branch->before.rows && model->recompute >= RECOMPUTE_NORMS)
        norm_forward(pass, &branch->before, branch->input, branch->before.rows, NULL);
    functions[branch->kind].backward(pass, branch, model->dbranch ?: doutput, dinp);
    if (!branch->before.rows)
        scale_rows(model, dresidual, 1, dinp, dresidual, pass->N);
    else if (dinp && model->config.normed_residual)
        norm_backward(pass, &branch->before, scale_rows(model, dinp, 1, dinp, dresidual, pass->N),
                      branch->input, dresidual, NULL);
    else if (dinp)
        norm_backward(pass, &branch->before, dinp, branch->input, dresidual, dresidual);
}

// ---- Two branches side by side, such as an MLP and experts: x += norm(f(x) + g(x))

static void pair_forward(const Pass *pass, const Branch *branch, void *output, const void *residual) {
    branch_forward(pass, branch, pass->model->aside, NULL);
    branch_forward(pass, branch->beside, branch->sum.rows, pass->model->aside);
    norm_forward(pass, &branch->sum, branch->sum.rows, output ?: pass->model->dnarrow, residual);
}

static void pair_backward(const Pass *pass, const Branch *branch, const void *doutput) {
    norm_backward(pass, &branch->sum, doutput, branch->sum.rows, pass->model->aside, NULL);
    branch_backward(pass, branch->beside, pass->model->aside);
    branch_backward(pass, branch, pass->model->aside);
}

// ---- The stack

// In place, by the block's own number if it has one.
static void scale_stream(const Pass *pass, const Block *block, void *rows) {
    const void *scalar = block->scale->value;
    if (scalar)
        pass->model->ops->rescale(&(Rescale){.out = rows,
                                             .inp = rows,
                                             .rows = pass->N,
                                             .cols = pass->model->config.C,
                                             .factor = 1,
                                             .scalar = scalar});
}

static void block_forward(const Pass *pass, const Block *block, bool needs_output) {
    for (const Branch *branch = block->first; branch < block->end; branch++) {
        void *output = needs_output || branch + 1 < block->end ? branch[1].input : NULL;
        (branch->beside ? pair_forward : branch_forward)(pass, branch, output, branch->input);
    }
    if (needs_output) scale_stream(pass, block, block->end->input);
}

static void block_backward(const Pass *pass, const Block *block) {
    scale_stream(pass, block, pass->model->dresidual);
    for (const Branch *branch = block->end; branch > block->first;) {
        branch--;
        (branch->beside ? pair_backward : branch_backward)(pass, branch, pass->model->dresidual);
    }
}

// For the backward pass, which needs neither the block's output nor its experts' load counted again.
static void block_recompute(Pass pass, const Block *block) {
    pass.balance = 0;
    block_forward(&pass, block, false);
}

static float embedding_scale(const Model *model) {
    return root_scale(model, model->config.C) * model->config.embedding_scale;
}

void network_forward(const Pass *pass) {
    const Model *model = pass->model;
    int L = model->config.L;
    model->ops->embedding_forward(&(EmbeddingForward){
        .out = model->branches->input,
        .tokens = model->tokens,
        .positions = positions_of(pass),
        .wte = model->wte->value,
        .wpe = learned_positions(model),
        .N = pass->N,
        .C = model->config.C,
        .scale = embedding_scale(model),
        .in_bf16 = model->wte->in_bf16,
    });
    token_type_forward(pass, model->branches->input);
    if (model->embedded) scale_rows(model, model->embedded, 1, model->branches->input, NULL, pass->N);
    for (int l = 0; l < L; l++) {
        before_block(pass, l, FORWARD);
        block_forward(pass, &model->blocks[l], true);
    }
    norm_forward(pass, &model->final_norm, model->blocks[L].first->input, model->final_norm.rows, NULL);
}

void network_backward(const Pass *pass, const Optimizer *optimizer, bool is_last_pass) {
    const Model *model = pass->model;
    const Config *c = &model->config;
    const void *output = model->blocks[c->L].first->input;
    norm_backward(pass, &model->final_norm, model->dnarrow, output, model->dresidual, NULL);
    before_block(pass, c->L - 1, BACKWARD);
    if (is_last_pass) sum_gradients(optimizer, AFTER_BLOCKS);
    for (int l = c->L - 1; l >= 0; l--) {
        const Block *block = &model->blocks[l];
        if (l < model->sharing_blocks - 1) block_recompute(*pass, block);
        block_backward(pass, block);
        before_block(pass, l - 1, BACKWARD); // first, so that it does not wait for these sums
        if (is_last_pass) sum_gradients(optimizer, l);
    }
    if (model->dembedded) scale_rows(model, model->dresidual, 1, model->dembedded, model->dresidual, pass->N);
    tokens_backward(pass, model->wte, model->dresidual, embedding_scale(model),
                    pass->accumulate || (c->tied && model->uses_head));
    positions_backward(pass, model->wpe, model->dresidual);
    token_type_backward(pass, model->dresidual);
    if (is_last_pass) sum_gradients(optimizer, BEFORE_BLOCKS);
}

// ---- The head

// Returns what it multiplied. Dividing that is far less work than dividing the logits.
static const void *logits_forward(const Model *model, const void *inp, int rows) {
    float divisor = model->config.logit_divisor;
    if (divisor != 1) inp = scale_rows(model, model->head.picked, 1 / divisor, inp, NULL, rows);
    model->ops->linear_forward(&(LinearForward){
        .out = model->head.logits,
        .inp = inp,
        .weight = model->head.weight->value,
        .N = rows,
        .C = model->config.C,
        .OC = model->config.Vp,
        .in_bf16 = model->head.weight->in_bf16,
    });
    return inp;
}

static void logits_backward(const Model *model, const void *inp, void *dinp, int rows, bool accumulate) {
    const Head *head = &model->head;
    int C = model->config.C, Vp = model->config.Vp;
    model->ops->linear_backward_input(&(LinearBackwardInput){
        .dinp = dinp,
        .dout = head->logits,
        .weight = head->weight->value,
        .N = rows,
        .C = C,
        .OC = Vp,
        .in_bf16 = head->weight->in_bf16,
    });
    if (model->config.logit_divisor != 1)
        scale_rows(model, dinp, 1 / model->config.logit_divisor, dinp, NULL, rows);
    if (!head->weight->grad) return;
    model->ops->linear_backward_weight(&(LinearBackwardWeight){
        .dweight = head->weight->grad,
        .dout = head->logits,
        .inp = inp,
        .N = rows,
        .C = C,
        .OC = Vp,
        .accumulate = accumulate,
    });
}

// out[n] = inp[rows[n]]
static void *pick_rows(const Model *model, void *out, const void *inp, const int32_t *rows, int N) {
    model->ops->embedding_forward(&(EmbeddingForward){
        .out = out, .tokens = rows, .wte = inp, .N = N, .C = model->config.C, .scale = 1});
    return out;
}

// A chunk of rows at a time goes to its loss and straight back, so the logits are never whole and never
// recomputed.
void head_losses(const Pass *pass, float dloss) {
    const Model *model = pass->model;
    const Head *head = &model->head;
    int C = model->config.C;
    bool picks = pass->scored_rows < pass->N;
    void *x = model->final_norm.rows, *dscored = picks ? model->dresidual : model->dnarrow;
    for (int first = 0; first < pass->scored_rows; first += head->chunk) {
        int rows = min(head->chunk, pass->scored_rows - first);
        const void *inp =
            picks ? pick_rows(model, head->picked, x, head->picks + first, rows) : at_row(model, x, first, C);
        inp = logits_forward(model, inp, rows);
        model->ops->cross_entropy(&(CrossEntropy){
            .logits = head->logits,
            .losses = model->losses + first,
            .targets = head->targets + first,
            .N = rows,
            .V = model->config.V,
            .Vp = model->config.Vp,
            .dloss = dloss,
            .soft_cap = model->config.logit_cap,
            .accumulate = pass->accumulate,
            .weights = pass->weights ? pass->weights + first : NULL,
        });
        if (dloss != 0)
            logits_backward(model, inp, at_row(model, dscored, first, C), rows,
                            pass->accumulate || first > 0);
    }
    if (dloss == 0 || !picks) return;
    void *unscored = at_row(model, dscored, pass->scored_rows, C); // one row for all the others
    model->ops->zero(unscored, bytes_of(model, (size_t)C));
    pick_rows(model, model->dnarrow, dscored, head->unpicks, pass->N);
}

float *head_logits(const Model *model, int first, int rows) {
    size_t count = (size_t)rows * (size_t)model->config.Vp;
    float *logits = host_allocate(count, sizeof *logits), cap = model->config.logit_cap;
    logits_forward(model, at_row(model, model->final_norm.rows, first, model->config.C), rows);
    model->ops->download(logits, model->head.logits, bytes_of(model, count));
    widen_to_fp32(model->ops->precision, logits, count);
    for (size_t i = 0; cap && i < count; i++) logits[i] = cap * tanhf(logits[i] / cap);
    return logits;
}

// ---- The update. Gradients are clipped by their norm, which stays on the device. Clipping needs every
// gradient first, so AdamW cannot be fused into the backward pass.

static void adamw_update(const Model *model, Update u, size_t offset, size_t count, State state) {
    const double beta1 = 0.9, beta2 = u.beta2;
    AdamW op = {
        .params = (char *)model->weights + bytes_of(model, offset),
        .master = state.master,
        .m = state.m,
        .v = state.v,
        .grads = model->grads + offset,
        .norm = model->gradient_norm,
        .count = count,
        .learning_rate = u.learning_rate,
        .beta1 = (float)beta1,
        .beta2 = (float)beta2,
        .correction1 = (float)(1 - pow(beta1, u.step + 1)),
        .correction2 = (float)(1 - pow(beta2, u.step + 1)),
        .epsilon = 1e-8f,
        .weight_decay = u.weight_decay,
        .max_norm = u.max_norm,
    };
    size_t dice = offset + (size_t)u.step * 0x632be5ab; // the same however the parameters are shared out
    if (state.blocks)
        model->ops->adamw8(&(AdamW8){op.params, op.master, state.blocks, op.grads, op.norm, count, dice,
                                     op.learning_rate, op.beta1, op.beta2, op.correction1, op.correction2,
                                     op.epsilon, op.weight_decay, op.max_norm});
    else
        model->ops->adamw(&op);
}

static void muon_update(const Optimizer *optimizer, Update u, const Tensor *tensor, size_t offset,
                        State state) {
    const Model *model = optimizer->model;
    muon_step(model->ops, &optimizer->muon,
              &(MuonStep){.params = (char *)model->weights + bytes_of(model, offset),
                          .master = state.master,
                          .m = state.m,
                          .grads = model->grads + offset,
                          .norm = model->gradient_norm,
                          .rows = matrix_rows(tensor),
                          .cols = tensor->columns,
                          .learning_rate = u.learning_rate,
                          .weight_decay = u.weight_decay,
                          .max_norm = u.max_norm});
}

void update_weights(const Optimizer *optimizer, Update u) {
    const Model *model = optimizer->model;
    float weight_decay = u.weight_decay;
    for (Piece piece = first_piece(optimizer); piece.count; piece = piece_after(optimizer, piece)) {
        const Tensor *tensor = tensor_holding(&model->tensors, piece.offset);
        u.weight_decay = tensor->is_matrix ? weight_decay : 0;
        if (is_muons(optimizer->kind, tensor))
            muon_update(optimizer, u, tensor, piece.offset, piece.state);
        else
            adamw_update(model, u, piece.offset, piece.count, piece.state);
    }
    gather_weights(optimizer);
}

// ---- The loop

static void train_step(Run *run) {
    const Optimizer *optimizer = &run->trainer.optimizer;
    Update update = step_begin(run);
    Tally tally = task_gradients(&run->job.task, optimizer);
    bool may_skip = step_may_be_skipped(run); // then the update must wait for the loss
    if (!may_skip) update_weights(optimizer, update);
    step_prefetch(run); // while the device works
    step_record(run, download_outcome(optimizer->model, tally));
    if (may_skip && !step_is_skipped(run)) update_weights(optimizer, update);
    step_end(run);
}

int main(int argc, char **argv) {
    static Run run;
    run_open(&run, argc, argv);
    while (run_goes_on(&run)) train_step(&run);
    return run_close(&run);
}
