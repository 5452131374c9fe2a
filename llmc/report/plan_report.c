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

static void print_passes(FILE *out, const Plan *plan) {
    Fit fit = plan->fit;
    bool merges = fit.slice > plan->B;
    if (fit.prompts)
        fprintf(out, "%d prompt%s at a time", fit.prompts, fit.prompts > 1 ? "s" : "");
    else if (!fit.head_rows) // it embeds
        fprintf(out, "%d tokens at a time", fit.slice * plan->T);
    else
        fprintf(out, "%d %s %d sequences at a time, logits for %d tokens at a time",
                merges ? fit.slice / plan->B : fit.slice, merges ? "batches of" : "of", plan->B,
                fit.head_rows);
}

static void print_placement(FILE *out, const Plan *plan) {
    Placement p = plan->fit.placement;
    if (p.host_tables) fputs(", embedding tables in host memory", out);
    if (p.sharded_blocks)
        fprintf(out, ", %d of %d blocks sharded over %d ranks", p.sharded_blocks, plan->blocks, plan->ranks);
    if (p.streamed_blocks)
        fprintf(out, ", %d of %d %s streamed from host memory", p.streamed_blocks,
                p.sharded_blocks ?: plan->blocks, p.sharded_blocks ? "shards" : "blocks");
}

static int kept_blocks(Fit fit) { return fit.recompute == RECOMPUTE_BLOCKS ? fit.kept_blocks : 0; }

static void print_pins(FILE *out, Fit fit) {
    fprintf(out, "--slice %d", fit.slice);
    if (fit.head_rows) fprintf(out, " --head-chunk %d", fit.head_rows);
    fprintf(out, " -r %d", fit.recompute);
    if (kept_blocks(fit)) fprintf(out, " --keep-blocks %d", fit.kept_blocks);
    fprintf(out, " --offload %d", fit.offload);
    if (fit.placement.host_tables) fputs(" --host-tables 1", out);
    if (fit.placement.sharded_blocks) fprintf(out, " --shard-blocks %d", fit.placement.sharded_blocks);
    if (fit.placement.streamed_blocks) fprintf(out, " --stream-blocks %d", fit.placement.streamed_blocks);
}

// For free().
static char *describe_fit(const Plan *plan) {
    char with_norms[32] = "layer norms", blocks[48] = "whole blocks";
    if (kept_blocks(plan->fit))
        snprintf(blocks, sizeof blocks, "%d of %d whole blocks", plan->blocks - plan->fit.kept_blocks,
                 plan->blocks);
    if (plan->activation) snprintf(with_norms, sizeof with_norms, "%s and layer norms", plan->activation);
    const char *const recomputed[] = {"nothing", plan->activation ? plan->activation : "nothing", with_norms,
                                      blocks};
    static const char *const offloaded[] = {"on the device", "in host memory",
                                            "and blocks' inputs in host memory"};
    Text text;
    text_begin(&text);
    print_passes(text.stream, plan);
    fprintf(text.stream, ", recomputing %s, optimizer state %s", recomputed[plan->fit.recompute],
            offloaded[plan->fit.offload]);
    print_placement(text.stream, plan);
    fputs(" (", text.stream);
    print_pins(text.stream, plan->fit);
    fputc(')', text.stream);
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
    if (plan->free_bytes != SIZE_MAX) print_row("free", plan->free_bytes);
    if (plan->needs.host_bytes) print_row("pinned in host memory", plan->needs.host_bytes);
    char *fit = describe_fit(plan);
    printf("%s: %s.\n", plan->fits ? "It fits" : "It does not fit, even at its leanest", fit);
    free(fit);
}

void report_fit(const Plan *plan) {
    char *fit = describe_fit(plan);
    report_note("To fit in memory: %s. What is learned stays the same.", fit);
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
        fputs("\n  The least drastic change to what is learned that fits is: ", text);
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
        fputs("\n  It fits without --slice, --head-chunk, -r, --offload, --host-tables, --shard-blocks and "
              "--stream-blocks, which pin the plan's choices.",
              text);
    if (plan->gpus_that_fit)
        fprintf(text, "\n  It fits %d such GPUs, which share the frozen weights: llmhip train --gpus %d.",
                plan->gpus_that_fit, plan->gpus_that_fit);
    bool can_economize = advise_economies(text, plan);
    if (plan->longest_T) fprintf(text, "\n  The longest context that fits is -t %d.", plan->longest_T);
    if (plan->most_parameters)
        fprintf(text, "\n  With these settings, a model of up to about %s parameters fits. This one has %s.",
                in_short(plan->most_parameters).text, in_short(plan->parameters).text);
    if (plan->largest_gpt2) fprintf(text, "\n  The largest GPT-2 that fits is -e %s.", plan->largest_gpt2);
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
         "%s has no room for the %.0f MiB that this run needs at its leanest, though it reported %.0f MiB "
         "free. Stop other programs that use it, or choose a smaller model.",
         printable(plan->device->name).text, ceil(mib(plan->needs.device.used)),
         floor(mib(plan->free_bytes)));
}
