// Which matrices get adapters. They go by PEFT's usual names, and Python translates a family's own.
#pragma once

#include <stdint.h>

// A bit each. Those that are one matrix here stand in the order of its rows.
enum {
    Q_PROJ = 1 << 0,
    K_PROJ = 1 << 1,
    V_PROJ = 1 << 2,
    QKV_PROJ = 1 << 3,
    O_PROJ = 1 << 4,
    GATE_PROJ = 1 << 5,
    UP_PROJ = 1 << 6,
    GATE_UP_PROJ = 1 << 7,
    DOWN_PROJ = 1 << 8,
    EXPERTS_GATE_UP_PROJ = 1 << 9,
    EXPERTS_DOWN_PROJ = 1 << 10,
    IN_PROJ = 1 << 11,
    IN_PROJ_Z = 1 << 12,
    IN_PROJ_QKV = 1 << 13,
    IN_PROJ_A = 1 << 14,
    IN_PROJ_B = 1 << 15,
    OUT_PROJ = 1 << 16,
    PER_LAYER_MODEL_PROJECTION = 1 << 17,
    PER_LAYER_INPUT_GATE = 1 << 18,
    PER_LAYER_PROJECTION = 1 << 19,
};
typedef uint32_t LoraTargets;

// Both have commas between the names, and all-linear for 0, which stands for all that a model has.
LoraTargets parse_lora_targets(const char *flag, const char *text);
char *spell_lora_targets(LoraTargets targets); // for free()

void require_lora_targets(LoraTargets asked, LoraTargets of_model);
