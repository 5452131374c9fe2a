// --task pair-score and --task pair. A loss is over a whole batch, and every rank knows it.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "../base/fail.h"
#include "../ranks/ranks.h"
#include "similarity.h"
#include "task.h"

enum { MAX_BATCH_PAIRS = 1 << 16 };
enum { MOST_RIVALS = 4096 }; // records that retrieval takes at a time, since its work is their square

// ---- Memory

static void check_batch(int B, int T) {
    if (B > MAX_BATCH_PAIRS || T > MAX_BATCH_TOKENS)
        fail(EXIT_USAGE,
             "-b %d -t %d: a batch can hold at most %d records, and a text %d tokens. Lower them.", B, T,
             MAX_BATCH_PAIRS, MAX_BATCH_TOKENS);
}

// The most that a batch can hold.
typedef struct {
    int texts, longest;
    int64_t tokens;
} Bounds;

// Without the data, every text may be as long as -t.
static Bounds bounds_of(const Task *task) {
    const Pairs *train = &task->train.pairs, *val = &task->val.pairs;
    if (!train->records && !val->records)
        return (Bounds){2 * task->B, task->T, 2 * (int64_t)task->B * task->T};
    return (Bounds){max(min(task->B, train->records) * train->width, min(task->B, val->records) * val->width),
                    max(train->longest, val->longest),
                    train->records ? train->most_tokens : val->most_tokens};
}

// If a micro-batch holds all of this rank's texts, none goes forward twice.
static BatchRoom batch_room(const Task *task, bool trains, int enough_tokens) {
    Bounds bounds = bounds_of(task);
    int T = bounds.longest;
    int64_t tokens = bounds.tokens, share = tokens / ranks.count + T;
    if (tokens > share) tokens = share;
    if (tokens > enough_tokens && !trains) tokens = enough_tokens;
    int B = tokens > MAX_BATCH_TOKENS ? MAX_BATCH_TOKENS / T : (int)((tokens + T - 1) / T);
    return (BatchRoom){B, T, .is_packed = true};
}

static void lay_out(Task *task, const Model *model, Arena *arena) {
    pooling_lay_out(&task->pooling, model, bounds_of(task).texts, arena);
}

// ---- Training

static Embeddings embed(const Task *task, const PairBatch *batch) {
    return (Embeddings){embedder_forward(&task->pooling, &batch->texts), batch->records, batch->width,
                        task->pooling.model->config.C};
}

static double loss_of(const Task *task, const PairBatch *batch, Embeddings embeddings, float *gradients) {
    if (batch->scores) return cosent_loss(embeddings, batch->scores, gradients);
    uint64_t *identities = host_allocate((size_t)batch->texts.count, sizeof *identities);
    for (int text = 0; text < batch->texts.count; text++)
        identities[text] = task->keeps_false_negatives ? (uint64_t)text : text_identity(&batch->texts, text);
    double loss = in_batch_negatives_loss(embeddings, identities, gradients);
    free(identities);
    return loss;
}

// Of the mean of a step's batches' losses.
static Tally step_gradients(Task *task, const Optimizer *optimizer) {
    int batches = loader_begin_pairs(&task->train);
    double total = 0;
    for (int i = 0; i < batches; i++) {
        const PairBatch *batch = loader_pairs(&task->train, i);
        Embeddings embeddings = embed(task, batch);
        float *gradients =
            host_allocate((size_t)batch->texts.count * (size_t)embeddings.C, sizeof *gradients);
        total += loss_of(task, batch, embeddings, gradients);
        embedder_backward(&task->pooling, optimizer, &batch->texts, gradients, 1 / (float)batches, i > 0,
                          i == batches - 1);
        free(gradients);
        free(embeddings.values);
    }
    return (Tally){1, total / batches};
}

static double last_loss(Task *task, const Model *model) {
    (void)model;
    const PairBatch *batch = &task->train.pairs.batch;
    Embeddings embeddings = embed(task, batch);
    double loss = loss_of(task, batch, embeddings, NULL);
    free(embeddings.values);
    return loss;
}

// ---- Validation

// Records that wait to be retrieved from among each other, whichever batches they came in.
typedef struct {
    Embeddings waiting;
    uint64_t *identities; // of their texts
    int retrieved;
} Retrieval;

static Retrieval retrieval_open(int records, int width, int C) {
    size_t texts = (size_t)min(records, MOST_RIVALS) * (size_t)width;
    return (Retrieval){{host_allocate(texts * (size_t)C, sizeof(float)), 0, width, C},
                       .identities = host_allocate(texts, sizeof(uint64_t))};
}

static void retrieve_waiting(Retrieval *r) {
    if (r->waiting.records) r->retrieved += count_retrieved(r->waiting, r->identities);
    r->waiting.records = 0;
}

static void retrieval_add(Retrieval *r, const Texts *texts, Embeddings e) {
    for (int text = 0; text < texts->count; text++) {
        ptrdiff_t place = r->waiting.records * e.width + text % e.width;
        memcpy(r->waiting.values + place * e.C, e.values + (ptrdiff_t)text * e.C,
               (size_t)e.C * sizeof(float));
        r->identities[place] = text_identity(texts, text);
        if (text % e.width == e.width - 1 && ++r->waiting.records == MOST_RIVALS) retrieve_waiting(r);
    }
}

// A short last batch counts for as much as its records.
static Validation validate(Task *task, const Model *model) {
    const Pairs *pairs = &task->val.pairs;
    float *cosines = host_allocate((size_t)pairs->records, sizeof *cosines);
    Retrieval retrieval = retrieval_open(pairs->scores ? 1 : pairs->records, pairs->width, model->config.C);
    double total = 0;
    int records = 0;
    loader_rewind(&task->val);
    for (int64_t i = 0; i < task->val_batches; i++) {
        loader_begin_pairs(&task->val);
        const PairBatch *batch = loader_pairs(&task->val, 0);
        Embeddings embeddings = embed(task, batch);
        total += batch->records * loss_of(task, batch, embeddings, NULL);
        for (int record = 0; record < batch->records; record++)
            cosines[records++] = pair_cosine(embeddings, record);
        if (!pairs->scores) retrieval_add(&retrieval, &batch->texts, embeddings);
        free(embeddings.values);
    }
    retrieve_waiting(&retrieval);
    Validation result = {total / records, "accuracy", (double)retrieval.retrieved / records};
    if (pairs->scores && isfinite(total))
        result.measure = "spearman", result.value = rank_correlation(cosines, pairs->scores, records);
    free(cosines);
    free(retrieval.waiting.values);
    free(retrieval.identities);
    return result;
}

#define ON_PAIRS                                                                                             \
    .shares_batches = true, .check_batch = check_batch, .batch_room = batch_room, .lay_out = lay_out,        \
    .gradients = step_gradients, .last_loss = last_loss, .validate = validate

const Objective scored_pairs = {"pair-score", 1 << SHARD_OF_SCORED_PAIRS, ON_PAIRS};
const Objective matched_pairs = {"pair", 1 << SHARD_OF_PAIRS, ON_PAIRS};
