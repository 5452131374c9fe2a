#include "fit.h"

enum { LEAST_HEAD_ROWS = 128, FULL_MICRO_BATCH_TOKENS = 2048 };
// A block "travels" if its weights are sharded or streamed. Then a smaller micro-batch would be done before
// the next block had arrived, so the head's chunk shrinks instead.
enum { TRAVELLING_MICRO_BATCH_TOKENS = 8192, TRAVELLING_HEAD_ROWS = 512 };

// ---- Where a search starts

// It has no weight gradients to speak of, so its activations are most of its memory. Norms cost it next to
// nothing, and its GEMMs are at full speed with few rows.
static bool is_lora_on_cpu(const Request *request) {
    return request->model.lora.rank && !request->model.ops->is_gpu;
}

// Each chunk of the head rewrites wte's whole gradient: 3% of a GPU step at 4,096 tokens, and 12% at 1,024.
static int usual_head_rows(const Request *request, int rows) {
    if (is_lora_on_cpu(request)) return 256;
    const Backend *ops = request->model.ops;
    return !ops->is_gpu || ops->precision == PRECISION_FP32 ? 1024 : rows > 4096 ? 4096 : 2048;
}

static void set_slice(const Request *request, Fit *fit, int slice) {
    int pinned = request->options->head_rows, rows = slice * request->model.purpose.T;
    fit->slice = slice;
    fit->head_rows = !request->model.purpose.uses_head
                         ? 0
                         : min(rows, pinned != UNSET ? pinned : usual_head_rows(request, rows));
}

// The sequences of a micro-batch, if a step's batches are shared evenly among that many.
static int merged_slice(const Request *request, int micro_batches) {
    return request->B * ((request->batches + micro_batches - 1) / micro_batches);
}

static int fastest_slice(const Request *request) {
    if (request->options->balance) return request->B; // that loss is over a whole batch
    if (request->is_packed)
        return request->options->slice != UNSET
                   ? min(max(request->options->slice, request->least_slice), request->B)
                   : request->B;
    if (request->options->slice != UNSET) return request->options->slice;
    if (!request->model.ops->is_gpu) return request->B; // a CPU gains nothing
    int batch_tokens = request->B * request->model.purpose.T,
        least = (GPU_MICRO_BATCH_TOKENS + batch_tokens - 1) / batch_tokens;
    return merged_slice(request, max(request->batches / least, 1));
}

static Fit fastest_with(const Request *request, Offload offload, Placement placement) {
    const Options *options = request->options;
    Recompute usual = is_lora_on_cpu(request) ? RECOMPUTE_NORMS : RECOMPUTE_ACTIVATION;
    Fit fit = {.recompute = options->recompute != UNSET ? (Recompute)options->recompute : usual,
               .kept_blocks = min(max(options->kept_blocks, 0), request->model.config.L - 1),
               .offload = offload,
               .placement = placement,
               .prompts = min(options->prompts, request->model.purpose.T)}; // a pass has a row for each
    set_slice(request, &fit, fastest_slice(request));
    return fit;
}

Fit fastest_fit(const Request *request) {
    const Options *options = request->options;
    int L = request->model.config.L;
    Placement pinned = {.sharded_blocks =
                            request->model.ranks > 1 ? min(max(options->shard_blocks, 0), L) : 0,
                        .streamed_blocks = min(max(options->stream_blocks, 0), L),
                        .host_tables = options->host_tables == 1};
    return fastest_with(request, (Offload)max(options->offload, OFFLOAD_NOTHING), pinned);
}

// ---- Leaner fits, with every block's weights in one place

// An integrated GPU's memory is the host's, so moving anything between them frees nothing.
static bool can_use_host(const Request *request) {
    return request->model.ops->is_gpu && !request->is_integrated &&
           request->options->offload != OFFLOAD_NOTHING;
}

static bool can_offload(const Request *request) {
    return can_use_host(request) && request->model.purpose.trains && request->options->offload == UNSET;
}

// Whether there are frozen tables to leave in host memory, and room for them there.
static bool can_move_tables(const Request *request, Fit fit) {
    if (fit.placement.host_tables || request->options->host_tables != UNSET || !can_use_host(request))
        return false;
    size_t before = trainer_measure(&request->model, fit).host_bytes;
    fit.placement.host_tables = true;
    size_t after = trainer_measure(&request->model, fit).host_bytes;
    return before < after && after <= request->host_room;
}

static Fit with_host_tables(const Request *request, Fit fit) {
    fit.placement.host_tables = true;
    return fastest_with(request, fit.offload, fit.placement);
}

static bool can_slice(const Request *request, Fit fit) {
    return request->options->slice == UNSET && fit.slice > request->least_slice && !request->options->balance;
}

static int next_smaller_slice(const Request *request, int slice) {
    if (request->is_packed) return slice - (slice + 7) / 8;
    if (slice > request->B) {
        int fewer = slice / request->B - 1;
        return merged_slice(request, (request->batches + fewer - 1) / fewer);
    }
    for (slice--; request->B % slice;) slice--;
    return slice;
}

// Steps to the next fit, which is a little leaner and a little slower. Returns false after the last. What the
// later steps free goes back to the earlier ones.
static bool make_leaner(const Request *request, Fit *fit) {
    const Options *options = request->options;
    // With no backward pass, recomputing would only cost generation its cache.
    bool can_recompute =
        request->model.purpose.trains && options->recompute == UNSET && fit->recompute < RECOMPUTE_BLOCKS;
    bool can_offload_more = fit->offload < OFFLOAD_INPUTS && can_offload(request);
    // Layers' own tables can be half of a model. The embedding alone is worth too little to go early.
    bool tables_are_next = request->model.config.layer_input || !(can_recompute || can_offload_more);
    if (can_slice(request, *fit)) {
        set_slice(request, fit, next_smaller_slice(request, fit->slice));
    } else if (options->head_rows == UNSET && fit->head_rows > LEAST_HEAD_ROWS) {
        fit->head_rows = (fit->head_rows + 1) / 2;
    } else if (fit->prompts > 1) {
        fit->prompts -= (fit->prompts + 7) / 8;
    } else if (tables_are_next && can_move_tables(request, *fit)) {
        *fit = with_host_tables(request, *fit);
    } else if (can_recompute) {
        fit->recompute++;
        set_slice(request, fit, fastest_slice(request));
    } else if (can_offload_more) {
        *fit = fastest_with(request, fit->offload + 1, fit->placement);
    } else {
        return false;
    }
    return true;
}

// ---- Blocks that travel

// Ranks that share the weights must all take part in every pass, but only one of them holds a conversation.
static bool can_shard(const Request *request) {
    return has_frozen_weights(request) && request->model.ranks > 1 &&
           request->options->shard_blocks == UNSET && !request->options->converse;
}

static bool can_stream(const Request *request) {
    return has_frozen_weights(request) && can_use_host(request) && request->options->stream_blocks == UNSET;
}

// The first L moves each shard a block, and the next L each put one in host memory, as far as those may be.
static Fit after_moves(const Request *request, Fit fit, int moves) {
    int L = request->model.config.L;
    Placement *p = &fit.placement;
    if (can_shard(request)) p->sharded_blocks = max(min(moves, L), p->streamed_blocks);
    if (can_stream(request)) p->streamed_blocks = min(max(moves - L, 0), p->sharded_blocks ?: L);
    return fit;
}

// With the fewest moves that give the device room, or with all of them.
static Fit with_enough_moves(const Request *request, Fit fit) {
    int too_few = 0, enough = 2 * request->model.config.L;
    while (enough - too_few > 1) {
        int moves = (too_few + enough) / 2;
        size_t used = trainer_measure(&request->model, after_moves(request, fit, moves)).device.used;
        *(used <= request->room ? &enough : &too_few) = moves;
    }
    return after_moves(request, fit, enough);
}

// Each block that travels crosses a bus in every pass, so all else is lean first, but for the micro-batch.
static Fit first_travelling_fit(const Request *request, Fit leanest) {
    Fit fit = fastest_with(request, leanest.offload, leanest.placement);
    fit.recompute = leanest.recompute;
    while (can_slice(request, fit) && fit.slice * request->model.purpose.T > TRAVELLING_MICRO_BATCH_TOKENS)
        set_slice(request, &fit, next_smaller_slice(request, fit.slice));
    if (request->options->head_rows == UNSET) fit.head_rows = min(fit.head_rows, TRAVELLING_HEAD_ROWS);
    return fit;
}

// ---- The search

// Returns whether it fits. The plan keeps it unless the host has no room for it.
static bool try_fit(const Request *request, Fit fit, Plan *plan) {
    Footprint needs = trainer_measure(&request->model, fit);
    bool has_room = needs.device.used <= request->room,
         host_has_room = needs.host_bytes <= request->host_room;
    if (host_has_room || !plan->fit.slice) plan->fit = fit, plan->needs = needs;
    if (has_room && !host_has_room &&
        (!plan->host_bytes_refused || needs.host_bytes < plan->host_bytes_refused))
        plan->host_bytes_refused = needs.host_bytes;
    return plan->fits = has_room && host_has_room;
}

// Recomputing a block costs far more than a smaller micro-batch does, as long as that still fills a card. So
// the room that is left, and what a smaller one frees, goes to blocks that keep their activations.
static void keep_what_blocks_fit(const Request *request, Plan *plan) {
    const Options *options = request->options;
    Fit fit = plan->fit;
    if (fit.recompute != RECOMPUTE_BLOCKS || options->recompute != UNSET || options->kept_blocks != UNSET)
        return;
    while (can_slice(request, fit) &&
           next_smaller_slice(request, fit.slice) * request->model.purpose.T >= FULL_MICRO_BATCH_TOKENS)
        fit.slice = next_smaller_slice(request, fit.slice);
    fit.head_rows = min(fit.head_rows, fit.slice * request->model.purpose.T);
    for (int fits = 0, too_many = request->model.config.L; too_many - fits > 1;) {
        Plan tried = *plan;
        fit.kept_blocks = (fits + too_many) / 2;
        if (try_fit(request, fit, &tried))
            *plan = tried, fits = fit.kept_blocks;
        else
            too_many = fit.kept_blocks;
    }
}

Plan make_plan(const Request *request) {
    Plan plan = {0};
    Fit fit = fastest_fit(request);
    while (!try_fit(request, fit, &plan) && make_leaner(request, &fit)) {
    }
    if (plan.fits && request->model.purpose.trains) keep_what_blocks_fit(request, &plan);
    if (plan.fits || !(can_shard(request) || can_stream(request))) return plan;
    fit = first_travelling_fit(request, plan.fit);
    while (!try_fit(request, with_enough_moves(request, fit), &plan) && make_leaner(request, &fit)) {
    }
    return plan;
}
