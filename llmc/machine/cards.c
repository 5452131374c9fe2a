#include "cards.h"

#include <math.h>
#include <string.h>

// clang-format off
const Card cards[] = {
    {"Radeon VII",     "gfx906",  60,  13.8,  1024},
    {"RX 6900 XT",     "gfx1030", 40,  23,    512},
    {"RX 7900 XT",     "gfx1100", 42,  103,   800},
    {"RX 7900 XTX",    "gfx1100", 48,  123,   960},
    {"RX 9070 XT",     "gfx1201", 32,  195,   640},
    {"MI210",          "gfx90a",  104, 181,   1638}, // or half an MI250
    {"Half an MI250X", "gfx90a",  110, 191.5, 1638},
    {"MI300A",         "gfx942",  228, 981,   5300},
    {"MI300X",         "gfx942",  304, 1307,  5300},
    {"A100 80 GB",     "sm_80",   108, 312,   2039},
    {"RTX 4090",       "sm_89",   128, 165,   1008},
    {"H100 SXM",       "sm_90",   132, 989,   3350},
    {0},
};
// clang-format on

const Card *card_of(const GpuInfo *info) {
    for (const Card *card = cards; card->name; card++)
        if (strcmp(card->target, info->target) == 0 && card->compute_units == info->compute_units)
            return card;
    return NULL;
}

double roofline_seconds(const Card *card, double flops, double bytes) {
    return fmax(flops / (1e12 * card->teraflops), bytes / (1e9 * card->gigabytes));
}
