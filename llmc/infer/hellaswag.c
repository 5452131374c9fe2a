#include "hellaswag.h"

#include <stdlib.h>

#include "../base/fail.h"
#include "../ranks/ranks.h"

// The examples are far shorter than a training sequence, so the same memory holds more of them.
static Batch largest_batch(const Model *model, int longest) {
    int T = min(model->T, longest);
    return (Batch){.B = min(model->B * model->T / T, model->B * (padded_T(model->T) / padded_T(T))), .T = T};
}

// Each ending has a row. Where that is too short, the start of the context is left out.
typedef struct {
    Passage context, ending;
    bool is_cut;
} Row;

static Row row_at(const EvalSet *set, int index, int T) {
    const Example *example = &set->examples[index / ENDINGS];
    Row row = {example->context, example->endings[index % ENDINGS], false};
    int excess = row.context.count + row.ending.count - T;
    row.is_cut = excess > 0;
    if (row.is_cut) row.context = (Passage){row.context.tokens + excess, row.context.count - excess};
    return row;
}

static int likeliest(const double *losses) {
    int best = 0;
    for (int i = 1; i < ENDINGS; i++)
        if (losses[i] < losses[best]) best = i;
    return best;
}

int hellaswag_score(const Model *model, const Job *job) {
    const EvalSet *set = &job->hellaswag;
    StartToken start = job->tokenizer.start;
    Batch batch = largest_batch(model, set->longest);
    int T = batch.T, examples_each = (set->count + ranks.count - 1) / ranks.count;
    int first = ENDINGS * min(set->count, ranks.rank * examples_each);
    int end = ENDINGS * min(set->count, (ranks.rank + 1) * examples_each);
    int32_t *tokens = host_allocate((size_t)batch.B * (size_t)T + 1, sizeof *tokens);
    int32_t *positions = host_allocate((size_t)batch.B * (size_t)T, sizeof *positions);
    for (int i = 0; i < batch.B * T; i++) positions[i] = i % T;
    double correct = 0, mean_losses[ENDINGS] = {0};
    int batches_left = (ENDINGS * examples_each + batch.B - 1) / batch.B; // of the rank that has the most
    for (; first < end; first += batch.B, batches_left--) {
        batch.B = min(batch.B, end - first);
        for (int b = 0; b < batch.B; b++) { // what lies after a row's tokens cannot change their losses
            Row row = row_at(set, first + b, T);
            int32_t *next = tokens + (ptrdiff_t)b * T;
            for (int i = 0; i < row.context.count; i++) *next++ = row.context.tokens[i];
            for (int i = 0; i < row.ending.count; i++) *next++ = row.ending.tokens[i];
            if (row.is_cut && start.exists) tokens[(ptrdiff_t)b * T] = start.id;
        }
        const float *losses = token_losses(model, (Batch){tokens, tokens + 1, positions, batch.B, T});
        for (int b = 0, index = first; b < batch.B; b++, index++) {
            Row row = row_at(set, index, T);
            double sum = 0;
            for (int i = 0; i < row.ending.count; i++) sum += losses[b * T + row.context.count - 1 + i];
            mean_losses[index % ENDINGS] = sum / row.ending.count;
            if (index % ENDINGS == ENDINGS - 1)
                correct += likeliest(mean_losses) == set->examples[index / ENDINGS].label;
        }
    }
    for (; is_sharded(model) && batches_left > 0; batches_left--) // the others need this rank's shards
        token_losses(model, (Batch){tokens, tokens + 1, positions, .B = 1, .T = 1});
    free(tokens);
    free(positions);
    ranks_sum(&correct, 1);
    return (int)correct;
}
