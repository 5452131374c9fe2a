#include "micro_batches.h"

#include "../base/fail.h"
#include "../ranks/ranks.h"

// An item belongs to the rank whose share of the tokens holds its middle.
static int first_item_of(const int64_t *starts, int count, int rank) {
    if (rank == ranks.count) return count;
    int item = 0;
    while (item < count && (starts[item] + starts[item + 1]) * ranks.count < 2 * starts[count] * rank) item++;
    return item;
}

// Where the micro-batch that begins with `item` ends.
static int end_of_micro_batch(const Model *model, const int64_t *starts, int item, int end) {
    int64_t limit = starts[item] + (int64_t)most_rows(model);
    while (item < end && starts[item + 1] <= limit) item++;
    return item;
}

static int count_micro_batches(const Model *model, const int64_t *starts, int count, int rank) {
    int batches = 0, end = first_item_of(starts, count, rank + 1);
    for (int item = first_item_of(starts, count, rank); item < end;
         item = end_of_micro_batch(model, starts, item, end))
        batches++;
    return batches;
}

// A rank with no items still has a micro-batch, of padding alone, since the others wait for its gradients.
// If they also need its shards of the weights, it has as many micro-batches as any of them.
Cut cut_into_micro_batches(const Model *model, const int64_t *starts, int count) {
    int batches = max(count_micro_batches(model, starts, count, ranks.rank), 1);
    for (int rank = 0; is_sharded(model) && rank < ranks.count; rank++)
        batches = max(batches, count_micro_batches(model, starts, count, rank));
    Cut cut = {host_allocate((size_t)batches + 1, sizeof(int)), batches};
    cut.edges[0] = first_item_of(starts, count, ranks.rank);
    int end = first_item_of(starts, count, ranks.rank + 1);
    for (int i = 0; i < batches; i++) cut.edges[i + 1] = end_of_micro_batch(model, starts, cut.edges[i], end);
    return cut;
}
