#include "plan_report.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../base/fail.h"
#include "../machine/gpu_info.h"
#include "report.h"

static double mib(size_t bytes) { return (double)bytes / (1 << 20); }

static const struct {
    const char *key, *label;
} kinds[MEMORY_KINDS] = {
    {"weight_bytes", "weights"},
    {"gradient_bytes", "gradients"},
    {"optimizer_bytes", "optimizer state"},
    {"kept_bytes", "kept for backward"},
    {"logit_bytes", "logits"},
    {"scratch_bytes", "scratch"},
};

static int kept_blocks(Fit fit) { return fit.recompute == RECOMPUTE_BLOCKS ? fit.kept_blocks : 0; }

// Starts a line with the flag that would make this choice. The caller adds what it means.
static FILE *choice(FILE *out, const char *flag, int value) {
    char words[32];
    snprintf(words, sizeof words, "%s %d", flag, value);
    fprintf(out, "\n  %-20s", words);
    return out;
}

static void print_micro_batch(FILE *out, const Plan *plan) {
    Fit fit = plan->fit;
    choice(out, fit.prompts ? "--prompts" : "--slice", fit.prompts ?: fit.slice);
    if (fit.prompts)
        fprintf(out, "%d prompt%s at a time", fit.prompts, fit.prompts > 1 ? "s" : "");
    else if (!fit.head_rows) // it embeds
        fprintf(out, "%d tokens go through the model at a time", fit.slice * plan->T);
    else if (fit.slice > plan->B)
        fprintf(out, "%d batches are merged into one micro-batch", fit.slice / plan->B);
    else if (fit.slice == plan->B)
        fputs("the whole batch goes through the model at once", out);
    else
        fprintf(out, "a micro-batch takes %d of a batch's %d sequences", fit.slice, plan->B);
    if (fit.head_rows)
        fprintf(choice(out, "--head-chunk", fit.head_rows), "logits are computed for %d tokens at a time",
                fit.head_rows);
}

static void print_recomputation(FILE *out, const Plan *plan) {
    Fit fit = plan->fit;
    char with_norms[32] = "layer norms";
    if (plan->activation) snprintf(with_norms, sizeof with_norms, "%s and layer norms", plan->activation);
    const char *const recomputed[] = {NULL, plan->activation, with_norms, "whole blocks"};
    choice(out, "--recompute", fit.recompute);
    if (recomputed[fit.recompute])
        fprintf(out, "the backward pass recomputes %s, to store fewer activations",
                recomputed[fit.recompute]);
    else
        fputs("nothing is recomputed", out);
    if (kept_blocks(fit))
        fprintf(choice(out, "--keep-blocks", fit.kept_blocks), "only %d of the %d blocks are recomputed",
                plan->blocks - fit.kept_blocks, plan->blocks);
}

static void print_placement(FILE *out, const Plan *plan) {
    static const char *const offloaded[] = {"stays on the device", "is in host memory",
                                            "and the blocks' inputs are in host memory"};
    Placement p = plan->fit.placement;
    fprintf(choice(out, "--offload", plan->fit.offload), "the optimizer state %s",
            offloaded[plan->fit.offload]);
    if (p.host_tables) fputs("the embedding tables are in host memory", choice(out, "--host-tables", 1));
    if (p.sharded_blocks)
        fprintf(choice(out, "--shard-blocks", p.sharded_blocks), "%d of %d blocks are sharded over %d ranks",
                p.sharded_blocks, plan->blocks, plan->ranks);
    if (p.streamed_blocks)
        fprintf(choice(out, "--stream-blocks", p.streamed_blocks),
                "%d of %d %s are streamed from host memory", p.streamed_blocks,
                p.sharded_blocks ?: plan->blocks, p.sharded_blocks ? "shards" : "blocks");
}

// A line for each choice. For free().
static char *describe_fit(const Plan *plan) {
    Text text;
    text_begin(&text);
    print_micro_batch(text.stream, plan);
    print_recomputation(text.stream, plan);
    print_placement(text.stream, plan);
    return text_end(&text);
}

static int count_economies(Economies economies) { return economies.adamw8 + economies.lora + economies.nf4; }

// As flags.
static void print_economies(FILE *out, Economies economies) {
    const char *space = "";
    if (economies.lora) fprintf(out, "%s--lora %d", space, USUAL_RANK), space = " ";
    if (economies.nf4) fprintf(out, "%s--base-bits 4", space), space = " ";
    if (economies.adamw8) fprintf(out, "%s--optimizer adamw8", space);
}

static void print_json(const Plan *plan) {
    const size_t *used = plan->needs.device.used_for;
    printf("{\"fits\":%s,\"device\":\"", plan->fits ? "true" : "false");
    report_text(plan->device->name);
    printf("\",\"precision\":\"%s\",\"total_bytes\":%zu,\"activation_bytes\":%zu,\"host_bytes\":%zu,",
           precision_name(plan->device->precision), plan->needs.device.used,
           used[ACTIVATIONS] + used[LOGITS] + used[SCRATCH], plan->needs.host_bytes);
    for (MemoryKind kind = WEIGHTS; kind < MEMORY_KINDS; kind++)
        printf("\"%s\":%zu,", kinds[kind].key, used[kind]);
    printf("\"tokens_per_pass\":%d,\"offload_inputs\":%s,\"would_fit_with\":\"", plan->fit.slice * plan->T,
           plan->fit.offload == OFFLOAD_INPUTS ? "true" : "false");
    print_economies(stdout, count_economies(plan->economies) ? plan->economies : plan->economies_if_streamed);
    Placement placement = plan->fit.placement;
    printf("\",\"gpus\":%d,\"sharded_blocks\":%d,\"streamed_blocks\":%d,\"host_tables\":%s,", plan->ranks,
           placement.sharded_blocks, placement.streamed_blocks, placement.host_tables ? "true" : "false");
    printf("\"free_bytes\":%zu,\"headroom_bytes\":%zu,\"slice\":%d,\"head_chunk\":%d,\"recompute\":%d,"
           "\"kept_blocks\":%d,\"offload\":%s}\n",
           plan->free_bytes, plan->headroom, plan->fit.slice, plan->fit.head_rows, plan->fit.recompute,
           kept_blocks(plan->fit), plan->fit.offload ? "true" : "false");
}

static void print_row(const char *label, size_t bytes) { printf("  %-26s %10.1f MiB\n", label, mib(bytes)); }

void report_plan(const Plan *plan, bool as_json) {
    if (as_json) {
        print_json(plan);
        return;
    }
    char for_each[48] = "";
    if (plan->ranks > 1) snprintf(for_each, sizeof for_each, ", for each of %d ranks", plan->ranks);
    report_note("Memory on %s, in %s%s:", plan->device->name, precision_name(plan->device->precision),
                for_each);
    for (MemoryKind kind = WEIGHTS; kind < MEMORY_KINDS; kind++)
        print_row(kinds[kind].label, plan->needs.device.used_for[kind]);
    print_row("total", plan->needs.device.used);
    print_row("headroom for the runtime", plan->headroom);
    if (plan->free_bytes != SIZE_MAX) print_row("available", plan->free_bytes);
    if (plan->needs.host_bytes) print_row("pinned in host memory", plan->needs.host_bytes);
    char *fit = describe_fit(plan);
    printf("%s:%s\n",
           plan->fits
               ? "It fits. Training makes these choices by itself, and they do not change what is learned"
               : "It does not fit, even with the choices that save the most memory",
           fit);
    free(fit);
}

void report_fit(const Plan *plan) {
    char *fit = describe_fit(plan);
    report_note("To fit in memory, the trainer made these choices, which do not change what is learned:%s",
                fit);
    free(fit);
}

typedef struct {
    char text[16];
} Short;

// As in 8.0B or 124M.
static Short in_short(double count) {
    int thousands = (count >= 1e6) + (count >= 1e9);
    double amount = count / pow(1000, thousands + 1);
    Short spelled;
    snprintf(spelled.text, sizeof spelled.text, "%.*f%c", amount < 10, amount, "KMB"[thousands]);
    return spelled;
}

// Returns whether any would fit.
static bool advise_economies(FILE *text, const Plan *plan) {
    if (count_economies(plan->economies)) {
        fputs("\n  The smallest change to the training method that fits is: ", text);
        print_economies(text, plan->economies);
    }
    if (memcmp(&plan->economies_if_streamed, &plan->economies, sizeof plan->economies) != 0) {
        fputs("\n  With frozen weights streamed from host memory, which is slower, the smallest change that "
              "fits is: ",
              text);
        print_economies(text, plan->economies_if_streamed);
    }
    bool would_fit = count_economies(plan->economies_if_streamed);
    if (!would_fit && plan->bytes_in_nf4)
        fprintf(text, "\n  Even with --lora %d --base-bits 4 it needs %.0f MiB.", USUAL_RANK,
                ceil(mib(plan->bytes_in_nf4)));
    return would_fit;
}

void report_nothing_fits(const Plan *plan) {
    Text ways;
    text_begin(&ways);
    FILE *text = ways.stream;
    if (plan->host_bytes_refused)
        fprintf(text,
                "\n  Keeping the rest in host memory takes %.0f MiB there, but only %.0f can be spared.",
                ceil(mib(plan->host_bytes_refused)), floor(mib(plan->host_free_bytes)));
    if (plan->fits_unpinned)
        fputs("\n  It fits without --slice, --head-chunk, --recompute, --offload, --host-tables, "
              "--shard-blocks and --stream-blocks, which override the plan's own choices.",
              text);
    if (plan->gpus_that_fit)
        fprintf(text, "\n  It fits %d such GPUs, which share the frozen weights: llmhip train --gpus %d.",
                plan->gpus_that_fit, plan->gpus_that_fit);
    bool can_economize = advise_economies(text, plan);
    if (plan->longest_T) fprintf(text, "\n  The longest context that fits is -t %d.", plan->longest_T);
    if (plan->most_parameters)
        fprintf(text, "\n  With these settings, a model of up to about %s parameters fits. This one has %s.",
                in_short(plan->most_parameters).text, in_short(plan->parameters).text);
    if (plan->largest_gpt2) fprintf(text, "\n  The largest GPT-2 that fits is %s.", plan->largest_gpt2);
    if (!can_economize && !plan->gpus_that_fit && !plan->longest_T && !plan->most_parameters &&
        !plan->largest_gpt2)
        fputs("\n  Free some memory, or choose a much smaller model.", text);
    fail(EXIT_DEVICE,
         "nothing fits: this run needs at least %.0f MiB on %s, which has %.0f MiB free. Of those, %.0f are "
         "kept for the runtime.%s",
         ceil(mib(plan->needs.device.used)), printable(plan->device->name).text, floor(mib(plan->free_bytes)),
         ceil(mib(plan->headroom)), text_end(&ways));
}

void report_allocation_refused(const Plan *plan) {
    fail(EXIT_DEVICE,
         "%s has no room for the %.0f MiB that this run needs at the least, though it reported %.0f MiB "
         "free. Stop other programs that use it, or choose a smaller model.",
         printable(plan->device->name).text, ceil(mib(plan->needs.device.used)),
         floor(mib(plan->free_bytes)));
}
