#include "lora_targets.h"

#include <stdlib.h>
#include <string.h>

#include "../base/fail.h"

static const char ALL[] = "all-linear";
// clang-format off
static const char *const names[] = { // by bit
    "q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "gate_proj", "up_proj", "gate_up_proj", "down_proj",
    "experts.gate_up_proj", "experts.down_proj",
    "in_proj", "in_proj_z", "in_proj_qkv", "in_proj_a", "in_proj_b", "out_proj",
    "per_layer_model_projection", "per_layer_input_gate", "per_layer_projection",
};
// clang-format on
enum { COUNT = sizeof names / sizeof *names };

static LoraTargets target_named(const char *flag, const char *name) {
    for (int bit = 0; bit < COUNT; bit++)
        if (strcmp(names[bit], name) == 0) return 1u << bit;
    fail(EXIT_USAGE, "%s: '%.40s' is not a matrix that the trainer knows. Choose from %s.", flag, name,
         spell_lora_targets((1u << COUNT) - 1));
}

LoraTargets parse_lora_targets(const char *flag, const char *text) {
    if (strcmp(text, ALL) == 0) return 0;
    LoraTargets targets = 0;
    char *copy = format_text("%s", text);
    for (char *rest = copy; rest;) targets |= target_named(flag, strsep(&rest, ","));
    free(copy);
    return targets;
}

char *spell_lora_targets(LoraTargets targets) {
    Text text;
    text_begin(&text);
    if (!targets) fputs(ALL, text.stream);
    for (int bit = 0; bit < COUNT; bit++)
        if (targets >> bit & 1) fprintf(text.stream, targets >> bit > 1 ? "%s," : "%s", names[bit]);
    return text_end(&text);
}

void require_lora_targets(LoraTargets asked, LoraTargets of_model) {
    if (asked & ~of_model)
        fail(EXIT_USAGE, "--lora-targets: this model has no %s. Choose from %s.",
             spell_lora_targets(asked & ~of_model), spell_lora_targets(of_model));
}
