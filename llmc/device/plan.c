#include "plan.h"

#include <stdlib.h>
#include <string.h>

#include "../base/fail.h"
#include "../machine/host_limits.h"
#include "../ranks/ranks.h"
#include "../report/plan_report.h"
#include "../report/report.h"
#include "ways_out.h"

enum { CPU_MICRO_BATCH_TOKENS = 2048 }; // more would gain nothing

// For the runtime's own allocations, code and fragmentation.
static size_t headroom_of(size_t free_bytes) {
    return free_bytes / 16 < (512u << 20) ? free_bytes / 16 : 512u << 20;
}

static void check_slice(const Job *job, BatchRoom batch) {
    int slice = job->options->slice;
    bool merges = slice % batch.B == 0 && slice / batch.B <= job->task.batches_per_step &&
                  (int64_t)slice * batch.T <= MAX_BATCH_TOKENS;
    if (slice != UNSET && !batch.is_packed && batch.B % slice && !merges)
        fail(
            EXIT_USAGE,
            "--slice %d: must divide the %d sequences of a batch (-b), or be whole batches of one step (-d).",
            slice, batch.B);
}

static void check_placement(const Device *device, const Job *job) {
    const Options *options = job->options;
    const struct {
        const char *flag, *moved_to_host;
        int value;
        bool is_for_frozen;
    } pins[] = {{"--offload", "state", options->offload, false},
                {"--host-tables", "tables", options->host_tables, true},
                {"--stream-blocks", "weights", options->stream_blocks, true},
                {"--shard-blocks", NULL, options->shard_blocks, true}};
    for (size_t i = 0; i < sizeof pins / sizeof *pins; i++) {
        if (pins[i].value <= 0) continue;
        if (pins[i].is_for_frozen && !job_has_frozen_weights(job))
            fail(EXIT_USAGE,
                 "%s %d: is for frozen weights, and this run has none. Add --lora 16, or leave it out.",
                 pins[i].flag, pins[i].value);
        if (pins[i].moved_to_host && !device->ops->is_gpu)
            fail(EXIT_USAGE,
                 "%s %d: moves %s from a GPU to the host, but this run is on the CPU. Leave it out.",
                 pins[i].flag, pins[i].value, pins[i].moved_to_host);
    }
}

// A CPU that computes in fp32 still reads such weights twice as fast, and they take half the room.
static bool keeps_frozen_in_bf16(const Device *device, const Job *job) {
    bool may_round = only_runs_model(job->options) && job->options->precision == PRECISION_BF16;
    return !device->ops->is_gpu && device->ops->precision == PRECISION_FP32 && job_has_frozen_weights(job) &&
           (job->is_stored_in_bf16 || may_round);
}

static Request request_of(const Device *device, Job *job) {
    const Options *options = job->options;
    const Objective *objective = job->task.objective;
    BatchRoom batch = objective->batch_room(
        &job->task, job->trains, device->ops->is_gpu ? GPU_MICRO_BATCH_TOKENS : CPU_MICRO_BATCH_TOKENS);
    check_slice(job, batch);
    check_placement(device, job);
    size_t host_bytes = device->is_imaginary ? SIZE_MAX : usable_host_bytes() / (size_t)ranks.local_count;
    Purpose purpose = {batch.T,
                       job->trains,
                       options->sample_every || options->converse,
                       objective->uses_head,
                       only_runs_model(options),
                       keeps_frozen_in_bf16(device, job)};
    return (Request){
        .model = {device->ops, job->config, job->base.lora, purpose, (OptimizerKind)options->optimizer,
                  ranks.rank, ranks.count, job->shards_state, &job->task},
        .B = batch.B,
        .batches = job->trains ? job->task.batches_per_step : 1,
        .is_packed = batch.is_packed,
        .least_slice = max(batch.least_slice, 1),
        .options = options,
        .room = device->free_bytes - headroom_of(device->free_bytes),
        .host_room = host_bytes - 2 * headroom_of(host_bytes), // the runtime's, and loading the model
        .is_integrated = device->is_integrated};
}

static Plan plan_for(const Device *device, const Request *request) {
    Plan plan = make_plan(request);
    plan.device = device->ops;
    plan.B = request->B, plan.T = request->model.purpose.T;
    const Config *c = &request->model.config;
    plan.ranks = request->model.ranks, plan.blocks = c->L;
    if (strchr(c->mlps.letters, '1')) plan.activation = c->activation == ACTIVATION_SILU ? "SiLU" : "GELU";
    plan.free_bytes = device->free_bytes;
    plan.headroom = headroom_of(device->free_bytes);
    plan.host_free_bytes = request->host_room;
    if (plan.fits) return plan;
    find_ways_out(*request, &plan);
    device_blame_others(device, plan.needs.device.used + plan.headroom);
    return plan;
}

int plan_print(const Device *device, Job *job) {
    Request request = request_of(device, job);
    if (job->options->meeting.rank == UNSET) request.model.rank = trainer_fullest_rank(&request.model);
    Plan plan = plan_for(device, &request);
    report_plan(&plan, job->options->json);
    if (!plan.fits) report_nothing_fits(&plan);
    return 0;
}

// ---- Allocating

static bool may_share_weights(const Request *request) {
    return has_frozen_weights(request) && ranks.count > 1;
}

// With sharded weights every pass is a collective, so all ranks must shard the same blocks and take the same
// micro-batches. They follow whichever has the least room. The other choices stay each rank's own.
static Plan agree_with_other_ranks(Request request, Plan own) {
    if (!may_share_weights(&request)) return own;
    double leanest[] = {own.fit.placement.sharded_blocks, -own.fit.slice};
    ranks_max(leanest, 2);
    Options agreed = *request.options;
    agreed.shard_blocks = (int)leanest[0], agreed.slice = (int)-leanest[1];
    bool is_own = agreed.shard_blocks == own.fit.placement.sharded_blocks && agreed.slice == own.fit.slice;
    if (!agreed.shard_blocks || is_own) return own;
    request.options = &agreed;
    Plan plan = make_plan(&request);
    own.fit = plan.fit, own.needs = plan.needs;
    if (own.fits && !plan.fits) report_nothing_fits(&own);
    return own;
}

// What is reported free is not always there. Each try asks for a tenth less, or for the least there is.
static Plan plan_for_less(Request *request, Plan refused) {
    request->room = refused.needs.device.used / 10 * 9;
    Plan leaner = make_plan(request);
    if (leaner.needs.device.used >= refused.needs.device.used) report_allocation_refused(&refused);
    refused.fit = leaner.fit, refused.needs = leaner.needs, refused.fits = leaner.fits;
    return refused;
}

// If one rank is refused, those that might share weights with it start again too.
static Plan allocate(Trainer *trainer, Request *request, Plan own) {
    while (true) {
        Plan plan = agree_with_other_ranks(*request, own);
        bool is_allocated = trainer_allocate(trainer, &request->model, plan.fit);
        double refusals = !is_allocated;
        if (may_share_weights(request)) ranks_sum(&refusals, 1);
        if (refusals == 0) return plan;
        if (is_allocated)
            trainer_free(trainer);
        else
            own = plan_for_less(request, plan);
    }
}

void plan_and_allocate(Trainer *trainer, const Device *device, Job *job) {
    Request request = request_of(device, job);
    Plan plan = plan_for(device, &request);
    if (!plan.fits) report_nothing_fits(&plan);
    plan = allocate(trainer, &request, plan);
    if (plan.needs.device.used != trainer_measure(&request.model, fastest_fit(&request)).device.used)
        report_fit(&plan);
    loader_set_slice(&job->task.train, plan.fit.slice);
    loader_set_slice(&job->task.val, plan.fit.slice);
}
