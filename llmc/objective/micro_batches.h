// Shares items of many lengths among the ranks by their tokens, and cuts each rank's into micro-batches.
#pragma once

#include "../model/model.h"

// Micro-batch i takes the items from edges[i] up to edges[i + 1].
typedef struct {
    int *edges, count; // the first is for free()
} Cut;

// This rank's. `starts` has count + 1 token offsets, and each item must fit in a micro-batch.
Cut cut_into_micro_batches(const Model *model, const int64_t *starts, int count);
