#include "ways_out.h"

// The largest value of `*size`, a field of the request, that fits. 0 if none does.
static int largest_that_fits(Request *request, int *size) {
    int given = *size, fits = 0, too_large = given;
    while (too_large - fits > 1) {
        *size = fits + (too_large - fits) / 2;
        *(make_plan(request).fits ? &fits : &too_large) = *size;
    }
    *size = given;
    return fits;
}

static const char *largest_gpt2_that_fits(Request request) {
    static const char *const names[] = {"d48", "d36", "d24", "d12", "d6"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        request.model.config = config_from_descriptor(names[i], names[i]);
        if (request.model.purpose.T <= request.model.config.max_T && make_plan(&request).fits)
            return names[i];
    }
    return NULL;
}

// Of those that change what is learned, from the least drastic to the most.
static Economies least_economies_that_fit(const Request *request) {
    static const Economies all[] = {{.adamw8 = true},
                                    {.lora = true},
                                    {.lora = true, .adamw8 = true},
                                    {.lora = true, .nf4 = true},
                                    {.lora = true, .nf4 = true, .adamw8 = true}};
    const Blueprint *given = &request->model;
    for (const Economies *each = all; each < all + sizeof all / sizeof *all && given->purpose.trains;
         each++) {
        Economies added = {each->adamw8 && given->optimizer != OPTIMIZER_ADAMW8,
                           each->lora && !given->lora.rank, each->nf4 && !given->lora.in_nf4};
        Request leaner = *request;
        if (added.adamw8) leaner.model.optimizer = OPTIMIZER_ADAMW8;
        if (added.lora) leaner.model.lora.rank = USUAL_RANK;
        if (added.nf4) leaner.model.lora.in_nf4 = true;
        if (make_plan(&leaner).fits) return added;
    }
    return (Economies){0};
}

static double parameters_with(Config config, int layers) {
    config.L = layers;
    Tensors tensors = tensors_of(&config, (Lora){0});
    size_t count = count_parameters(&tensors);
    tensors_free(&tensors);
    return (double)count;
}

// Each has its own share of the host's memory.
static int fewest_gpus_that_fit(Request request) {
    enum { MOST_IN_MACHINE = 8 };
    if (!request.model.lora.rank || !request.model.ops->is_gpu || !request.model.purpose.trains) return 0;
    for (int *gpus = &request.model.ranks; *gpus < MOST_IN_MACHINE;) {
        request.host_room -= request.host_room / (size_t)++*gpus;
        if (make_plan(&request).fits) return *gpus;
    }
    return 0;
}

static Economies least_economies_without_streaming(Request request) {
    Options options = *request.options;
    options.stream_blocks = max(options.stream_blocks, 0);
    request.options = &options;
    return least_economies_that_fit(&request);
}

void find_ways_out(Request request, Plan *plan) {
    plan->economies = least_economies_without_streaming(request);
    plan->economies_if_streamed = least_economies_that_fit(&request);
    plan->gpus_that_fit = fewest_gpus_that_fit(request);
    if (request.model.purpose.trains && !request.model.lora.in_nf4) {
        Request in_nf4 = request;
        in_nf4.model.lora.rank = USUAL_RANK, in_nf4.model.lora.in_nf4 = true;
        size_t bytes = make_plan(&in_nf4).needs.device.used;
        if (bytes > request.room) plan->bytes_in_nf4 = bytes;
    }
    plan->longest_T = largest_that_fits(&request, &request.model.purpose.T);
    int layers = largest_that_fits(&request, &request.model.config.L);
    plan->most_parameters = layers ? parameters_with(request.model.config, layers) : 0;
    plan->parameters = parameters_with(request.model.config, request.model.config.L);
    plan->largest_gpt2 = config_is_gpt2(&request.model.config) ? largest_gpt2_that_fits(request) : NULL;
    Options unpinned = *request.options;
    unpinned.slice = unpinned.head_rows = unpinned.recompute = unpinned.offload = UNSET;
    unpinned.kept_blocks = unpinned.shard_blocks = unpinned.stream_blocks = unpinned.host_tables = UNSET;
    request.options = &unpinned;
    plan->fits_unpinned = make_plan(&request).fits;
}
