#include "plan.h"

#include <stdlib.h>

#include "../base/fail.h"
#include "../machine/host_limits.h"
#include "../ranks/ranks.h"
#include "../report/plan_report.h"
#include "../report/report.h"

enum { LEAST_HEAD_ROWS = 128 };
enum { CPU_PASS_TOKENS = 2048 };  // more would gain nothing
enum { GPU_PASS_TOKENS = 32768 }; // with fewer, some products cannot fill 304 compute units

// A run to be fitted, and the room for it.
typedef struct {
    Blueprint model;
    int B, batches;         // in a step, on this rank
    const Options *options; // those that are set pin a choice
    size_t room, host_room;
    bool is_integrated;
} Task;

// An integrated GPU's memory is the host's, so moving state between them frees nothing.
static bool can_offload(const Task *task) {
    return task->model.ops->allocate_pinned && !task->is_integrated && task->options->offload == UNSET;
}

// It has no weight gradients to speak of, so its activations are most of its memory. Norms cost it next to
// nothing, and its products are at full speed with few rows.
static bool is_lora_on_cpu(const Task *task) {
    return task->model.lora.rank && !task->model.ops->allocate_pinned;
}

// Each chunk of the head rewrites wte's whole gradient: 3% of a GPU step at 4,096 tokens, and 12% at 1,024.
static int usual_head_rows(const Task *task, int rows) {
    if (is_lora_on_cpu(task)) return 256;
    return task->model.ops->precision == PRECISION_FP32 ? 1024 : rows > 4096 ? 4096 : 2048;
}

static void set_slice(const Task *task, Fit *fit, int slice) {
    int pinned = task->options->head_rows, rows = slice * task->model.T;
    fit->slice = slice;
    fit->head_rows =
        task->model.texts ? 0 : min(rows, pinned != UNSET ? pinned : usual_head_rows(task, rows));
}

// The sequences of a pass, if a step's batches are shared evenly among that many.
static int merged_slice(const Task *task, int passes) {
    return task->B * ((task->batches + passes - 1) / passes);
}

static int fastest_slice(const Task *task) {
    if (task->model.texts)
        return task->options->slice != UNSET ? min(task->options->slice, task->B) : task->B;
    if (task->options->slice != UNSET) return task->options->slice;
    if (!task->model.ops->allocate_pinned) return task->B; // a CPU gains nothing
    int batch_tokens = task->B * task->model.T, least = (GPU_PASS_TOKENS + batch_tokens - 1) / batch_tokens;
    return merged_slice(task, max(task->batches / least, 1));
}

static int next_smaller_slice(const Task *task, int slice) {
    if (task->model.texts) return slice - (slice + 7) / 8;
    if (slice > task->B) {
        int fewer = slice / task->B - 1;
        return merged_slice(task, (task->batches + fewer - 1) / fewer);
    }
    for (slice--; task->B % slice;) slice--;
    return slice;
}

static Offload least_offload(const Options *options) {
    return options->offload == UNSET ? OFFLOAD_NOTHING : (Offload)options->offload;
}

static Fit fastest_fit(const Task *task, Offload offload) {
    const Options *options = task->options;
    Recompute usual = is_lora_on_cpu(task) ? RECOMPUTE_NORMS : RECOMPUTE_ACTIVATION;
    Fit fit = {.recompute = options->recompute != UNSET ? (Recompute)options->recompute : usual,
               .offload = offload};
    set_slice(task, &fit, fastest_slice(task));
    return fit;
}

// Steps to the next fit, which is a little leaner and a little slower. Returns false after the last.
static bool make_leaner(const Task *task, Fit *fit) {
    const Options *options = task->options;
    if (options->slice == UNSET && fit->slice > 1) {
        set_slice(task, fit, next_smaller_slice(task, fit->slice));
    } else if (options->head_rows == UNSET && fit->head_rows > LEAST_HEAD_ROWS) {
        fit->head_rows = (fit->head_rows + 1) / 2;
    } else if (options->recompute == UNSET && fit->recompute < RECOMPUTE_BLOCKS) {
        fit->recompute++;
        set_slice(task, fit,
                  fastest_slice(task)); // what this frees goes back to the first two
    } else if (fit->offload < OFFLOAD_INPUTS && can_offload(task)) {
        *fit = fastest_fit(task, fit->offload + 1); // and what this frees, to all three
    } else {
        return false;
    }
    return true;
}

// The first fit that has room, or else the leanest that the host has room for.
static Plan make_plan(const Task *task) {
    Plan plan = {0};
    Fit fit = fastest_fit(task, least_offload(task->options));
    do {
        Footprint needs = trainer_measure(&task->model, fit);
        bool host_has_room = needs.host_bytes <= task->host_room;
        if (host_has_room || !plan.fit.slice) plan.fit = fit, plan.needs = needs;
        plan.fits = host_has_room && needs.device.used <= task->room;
        if (!host_has_room && !plan.host_bytes_refused) plan.host_bytes_refused = needs.host_bytes;
    } while (!plan.fits && make_leaner(task, &fit));
    return plan;
}

// The largest value of `*size`, a field of the task, that fits. 0 if none does.
static int largest_that_fits(Task *task, int *size) {
    int given = *size, fits = 0, too_large = given;
    while (too_large - fits > 1) {
        *size = fits + (too_large - fits) / 2;
        *(make_plan(task).fits ? &fits : &too_large) = *size;
    }
    *size = given;
    return fits;
}

static const char *largest_gpt2_that_fits(Task task) {
    static const char *const names[] = {"d48", "d36", "d24", "d12", "d6"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        task.model.config = config_from_descriptor(names[i], names[i]);
        if (task.model.T <= task.model.config.max_T && make_plan(&task).fits) return names[i];
    }
    return NULL;
}

// Of those that change what is learned, from the least drastic to the most.
static Economies least_economies_that_fit(const Task *task) {
    static const Economies all[] = {{.adamw8 = true},
                                    {.lora = true},
                                    {.lora = true, .adamw8 = true},
                                    {.lora = true, .nf4 = true},
                                    {.lora = true, .nf4 = true, .adamw8 = true}};
    const Blueprint *given = &task->model;
    for (const Economies *each = all; each < all + sizeof all / sizeof *all && given->trains; each++) {
        Economies added = {each->adamw8 && given->optimizer != OPTIMIZER_ADAMW8,
                           each->lora && !given->lora.rank, each->nf4 && !given->lora.in_nf4};
        Task leaner = *task;
        if (added.adamw8) leaner.model.optimizer = OPTIMIZER_ADAMW8;
        if (added.lora) leaner.model.lora.rank = USUAL_RANK;
        if (added.nf4) leaner.model.lora.in_nf4 = true;
        if (make_plan(&leaner).fits) return added;
    }
    return (Economies){0};
}

static void find_ways_out(Task task, Plan *plan) {
    plan->economies = least_economies_that_fit(&task);
    plan->longest_T = largest_that_fits(&task, &task.model.T);
    plan->most_layers = largest_that_fits(&task, &task.model.config.L);
    plan->largest_gpt2 = config_is_gpt2(&task.model.config) ? largest_gpt2_that_fits(task) : NULL;
    Options unpinned = *task.options;
    unpinned.slice = unpinned.head_rows = unpinned.recompute = unpinned.offload = UNSET;
    task.options = &unpinned;
    plan->fits_unpinned = make_plan(&task).fits;
}

// For the runtime's own allocations, code and fragmentation.
static size_t headroom_of(size_t free_bytes) {
    return free_bytes / 16 < (512u << 20) ? free_bytes / 16 : 512u << 20;
}

// Texts are packed, so a pass is only room for so many of the longest. If it holds all of this rank's, none
// goes forward twice, which matters only in training.
static int sequences_for_texts(const Backend *ops, const Job *job) {
    int T = job->embeds.longest, enough = ops->allocate_pinned ? GPU_PASS_TOKENS : CPU_PASS_TOKENS;
    int64_t tokens = job->embeds.tokens, share = tokens / ranks.count + T;
    if (tokens > share) tokens = share;
    if (tokens > enough && !job->trains) tokens = enough;
    return tokens > MAX_BATCH_TOKENS ? MAX_BATCH_TOKENS / T : (int)((tokens + T - 1) / T);
}

static Task task_for(const Device *device, const Job *job, const Options *options) {
    int slice = options->slice, texts = job->embeds.texts;
    bool merges = slice % job->B == 0 && slice / job->B <= job->batches_per_step &&
                  (int64_t)slice * job->T <= MAX_BATCH_TOKENS;
    if (slice != UNSET && !texts && job->B % slice && !merges)
        fail(
            EXIT_USAGE,
            "--slice %d: must divide the %d sequences of a batch (-b), or be whole batches of one step (-d).",
            slice, job->B);
    if (options->offload > 0 && !device->ops->allocate_pinned)
        fail(EXIT_USAGE,
             "--offload %d: moves state from a GPU to the host, but this run is on the CPU. Leave it out.",
             options->offload);
    size_t host_bytes = device->is_imaginary ? SIZE_MAX : usable_host_bytes() / (size_t)ranks.local_count;
    return (Task){.model = {device->ops, job->config, job->base.lora, texts ? job->embeds.longest : job->T,
                            (OptimizerKind)options->optimizer, job->trains, job->shards_state, texts},
                  .B = texts ? sequences_for_texts(device->ops, job) : job->B,
                  .batches = job->trains ? job->batches_per_step : 1,
                  .options = options,
                  .room = device->free_bytes - headroom_of(device->free_bytes),
                  .host_room =
                      host_bytes - 2 * headroom_of(host_bytes), // the runtime's, and loading the model
                  .is_integrated = device->is_integrated};
}

static Plan plan_for(const Device *device, const Task *task) {
    Plan plan = make_plan(task);
    plan.device = device->ops;
    plan.B = task->B, plan.T = task->model.T;
    plan.activation = (Activation)task->model.config.activation;
    plan.free_bytes = device->free_bytes;
    plan.headroom = headroom_of(device->free_bytes);
    plan.host_free_bytes = task->host_room;
    if (plan.fits) return plan;
    find_ways_out(*task, &plan);
    device_blame_others(device, plan.needs.device.used + plan.headroom);
    return plan;
}

int plan_print(const Device *device, const Job *job, const Options *options) {
    Task task = task_for(device, job, options);
    Plan plan = plan_for(device, &task);
    report_plan(&plan, options->json);
    if (!plan.fits) report_nothing_fits(&plan);
    return 0;
}

void plan_and_allocate(Trainer *trainer, const Device *device, Job *job, const Options *options) {
    Task task = task_for(device, job, options);
    Plan plan = plan_for(device, &task);
    if (!plan.fits) report_nothing_fits(&plan);

    while (!trainer_allocate(trainer, &task.model, plan.fit)) {
        // What is reported free is not always there. Each try asks for a tenth less,
        // or for the least there is.
        Plan refused = plan;
        task.room = refused.needs.device.used / 10 * 9;
        Plan leaner = make_plan(&task);
        if (leaner.needs.device.used >= refused.needs.device.used) report_allocation_refused(&refused);
        plan.fit = leaner.fit, plan.needs = leaner.needs;
    }
    Fit fastest = fastest_fit(&task, least_offload(options));
    if (plan.needs.device.used != trainer_measure(&task.model, fastest).device.used) report_fit(&plan);
    job_slice(job, plan.fit.slice);
}
