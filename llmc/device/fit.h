// The search for the fastest way to fit a run into the room that it has.
#pragma once

#include "../job/job.h"

enum { GPU_MICRO_BATCH_TOKENS = 32768 }; // with fewer, some GEMMs cannot fill 304 compute units

// A run to be fitted, and the room for it.
typedef struct {
    Blueprint model;
    int B, batches;         // in a step, on this rank
    const Options *options; // those that are set pin a choice
    size_t room, host_room;
    bool is_packed, is_integrated;
    int least_slice;
} Request;

static inline bool has_frozen_weights(const Request *request) {
    return request->model.lora.rank || request->model.purpose.is_read_only;
}

Fit fastest_fit(const Request *request);

// The first fit that has room, or else the leanest that the host has room for.
Plan make_plan(const Request *request);
