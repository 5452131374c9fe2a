// --task dpo and --task orpo. A record is one prompt twice: with its chosen reply, and with its rejected one.
//
// Both share a micro-batch, so a pair's loss is known after one forward pass. Its gradient is that of the
// usual next-token loss, with a weight on each token. Each side has its own copy of the prompt, because a
// recurrent state cannot fork.
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "../base/clock.h"
#include "../base/fail.h"
#include "../network.h"
#include "../ranks/ranks.h"
#include "micro_batches.h"
#include "task.h"

enum { CHOSEN, REJECTED, SIDES };

// ---- The losses

typedef struct {
    double log_p; // of the reply's tokens together
    int tokens;
} Reply;

typedef struct {
    double loss;
    double margin;         // positive if the model prefers the chosen reply
    double weights[SIDES]; // the slope of the loss, in the cross-entropy of one token of that reply
} Comparison;

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }
static double log_sigmoid(double x) { return (x < 0 ? x : 0) - log1p(exp(-fabs(x))); }

// -log sigmoid(beta (log p_chosen - log p_rejected - the same of the reference)). The difference is rounded
// as the reference's was, so that the first loss is exactly ln 2.
static Comparison dpo_loss(const Reply *replies, double beta, float reference) {
    double margin = (float)(replies[CHOSEN].log_p - replies[REJECTED].log_p) - (double)reference;
    double slope = beta * sigmoid(-beta * margin);
    return (Comparison){-log_sigmoid(beta * margin), margin, {slope, -slope}};
}

// -beta log sigmoid(log odds_chosen - log odds_rejected), where a reply's p is its tokens' geometric mean.
static Comparison odds_ratio_loss(const Reply *replies, double beta) {
    double log_odds[SIDES], slopes[SIDES];
    for (int side = 0; side < SIDES; side++) {
        double tokens = max(replies[side].tokens, 1), log_p = replies[side].log_p / tokens;
        if (log_p > -FLT_EPSILON) log_p = -FLT_EPSILON; // or the odds would be infinite
        log_odds[side] = log_p - log(-expm1(log_p));
        slopes[side] = -1 / expm1(log_p) / tokens;
    }
    double margin = log_odds[CHOSEN] - log_odds[REJECTED], slope = beta * sigmoid(-margin);
    return (Comparison){
        -beta * log_sigmoid(margin), margin, {slope * slopes[CHOSEN], -slope * slopes[REJECTED]}};
}

// ---- A micro-batch

// The pairs of a step or of a validation, on all ranks.
typedef struct {
    const Task *task;
    const Model *model;
    Loader *loader;
    int *records, count;
    const float *reference; // for DPO, by record; NULL while it is being scored

    // ORPO adds the mean cross-entropy of all tokens on the chosen side, prompts included. Each has this
    // weight in the loss of its pair. Under DPO it is 0.
    double chosen_weight;
    float *margins; // (count) where this rank puts its own; or NULL
    double total, right;
} Scoring;

static const int64_t *starts_of(const Scoring *s, int pair) {
    return s->loader->pairs.starts + (ptrdiff_t)SIDES * s->records[pair];
}

// The last token is only a target.
static int rows_of(const Scoring *s, int pair, int side) {
    return (int)(starts_of(s, pair)[side + 1] - starts_of(s, pair)[side]) - 1;
}

// On the host. `tokens` and `losses` are for free().
typedef struct {
    Pass pass;
    int first, end;  // its pairs
    int32_t *tokens; // what each row predicts, with SCORED set in a reply
    int32_t *targets;
    float *losses, *weights;
} Rows;

// The pairs end to end, as one sequence. The padding is documents of one token.
static Rows upload_pairs(const Scoring *s, int first, int end, int used) {
    int N = round_size(s->model, used, (int)most_rows(s->model)), row = 0;
    int32_t *tokens = host_allocate(4 * (size_t)N, sizeof *tokens), *targets = tokens + N,
            *positions = targets + N, *inputs = positions + N;
    int32_t *text = host_allocate((size_t)s->model->T, sizeof *text);
    for (int pair = first; pair < end; pair++)
        for (int side = 0; side < SIDES; side++) {
            int rows = rows_of(s, pair, side);
            bool scores_prompt = side == CHOSEN && s->chosen_weight;
            shards_read(&s->loader->shards, starts_of(s, pair)[side], rows + 1, s->model->config.V, text);
            for (int position = 0; position < rows; position++, row++) {
                inputs[row] = text[position] & ~SCORED, positions[row] = position;
                tokens[row] = text[position + 1];
                targets[row] = tokens[row] & SCORED || scores_prompt ? tokens[row] & ~SCORED : NO_TARGET;
            }
        }
    while (row < N) targets[row++] = NO_TARGET;
    free(text);
    Pass pass = batch_upload(s->model, (Batch){inputs, targets, positions, 1, N});
    float *losses = host_allocate(2 * (size_t)N, sizeof *losses);
    return (Rows){pass, first, end, tokens, targets, losses, losses + N};
}

// From the losses of all rows to those of the pairs, and to each row's weight in the mean of those.
static void compare_pairs(Scoring *s, const Rows *rows) {
    for (int pair = rows->first, row = 0; pair < rows->end; pair++) {
        int edges[] = {row, row + rows_of(s, pair, CHOSEN), 0};
        edges[SIDES] = edges[REJECTED] + rows_of(s, pair, REJECTED);
        Reply replies[SIDES] = {0};
        for (int side = 0; side < SIDES; side++)
            for (row = edges[side]; row < edges[side + 1]; row++) {
                if (rows->tokens[row] & SCORED)
                    replies[side].log_p -= rows->losses[row], replies[side].tokens++;
                if (side == CHOSEN) s->total += s->chosen_weight * rows->losses[row];
            }
        Comparison c = s->chosen_weight ? odds_ratio_loss(replies, s->task->beta)
                                        : dpo_loss(replies, s->task->beta,
                                                   s->reference ? s->reference[s->records[pair]] : 0);
        s->total += c.loss, s->right += c.margin > 0;
        if (s->margins) s->margins[pair] = (float)c.margin;
        for (int side = 0; side < SIDES; side++)
            for (row = edges[side]; row < edges[side + 1]; row++) {
                double own = rows->tokens[row] & SCORED ? c.weights[side] : 0;
                rows->weights[row] = (float)((own + (side == CHOSEN ? s->chosen_weight : 0)) / s->count);
            }
    }
}

static void clear_losses(const Model *model) {
    model->ops->zero(model->losses, loss_rows(model) * sizeof(float));
}

// Unless dloss is 0, the head also goes backward.
static void score_pairs(Scoring *s, const Rows *rows, float dloss) {
    clear_losses(s->model);
    network_forward(&rows->pass);
    head_losses(&rows->pass, dloss);
    download_row_losses(&rows->pass, rows->targets, rows->losses);
    compare_pairs(s, rows);
}

// A frozen head has gone backward already, with weights of 1. Neighbouring rows mostly share a weight.
static void scale_gradient(const Rows *rows) {
    const Model *model = rows->pass.model;
    for (int first = 0, end = 0, C = model->config.C; first < rows->pass.N; first = end) {
        for (end++; end < rows->pass.N && rows->weights[end] == rows->weights[first];) end++;
        void *gradient = at_row(model, model->dnarrow, first, C);
        model->ops->rescale(&(Rescale){.out = gradient,
                                       .inp = gradient,
                                       .rows = end - first,
                                       .cols = C,
                                       .factor = rows->weights[first]});
    }
}

// A head that learns needs the weights before its own gradient is summed, so it takes its rows again.
static void head_backward(const Task *task, const Rows *rows) {
    Pass pass = rows->pass;
    upload_row_weights(&pass, rows->targets, rows->weights, task->row_weights);
    head_losses(&pass, 1);
}

// ---- A step, or a validation

// With an optimizer, it leaves the gradients of the mean loss. Returns the tokens of all ranks.
static int64_t score(Scoring *s, const Optimizer *optimizer) {
    const Model *model = s->model;
    int64_t *starts = host_allocate((size_t)s->count + 1, sizeof *starts), chosen_rows = 0;
    for (int pair = 0; pair < s->count; pair++) {
        starts[pair + 1] = starts[pair] + rows_of(s, pair, CHOSEN) + rows_of(s, pair, REJECTED);
        chosen_rows += rows_of(s, pair, CHOSEN);
    }
    if (s->task->objective == &orpo) s->chosen_weight = s->count / (double)chosen_rows;
    bool is_head_frozen = !model->head.weight->grad;
    Cut cut = cut_into_micro_batches(model, starts, s->count);
    for (int i = 0; i < cut.count; i++) {
        int first = cut.edges[i], end = cut.edges[i + 1];
        Rows rows = upload_pairs(s, first, end, (int)(starts[end] - starts[first]));
        rows.pass.accumulate = i > 0;
        score_pairs(s, &rows, optimizer && is_head_frozen ? 1 : 0);
        if (optimizer) {
            is_head_frozen ? scale_gradient(&rows) : head_backward(s->task, &rows);
            network_backward(&rows.pass, optimizer, i == cut.count - 1);
        }
        free(rows.tokens);
        free(rows.losses);
    }
    clear_losses(model); // which download_outcome would add to the tally
    int64_t tokens = starts[s->count];
    free(cut.edges);
    free(starts);
    return tokens;
}

// Of the step that the loader has begun. Its `records` are for free().
static Scoring of_step(Task *task, const Model *model) {
    Scoring s = {task, model, &task->train, .reference = task->references[TRAINING].margins};
    s.records = loader_pair_numbers(&task->train, &s.count);
    return s;
}

static Scoring of_validation(Task *task, const Model *model, int count) {
    int *records = host_allocate((size_t)count, sizeof *records);
    for (int i = 0; i < count; i++) records[i] = i;
    return (Scoring){task,    model, &task->val,
                     records, count, .reference = task->references[VALIDATION].margins};
}

static Tally gradients(Task *task, const Optimizer *optimizer) {
    loader_begin_pairs(&task->train);
    Scoring s = of_step(task, optimizer->model);
    task->train.step_tokens = score(&s, optimizer);
    free(s.records);
    return (Tally){ranks.rank == 0 ? s.count : 0, s.total};
}

static Validation evaluate(Scoring s) {
    score(&s, NULL);
    free(s.records);
    double sums[] = {s.total, s.right};
    ranks_sum(sums, 2);
    return (Validation){sums[0] / s.count, "accuracy", sums[1] / s.count};
}

static double last_loss(Task *task, const Model *model) { return evaluate(of_step(task, model)).loss; }

static Validation validate(Task *task, const Model *model) {
    int64_t limit = task->val_batches * task->B, all = task->val.pairs.records;
    return evaluate(of_validation(task, model, (int)(limit < all ? limit : all)));
}

// ---- DPO's reference

// Each margin is zero on all ranks but one.
static void score_margins(Scoring s, float *by_record) {
    s.reference = NULL, s.margins = host_allocate((size_t)s.count, sizeof *s.margins);
    score(&s, NULL);
    for (int first = 0; first < s.count; first += MOST_SUMS) {
        double sums[MOST_SUMS];
        int count = min(MOST_SUMS, s.count - first);
        for (int i = 0; i < count; i++) sums[i] = s.margins[first + i];
        ranks_sum(sums, count);
        for (int i = 0; i < count; i++) by_record[s.records[first + i]] = (float)sums[i];
    }
    free(s.margins);
    free(s.records);
}

static float *begin_reference(Reference *reference, const Loader *loader) {
    int count = loader->pairs.records;
    *reference =
        (Reference){loader_pairs_checksum(loader), count, host_allocate((size_t)count, sizeof(float))};
    return reference->margins;
}

// In the very micro-batches of the first epoch and of a validation, so that both round alike.
static void score_reference(Task *task, const Model *model) {
    int trained = task->train.pairs.records, held_out = task->val.pairs.records, done = 0;
    double began = seconds_now();
    if (!trained && !held_out) return;
    report_reference(0, trained + held_out, 0);
    for (float *margins = trained ? begin_reference(&task->references[TRAINING], &task->train) : NULL;
         done < trained;) {
        loader_begin_pairs(&task->train);
        Scoring s = of_step(task, model);
        score_margins(s, margins);
        report_reference(done += s.count, trained + held_out, seconds_now() - began);
    }
    if (trained) loader_rewind(&task->train);
    if (!held_out) return;
    score_margins(of_validation(task, model, held_out),
                  begin_reference(&task->references[VALIDATION], &task->val));
    report_reference(trained + held_out, trained + held_out, seconds_now() - began);
}

// ---- Memory

static void check_batch(int B, int T) {
    if (T > MAX_BATCH_TOKENS / SIDES || B > MAX_BATCH_TOKENS)
        fail(EXIT_USAGE,
             "-b %d -t %d: a batch can hold at most %d pairs, and a prompt with its reply %d tokens. Lower "
             "them.",
             B, T, MAX_BATCH_TOKENS, MAX_BATCH_TOKENS / SIDES);
}

// Room for this rank's share of a step, or for a micro-batch that is as fast as any. Without the data, every
// sequence may be as long as -t.
static BatchRoom batch_room(const Task *task, bool trains, int enough_tokens) {
    const Pairs *train = &task->train.pairs, *val = &task->val.pairs;
    int T = max(train->longest, val->longest) ?: task->T;
    double batch = train->records ? (double)train->most_tokens : (double)SIDES * task->B * T;
    double share = trains ? ceil(batch * task->batches_per_step / ranks.count) : enough_tokens;
    return (BatchRoom){max((int)ceil(fmin(share, enough_tokens) / T), SIDES), T, .is_packed = true,
                       .least_slice = SIDES};
}

static void lay_out(Task *task, const Model *model, Arena *arena) {
    arena->kind = ACTIVATIONS;
    task->row_weights = arena_take(arena, most_rows(model) * sizeof(float));
}

#define ON_PREFERENCES                                                                                       \
    .shard_kinds = 1 << SHARD_OF_PREFERENCES, .uses_head = true, .shares_batches = true,                     \
    .check_batch = check_batch, .batch_room = batch_room, .lay_out = lay_out, .gradients = gradients,        \
    .last_loss = last_loss, .validate = validate

const Objective dpo = {"dpo", ON_PREFERENCES, .score_reference = score_reference};
const Objective orpo = {"orpo", ON_PREFERENCES};
