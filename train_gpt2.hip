// GPT-2 training, read top to bottom: forward, backward, the update, sampling, the loop.
// This file is plain C. It reaches a device only through the table in llmc/ops.h, so the same model runs on
// HIP kernels (llmc/gpu/) and on vector instructions (llmc/cpu/).
//
// B sequences of T tokens make N rows. C channels, NH heads, L layers, V vocabulary, Vp padded vocabulary.
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "llmc/best.h"
#include "llmc/checkpoint.h"
#include "llmc/clock.h"
#include "llmc/demo.h"
#include "llmc/divergence.h"
#include "llmc/fail.h"
#include "llmc/hellaswag.h"
#include "llmc/io/debug_state.h"
#include "llmc/io/report.h"
#include "llmc/io/run_folder.h"
#include "llmc/parallel.h"
#include "llmc/plan.h"
#include "llmc/profile.h"
#include "llmc/ranks/ranks.h"
#include "llmc/state.h"
#include "llmc/stop_signal.h"

// ---- Forward

// The rows that a forward pass computes: positions `first` to T - 1 of B sequences. Training does them all.
// Sampling has one sequence, and finds the keys and values of earlier positions still in each block's qkv.
typedef struct {
    int B, T, first;
} Span;

static int span_rows(Span span) { return span.B * span.T - span.first; }
static Span whole_batch(const GPT2 *model) { return (Span){model->B, model->T, 0}; }

static void layernorm_forward(const GPT2 *model, Span span, TensorKind kind, int layer, void *inp,
                              Normed normed) {
    int C = model->config.C;
    model->ops->layernorm_forward(&(LayerNormForward){
        .out = at_row(model, normed.out, span.first, C),
        .mean = normed.mean + span.first,
        .rstd = normed.rstd + span.first,
        .inp = at_row(model, inp, span.first, C),
        .weight = parameter(model, kind, layer).value,
        .bias = parameter(model, kind + 1, layer).value,
        .N = span_rows(span),
        .C = C,
    });
}

// out = inp @ weight^T + bias + residual, and gelu = GELU(out). Either of the last two may be NULL.
static void linear_forward(const GPT2 *model, Span span, TensorKind kind, int layer, void *inp, void *out,
                           void *residual, void *gelu) {
    Parameter weight = parameter(model, kind, layer);
    int C = weight.columns, OC = weight.rows;
    model->ops->linear_forward(&(LinearForward){
        .out = at_row(model, out, span.first, OC),
        .gelu = gelu ? at_row(model, gelu, span.first, OC) : NULL,
        .inp = at_row(model, inp, span.first, C),
        .weight = weight.value,
        .bias = parameter(model, kind + 1, layer).value,
        .residual = residual ? at_row(model, residual, span.first, OC) : NULL,
        .N = span_rows(span),
        .C = C,
        .OC = OC,
    });
}

// All of a block but its last product, which the backward pass has no need to repeat.
static void block_forward(const GPT2 *model, Span span, int l) {
    const Block *b = &model->blocks[l];
    layernorm_forward(model, span, LN1_W, l, b->input, b->ln1);
    linear_forward(model, span, QKV_W, l, b->ln1.out, b->qkv, NULL, NULL);
    model->ops->attention_forward(&(AttentionForward){b->attention, b->lse, b->qkv, span.B, span.T,
                                                      model->config.C, model->config.NH, span.first});
    linear_forward(model, span, ATTPROJ_W, l, b->attention, b->attended, b->input, NULL);

    layernorm_forward(model, span, LN2_W, l, b->attended, b->ln2);
    linear_forward(model, span, FC_W, l, b->ln2.out, b->fc, NULL, b->gelu);
}

// From model->tokens to the final layer norm.
static void forward(const GPT2 *model, Span span) {
    int C = model->config.C, L = model->config.L;
    model->ops->embedding_forward(&(EmbeddingForward){
        .out = at_row(model, model->blocks[0].input, span.first, C),
        .tokens = model->tokens + span.first,
        .wte = parameter(model, WTE, 0).value,
        .wpe = at_row(model, parameter(model, WPE, 0).value, span.first, C),
        .B = span.B,
        .T = span.T - span.first,
        .C = C,
    });
    for (int l = 0; l < L; l++) {
        const Block *b = &model->blocks[l], *next = b + 1;
        block_forward(model, span, l);
        linear_forward(model, span, FCPROJ_W, l, b->gelu, next->input, b->attended, NULL);
    }
    layernorm_forward(model, span, LNF_W, 0, model->blocks[L].input, model->lnf);
}

static void logits_forward(const GPT2 *model, int first, int rows) {
    model->ops->linear_forward(&(LinearForward){
        .out = model->logits,
        .inp = at_row(model, model->lnf.out, first, model->config.C),
        .weight = parameter(model, WTE, 0).value,
        .N = rows,
        .C = model->config.C,
        .OC = model->config.Vp,
    });
}

// The LM head and its loss, a chunk of tokens at a time. Unless dloss is 0 it also goes back through the
// head, while that chunk's logits exist, and leaves the gradient of the final layer norm's output in dnarrow.
static void head(const GPT2 *model, float dloss, bool accumulate) {
    int N = model->B * model->T, C = model->config.C, Vp = model->config.Vp;
    Parameter wte = parameter(model, WTE, 0);
    for (int first = 0; first < N; first += model->head_rows) {
        int rows = min(model->head_rows, N - first);
        logits_forward(model, first, rows);
        model->ops->cross_entropy(&(CrossEntropy){model->logits, model->results + first,
                                                  model->targets + first, rows, model->config.V, Vp, dloss,
                                                  accumulate});
        if (dloss == 0) continue;
        model->ops->linear_backward_input(&(LinearBackwardInput){
            at_row(model, model->dnarrow, first, C), NULL, model->logits, wte.value, NULL, rows, C, Vp});
        model->ops->linear_backward_weight(&(LinearBackwardWeight){wte.grad, NULL, model->logits,
                                                                   at_row(model, model->lnf.out, first, C),
                                                                   rows, C, Vp, accumulate || first > 0});
    }
}

// ---- Backward

// Adds the gradient in dnarrow, taken back through a layer norm, to the residual stream's.
static void layernorm_backward(const GPT2 *model, TensorKind kind, int layer, const void *inp, Normed normed,
                               bool accumulate) {
    Parameter weight = parameter(model, kind, layer);
    model->ops->layernorm_backward(&(LayerNormBackward){
        .dinp = model->dresidual,
        .dweight = weight.grad,
        .dbias = parameter(model, kind + 1, layer).grad,
        .dresidual = kind == LNF_W ? NULL : model->dresidual, // which starts at the final norm
        .dout = model->dnarrow,
        .inp = inp,
        .weight = weight.value,
        .mean = normed.mean,
        .rstd = normed.rstd,
        .N = model->B * model->T,
        .C = model->config.C,
        .accumulate = accumulate,
    });
}

// If inp was GELU(pre_gelu), dinp goes on through the GELU, which also brings back an inp that was not kept.
static void linear_backward(const GPT2 *model, TensorKind kind, int layer, const void *dout, void *inp,
                            const void *pre_gelu, void *dinp, bool accumulate) {
    Parameter weight = parameter(model, kind, layer);
    int N = model->B * model->T, C = weight.columns, OC = weight.rows;
    void *restored = pre_gelu && model->recompute >= RECOMPUTE_GELU ? inp : NULL;
    model->ops->linear_backward_input(
        &(LinearBackwardInput){dinp, restored, dout, weight.value, pre_gelu, N, C, OC});
    model->ops->linear_backward_weight(&(LinearBackwardWeight){
        weight.grad, parameter(model, kind + 1, layer).grad, dout, inp, N, C, OC, accumulate});
}

// From the final layer norm down to the embeddings. In a step's last batch, each layer's gradients go off to
// the other ranks while the next layer is computed.
static void backward(const GPT2 *model, bool accumulate, bool is_last_batch) {
    int B = model->B, T = model->T, C = model->config.C, L = model->config.L;
    void *dresidual = model->dresidual, *dnarrow = model->dnarrow, *dwide = model->dwide;
    bool renormalize = model->recompute == RECOMPUTE_LAYERNORM;

    layernorm_backward(model, LNF_W, 0, model->blocks[L].input, model->lnf, accumulate);
    if (is_last_batch) sum_gradients(model, LNF_W, LNF_B, 0);
    for (int l = L - 1; l >= 0; l--) {
        const Block *b = &model->blocks[l];
        if (model->recompute == RECOMPUTE_BLOCKS && l < L - 1) block_forward(model, whole_batch(model), l);
        linear_backward(model, FCPROJ_W, l, dresidual, b->gelu, b->fc, dwide, accumulate);
        if (renormalize) layernorm_forward(model, whole_batch(model), LN2_W, l, b->attended, b->ln2);
        linear_backward(model, FC_W, l, dwide, b->ln2.out, NULL, dnarrow, accumulate);
        layernorm_backward(model, LN2_W, l, b->attended, b->ln2, accumulate);

        linear_backward(model, ATTPROJ_W, l, dresidual, b->attention, NULL, dnarrow, accumulate);
        model->ops->attention_backward(&(AttentionBackward){dwide, model->delta, dnarrow, b->attention,
                                                            b->qkv, b->lse, B, T, C, model->config.NH});
        if (renormalize) layernorm_forward(model, whole_batch(model), LN1_W, l, b->input, b->ln1);
        linear_backward(model, QKV_W, l, dwide, b->ln1.out, NULL, dnarrow, accumulate);
        layernorm_backward(model, LN1_W, l, b->input, b->ln1, accumulate);
        if (is_last_batch) sum_gradients(model, LN1_W, FCPROJ_B, l);
    }
    model->ops->embedding_backward(&(EmbeddingBackward){parameter(model, WTE, 0).grad,
                                                        parameter(model, WPE, 0).grad, dresidual,
                                                        model->tokens, model->order, B, T, C, accumulate});
    if (is_last_batch) sum_gradients(model, WTE, WPE, 0);
}

// ---- A step

// A counting sort of the inputs lets the embedding's backward pass sum each token's rows in a fixed order.
static void upload_batch(const GPT2 *model, Batch batch) {
    int N = model->B * model->T, V = model->config.V;
    const int32_t *tokens = batch.inputs;
    int32_t *before = model->host_token_counts; // how many inputs sort before each token
    memset(before, 0, ((size_t)V + 1) * sizeof *before);
    for (int i = 0; i < N; i++) before[tokens[i] + 1]++;
    for (int token = 1; token < V; token++) before[token] += before[token - 1];
    for (int i = 0; i < N; i++) model->host_order[before[tokens[i]]++] = i;
    model->ops->upload(model->tokens, tokens, (size_t)N * sizeof *tokens);
    model->ops->upload(model->targets, batch.targets, (size_t)N * sizeof *tokens);
    model->ops->upload(model->order, model->host_order, (size_t)N * sizeof *tokens);
}

static float *gradient_norm(const GPT2 *model) {
    return &model->results[(size_t)model->B * (size_t)model->T];
}

static const float *download_losses(const GPT2 *model) {
    model->ops->download(model->host_results, model->results,
                         ((size_t)model->B * (size_t)model->T + 1) * sizeof(float));
    return model->host_results;
}

static int count_targets(const GPT2 *model, Batch batch) {
    int count = 0;
    for (int i = 0; i < model->B * model->T; i++) count += batch.targets[i] != NO_TARGET;
    return count;
}

typedef struct {
    double loss, norm;
    int64_t targets; // of all ranks
    bool must_stop;  // a rank has had a signal
} Results;

// The one place where a step waits for the device. `targets` are those that this rank has scored.
static Results download_results(const GPT2 *model, int64_t targets) {
    int N = model->B * model->T;
    const float *losses = download_losses(model);
    double sum = 0;
    for (int i = 0; i < N; i++) sum += losses[i];
    double all[] = {sum, (double)targets, stop_signal()};
    ranks_sum(all, 3);
    return (Results){all[0] / fmax(all[1], 1), losses[N], (int64_t)all[1], all[2] > 0};
}

// The loss is the mean over the step's targets, however slices and ranks share them. Returns this rank's.
static int64_t compute_gradients(const GPT2 *model, Job *job) {
    int64_t targets = 0;
    for (int index = 0; index < job->batches_per_step; index++) {
        Batch batch = loader_next(&job->train);
        upload_batch(model, batch);
        forward(model, whole_batch(model));
        head(model, 1 / (float)batch.step_targets, index > 0);
        backward(model, index > 0, index == job->batches_per_step - 1);
        targets += job->targets_on_device = count_targets(model, batch);
    }
    measure_gradients(model, gradient_norm(model));
    return targets;
}

typedef struct {
    int step;
    float learning_rate, weight_decay, max_norm;
    const float *norm;
} Update;

static void adamw_update(const GPT2 *model, Update u, Tensor tensor, size_t offset, size_t count,
                         State state) {
    const double beta1 = 0.9, beta2 = 0.95;
    model->ops->adamw(&(AdamW){
        .params = (char *)model->params + bytes_of(model, offset),
        .master = state.master,
        .m = state.m,
        .v = state.v,
        .grads = model->grads + offset,
        .norm = u.norm,
        .count = count,
        .learning_rate = u.learning_rate,
        .beta1 = (float)beta1,
        .beta2 = (float)beta2,
        .correction1 = (float)(1 - pow(beta1, u.step + 1)),
        .correction2 = (float)(1 - pow(beta2, u.step + 1)),
        .epsilon = 1e-8f,
        .weight_decay = tensor.is_matrix ? u.weight_decay : 0,
        .max_norm = u.max_norm,
    });
}

static void muon_update(const GPT2 *model, Update u, Tensor tensor, size_t offset, State state) {
    muon_step(model->ops, &model->muon,
              &(MuonStep){(char *)model->params + bytes_of(model, offset), state.master, state.m,
                          model->grads + offset, u.norm, tensor.rows, tensor.columns, u.learning_rate,
                          u.weight_decay, u.max_norm});
}

// Gradients are clipped by their norm, which stays on the device.
static void update(const GPT2 *model, int step, float learning_rate, float weight_decay) {
    Update u = {step, learning_rate, weight_decay, .max_norm = 1, gradient_norm(model)};
    for (TensorKind kind = WTE; kind < TENSOR_KINDS; kind++) {
        Tensor tensor = model_tensor(&model->config, kind);
        bool by_muon = is_muons(model->optimizer, tensor, kind);
        size_t piece = by_muon ? tensor_layer_size(tensor) : model->piece_size;
        Range own = overlap((Range){tensor.offset, tensor.offset + tensor_size(tensor)}, model->share);
        for (size_t offset = own.first; offset < own.end; offset += piece) {
            size_t count = own.end - offset < piece ? own.end - offset : piece;
            State state = state_borrow(model, offset, count);
            if (by_muon)
                muon_update(model, u, tensor, offset, state);
            else
                adamw_update(model, u, tensor, offset, count, state);
            state_return(model, offset, count);
        }
    }
    gather_weights(model);
}

// ---- Validation and sampling

static double validation_loss(const GPT2 *model, Job *job) {
    int64_t targets = 0;
    loader_rewind(&job->val);
    for (int64_t index = 0; index < job->val_batches; index++) {
        Batch batch = loader_next(&job->val);
        upload_batch(model, batch);
        forward(model, whole_batch(model));
        head(model, 0, index > 0);
        targets += count_targets(model, batch);
    }
    return download_results(model, targets).loss;
}

// A step's loss is from before its update. This scores its last slice again, with the weights as they are
// now.
static double loss_after_update(const GPT2 *model, const Job *job, int step) {
    forward(model, whole_batch(model));
    head(model, 0, false);
    double loss = download_results(model, job->targets_on_device).loss;
    if (!isfinite(loss) && !job->steps_not_finite) fail_diverged(model, step, "loss after the update", loss);
    return loss;
}

static const float *token_losses(const GPT2 *model, const int32_t *tokens) {
    upload_batch(model, (Batch){.inputs = tokens, .targets = tokens + 1});
    forward(model, whole_batch(model));
    head(model, 0, false);
    return download_losses(model);
}

// (rows, Vp) logits in fp32, for free().
static float *download_logits(const GPT2 *model, int first, int rows) {
    size_t count = (size_t)rows * (size_t)model->config.Vp;
    float *logits = host_allocate(count, sizeof *logits);
    logits_forward(model, first, rows);
    model->ops->download(logits, model->logits, bytes_of(model, count));
    widen_to_fp32(model->ops->precision, logits, count);
    return logits;
}

static void sample(const GPT2 *model, const Job *job, const Options *options) {
    int given = job->prompt.count, drawn = options->sample_length - 1;
    double began = seconds_now();
    uint64_t generator = (uint64_t)options->seed + 1295; // the default seed gives llm.c's 1337
    int32_t *tokens = host_allocate((size_t)given + (size_t)drawn, sizeof *tokens);
    memcpy(tokens, job->prompt.tokens, (size_t)given * sizeof *tokens);
    // The model sees the tokens from `start` on, and has already been through the first `cached` of them.
    for (int count = given, start = given - min(given, model->T), cached = 0; count - given < drawn;
         count++) {
        // Positions are absolute, so a full window restarts from its later half.
        if (count - start > model->T) start = count - (model->T + 1) / 2, cached = 0;
        Span span = {1, count - start, cached};
        model->ops->upload(model->tokens + cached, tokens + start + cached,
                           (size_t)span_rows(span) * sizeof *tokens);
        forward(model, span);
        cached = model->recompute == RECOMPUTE_BLOCKS ? 0 : span.T; // then blocks share one qkv
        float *logits = download_logits(model, span.T - 1, 1);
        tokens[count] =
            sample_token(logits, model->config.V, options->sampling, xorshift_uniform(&generator));
        free(logits);
        if (options->stream) report_token(tokens[count]);
    }
    int hidden = options->prompt || options->prompt_tokens ? 0 : given; // the start token
    char *text = tokenizer_decode(&job->tokenizer, tokens + hidden, given - hidden + drawn);
    report_sample(text, tokens + given, drawn, seconds_now() - began);
    free(text);
    free(tokens);
}

static void dump_logits(const GPT2 *model, Batch batch, OutputFile *file) {
    int N = model->B * model->T;
    upload_batch(model, batch);
    forward(model, whole_batch(model));
    for (int first = 0; first < N; first += model->head_rows) {
        int rows = min(model->head_rows, N - first);
        float *logits = download_logits(model, first, rows);
        for (size_t row = 0; row < (size_t)rows; row++)
            output_write(file, logits + row * (size_t)model->config.Vp,
                         (size_t)model->config.V * sizeof *logits);
        free(logits);
    }
}

// llm.c's debug state, which llmhip parity compares with PyTorch: the first batch and its logits, then the
// first step's loss and gradients.
static void dump_state(const GPT2 *model, Job *job, const char *path) {
    OutputFile file = debug_state_create(path, job->B, job->T);
    size_t batch_bytes = (size_t)job->B * (size_t)job->T * sizeof(int32_t);
    Batch batch = loader_next(&job->train); // its slices lie end to end
    output_write(&file, batch.inputs, batch_bytes);
    output_write(&file, batch.targets, batch_bytes);
    loader_rewind(&job->train);
    for (int slice = 0; slice < job->B / model->B; slice++)
        dump_logits(model, loader_next(&job->train), &file);

    loader_rewind(&job->train);
    float loss = (float)download_results(model, compute_gradients(model, job)).loss;
    loader_rewind(&job->train);
    output_write(&file, &loss, sizeof loss);
    state_write_all(model, &file, model->grads, PRECISION_FP32);
    debug_state_finish(&file);
}

// ---- The loop

enum { MOST_STEPS_NOT_FINITE = 100 }; // in a row: after that, skipping is not going to help

// Under -sl or -sg, whether to leave this step's update out.
static bool should_skip(const Options *options, const StepSummary *s) {
    bool by_loss = !isfinite(s->loss) || (options->skip_loss && s->loss_z > options->skip_loss);
    bool by_norm = !isfinite(s->norm) || (options->skip_norm && s->norm_z > options->skip_norm);
    if (by_loss || by_norm)
        report_skipped(s->step, by_loss ? "loss" : "grad", by_loss ? s->loss_z : s->norm_z);
    return by_loss || by_norm;
}

// Returns false if the run is to stop after this step.
static bool train_step(const GPT2 *model, Job *job, const Options *options, int step) {
    double start = seconds_now();
    float rate = learning_rate(&job->schedule, step, job->steps);
    bool may_skip = options->skip_loss || options->skip_norm; // then the update must wait for the results
    if (options->overfit) loader_rewind(&job->train);
    bool is_warm_up = step == job->first_step && step + 1 < job->steps;
    if (!is_warm_up) profile_begin_step();
    int64_t targets = compute_gradients(model, job);
    if (!may_skip) update(model, step, rate, options->weight_decay);
    if (!options->overfit && step + 1 < job->steps) loader_prefetch(&job->train); // while the device works
    Results results = download_results(model, targets);

    StepSummary summary = {step,
                           results.targets,
                           results.loss,
                           results.norm,
                           zscore_add(&job->history.losses, results.loss),
                           zscore_add(&job->history.norms, results.norm),
                           .learning_rate = rate};
    bool is_finite = isfinite(results.loss) && isfinite(results.norm);
    job->steps_not_finite = is_finite ? 0 : job->steps_not_finite + 1;
    if (job->steps_not_finite > (may_skip ? MOST_STEPS_NOT_FINITE : 0))
        fail_diverged(model, step + 1, isfinite(results.loss) ? "gradient norm" : "loss",
                      isfinite(results.loss) ? results.norm : results.loss);
    if (may_skip && !should_skip(options, &summary)) update(model, step, rate, options->weight_decay);
    profile_end_step();
    if (!job->health.first_loss && is_finite) job->health.first_loss = (float)results.loss;
    job->history.tokens += job->tokens_per_step;
    summary.seconds = seconds_now() - start;
    report_step(&summary);
    return !results.must_stop && step + 1 != options->stop_at;
}

static bool is_multiple(int step, int every) { return every > 0 && step % every == 0; }

static void validate(const GPT2 *model, Job *job, const Options *options, int step) {
    double loss = validation_loss(model, job);
    if (!isfinite(loss)) fail_diverged(model, step, "validation loss", loss);
    report_validation(step, loss);
    if (options->keep_best) best_save_if_better(model, job, options, step, loss);
}

static bool is_validated(const Job *job, const Options *options, int step) {
    return step == job->steps || is_multiple(step, options->val_every);
}

static void evaluate(const GPT2 *model, Job *job, const Options *options, int step) {
    bool last = step == job->steps, validates = is_validated(job, options, step);
    if (job->val_batches && validates) validate(model, job, options, step);
    if (job->hellaswag.count && validates && (last || step > 0))
        report_hellaswag(step, hellaswag_score(model, &job->hellaswag, token_losses), job->hellaswag.count);
    if (options->sample_every && ranks.rank == 0 && (last || (step > 0 && step % options->sample_every == 0)))
        sample(model, job, options);
}

// Returns the last step that was done. Saving comes before evaluating, so that nothing can lose the work.
static int train(const GPT2 *model, Job *job, const Options *options) {
    bool keeps_state = options->checkpoint_every || options->resume;
    stop_signals_defer(options->output);
    for (int step = job->first_step; step < job->steps;) {
        evaluate(model, job, options, step);
        bool goes_on = train_step(model, job, options, step++), last = step == job->steps;
        if (is_multiple(step, options->gpu_status_every)) device_report_status();
        if (options->output && (last || !goes_on || is_multiple(step, options->checkpoint_every))) {
            double loss = loss_after_update(model, job, step);
            if (keeps_state || !last) checkpoint_save(model, job, options, step, loss);
        }
        if (goes_on || last) continue;
        if (options->keep_best) validate(model, job, options, step); // or best.bin might be the first model
        report_stopped(step);
        return step;
    }
    if (options->output && (!keeps_state || job->steps == 0)) save_final_model(model, options, job->steps);
    ranks_wait(); // a rank that a signal killed now would take rank 0 with it, in mid-save
    stop_signals_defer(false);
    evaluate(model, job, options, job->steps);
    return job->steps;
}

int main(int argc, char **argv) {
    signal(SIGXFSZ, SIG_IGN); // so that a limit on file size is an error like a full disk
    Options options = options_parse(argc, argv);
    report_configure(options.json, options.plan);
    if (options.demo && !options.has_llm_c_flag) report_briefly();
    if (options.self_test) return device_self_test(&options);
    ranks_identify(&options);
    bool owns_folder = options.output && ranks.rank == 0 && !options.plan;
    if (owns_folder) run_folder_claim(&options);
    int resumed_step = checkpoint_find(&options);
    Job job = job_open(&options, resumed_step < 0 ? 0 : resumed_step);
    Device device = device_open(&options);
    if (options.plan) return plan_print(&device, &job, &options);
    device_connect(&device, &job, &options);
    if (options.profile) device.ops = profile_wrap(device.ops);

    GPT2 model = plan_and_allocate(&device, &job, &options);
    bool resumes = resumed_step >= 0;
    if (!resumes) state_start(&model, &options); // which may be refused, so it comes before any file is made
    if (owns_folder) run_folder_start(&options, &job.tokenizer, resumed_step, job.steps > job.first_step);
    bool may_be_best = resumes && best_review(&model, &job, &options, validation_loss);
    if (resumes) checkpoint_restore(&model, &job, &options);
    report_start(&(RunSummary){device.ops, job.config, job.B, job.T, ranks.count, job.first_step, job.steps,
                               job.tokens_per_step, model.arena.used, model.pinned.used});
    if (options.dump_state) dump_state(&model, &job, options.dump_state);
    if (may_be_best && !is_validated(&job, &options, job.first_step))
        validate(&model, &job, &options, job.first_step);
    int last_step = train(&model, &job, &options);
    bool finished = last_step == job.steps;
    profile_report();
    report_end();
    if (options.demo && finished) demo_suggest_gpt2(argv[0]);

    ranks_close();
    gpt2_free(&model);
    job_close(&job);
    bool was_planned = finished || (last_step == options.stop_at && !stop_signal());
    return was_planned ? 0 : 128 + (stop_signal() ? stop_signal() : SIGTERM);
}
