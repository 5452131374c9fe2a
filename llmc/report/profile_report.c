#include "profile_report.h"

#include <math.h>
#include <string.h>

#include "report.h"

static void print_text(const char *key, const char *text) {
    fprintf(report_stream(), ",\"%s\":\"", key);
    report_text(text);
    fputc('"', report_stream());
}

void report_card(const ActiveGpu *gpu, const Card *card) {
    if (!reports_json()) return;
    fprintf(report_stream(), "{\"event\":\"card\",\"multiprocessors\":%d,\"total_mib\":%zu",
            gpu->info.compute_units, gpu->info.memory_bytes >> 20);
    print_text("target", gpu->info.target);
    print_text("runtime", gpu->runtime.version);
    print_text("compiler", gpu->runtime.compiler);
    print_text("roofline", card ? card->name : "");
    fputs("}\n", report_stream());
}

void report_profile(const ProfileRow *rows, int count, int steps, const Card *card) {
    bool as_json = reports_json();
    FILE *out = report_stream();
    double total = 0;
    for (int i = 0; i < count; i++) total += rows[i].seconds;
    if (!as_json)
        fprintf(out, "\n%-23s %-17s %6s %9s %6s %9s %8s%s\n", "per step", "N x C x OC", "calls", "ms", "%",
                "GFLOP/s", "GB/s", card ? "  of roofline" : "");
    for (const ProfileRow *row = rows; row < rows + count; row++) {
        double seconds = fmax(row->seconds, 1e-9);
        fprintf(out,
                as_json
                    ? "{\"event\":\"profile\",\"operation\":\"%s\",\"shape\":\"%s\",\"calls\":%d,\"ms\":%.6g,"
                      "\"percent\":%.6g,\"gflops\":%.6g,\"gbytes_per_second\":%.6g"
                    : "%-23s %-17s %6d %9.3f %6.1f %9.1f %8.1f",
                row->operation, row->shape, row->calls / steps, 1e3 * seconds / steps,
                100 * seconds / fmax(total, 1e-9), 1e-9 * row->flops / seconds, 1e-9 * row->bytes / seconds);
        if (card)
            fprintf(out, as_json ? ",\"percent_of_roofline\":%.6g" : " %11.0f%%",
                    100 * roofline_seconds(card, row->flops, row->bytes) / seconds);
        fputs(as_json ? "}\n" : "\n", out);
    }
}

enum { GEMMS, ATTENTION, OTHERS, GROUPS };

static int group_of(const ProfileRow *row) {
    return *row->shape ? GEMMS : strstr(row->operation, "attention") ? ATTENTION : OTHERS;
}

void report_rooflines(const ProfileRow *rows, int count, int64_t tokens) {
    bool as_json = reports_json();
    FILE *out = report_stream();
    if (!as_json)
        fprintf(out,
                "An estimate, in ms a step, with every operation at the card's peak. No real run will reach "
                "it.\n%-15s %10s %10s %10s %12s\n",
                "card", "GEMMs", "attention", "the rest", "tokens/s");
    for (const Card *card = cards; card->name; card++) {
        double ms[GROUPS] = {0};
        for (const ProfileRow *row = rows; row < rows + count; row++)
            ms[group_of(row)] += 1e3 * roofline_seconds(card, row->flops, row->bytes);
        fprintf(out,
                as_json ? "{\"event\":\"roofline\",\"card\":\"%s\",\"products_ms\":%.6g,\"attention_ms\":%."
                          "6g,\"other_ms\":%.6g,\"tokens_per_second\":%.0f}\n"
                        : "%-15s %10.1f %10.1f %10.1f %12.0f\n",
                card->name, ms[GEMMS], ms[ATTENTION], ms[OTHERS],
                1e3 * (double)tokens / (ms[GEMMS] + ms[ATTENTION] + ms[OTHERS]));
    }
}
