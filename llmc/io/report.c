#include "report.h"

#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

#include "../fail.h"
#include "../precision.h"
#include "../zscore.h"

static bool as_json, notes_muted;
static FILE *log_file;
static RunSummary run;
static ZScoreWindow losses, norms;
static double smoothed_rate, seconds_after_first_step;

void report_configure(bool json, bool plan) {
    notes_muted = json && plan;
    as_json = json;
    setvbuf(stdout, NULL, _IOLBF, 0);
    setlocale(LC_CTYPE, "C.UTF-8");
}

void report_log_to(const char *path) {
    log_file = fopen(path, "w");
    if (!log_file) fail(EXIT_BAD_INPUT, "%s: %s. Choose another folder with -o.", path, strerror(errno));
    setvbuf(log_file, NULL, _IOLBF, 0);
}

// Leaves out control codes and broken UTF-8: a model can emit any bytes, and a terminal would obey them.
void report_text(const char *text) {
    for (const char *end = text + strlen(text); text < end;) {
        wchar_t c;
        int length = (int)mbrtowc(&c, text, (size_t)(end - text), &(mbstate_t){0});
        bool is_layout = length == 1 && (c == '\n' || c == '\t');
        if (as_json && (is_layout || *text == '"' || *text == '\\'))
            printf("\\u%04x", *text);
        else if (is_layout || (length > 0 && iswprint((wint_t)c)))
            printf("%.*s", length, text);
        text += length > 0 ? length : 1;
    }
}

static void print_event(const char *event, const char *key, const char *before, const char *text) {
    if (as_json)
        printf("{\"event\":\"%s\",\"%s\":\"", event, key);
    else
        fputs(before, stdout);
    report_text(text);
    puts(as_json ? "\"}" : "");
}

void report_note(const char *format, ...) {
    if (notes_muted) return;
    char text[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    print_event("note", "text", "", text);
}

void report_sample(const char *text, const int32_t *tokens, int count, double seconds) {
    if (as_json) {
        printf("{\"event\":\"sample\",\"ms\":%.3f,\"tokens\":[", 1e3 * seconds);
        for (int i = 0; i < count; i++) printf("%s%d", i ? "," : "", tokens[i]);
    }
    fputs(as_json ? "],\"text\":\"" : "generating:\n---\n", stdout);
    report_text(text);
    puts(as_json ? "\"}" : "\n---");
}

void report_saved(const char *path) { print_event("saved", "path", "saved ", path); }

void report_start(const RunSummary *summary) {
    run = *summary;
    const Config *c = &run.config;
    const char *precision = precision_name(run.backend->precision);
    size_t parameters = model_parameter_count(c);
    fputs(as_json ? "{\"event\":\"start\",\"device\":\"" : "device: ", stdout);
    report_text(run.backend->name);
    if (as_json) printf("\",\"total_bytes\":%zu,\"host_bytes\":%zu", run.memory_bytes, run.host_bytes);
    printf(as_json
               ? ",\"precision\":\"%s\",\"memory_mib\":%.0f,\"parameters\":%zu,\"layers\":%d,\"channels\":%d,"
                 "\"heads\":%d,\"vocab\":%d,\"context\":%d,\"steps\":%d,\"tokens_per_step\":%d,"
                 "\"batch_size\":%d,\"seq_len\":%d}\n"
               : ", %s, using %.0f MiB\n"
                 "model:  %zu parameters (%d layers, %d channels, %d heads, vocabulary %d, context %d)\n"
                 "run:    %d steps of %d tokens, in batches of %d x %d\n",
           precision, ceil((double)run.memory_bytes / (1 << 20)), parameters, c->L, c->C, c->NH, c->V,
           c->max_T, run.steps, run.tokens_per_step, run.B, run.T);
}

// llm.c's formula, and its -100 for a device whose peak is unknown.
static double percent_of_peak(double tokens_per_second) {
    if (run.backend->peak_flops == 0) return -100;
    double weights = (double)model_parameter_count(&run.config);
    double flops_per_token = 6 * weights + 6.0 * run.config.L * run.config.C * run.T;
    return 100 * flops_per_token * tokens_per_second / run.backend->peak_flops;
}

void report_step(int step, double loss, double norm, double learning_rate, double seconds) {
    double rate = run.tokens_per_step / seconds, shown_rate = rate;
    if (step > 0) { // the first step pays for warming up
        seconds_after_first_step += seconds;
        smoothed_rate = 0.95 * smoothed_rate + 0.05 * rate;
        shown_rate = smoothed_rate / (1 - pow(0.95, step));
    }
    if (as_json)
        printf("{\"event\":\"step\",\"step\":%d,\"steps\":%d,\"loss\":%.9g,\"norm\":%.9g,\"lr\":%.9g,\"ms\":%"
               ".3f,"
               "\"tokens_per_second\":%.1f}\n",
               step + 1, run.steps, loss, norm, learning_rate, 1e3 * seconds, rate);
    else
        printf(
            "step %4d/%d | loss %7.6f (%+.2fz)| norm %6.4f (%+.2fz)| lr %.2e | %.2f ms | %.1f%% bf16 MFU | "
            "%.0f tok/s\n",
            step + 1, run.steps, loss, zscore_add(&losses, loss), norm, zscore_add(&norms, norm),
            learning_rate, 1e3 * seconds, percent_of_peak(rate), shown_rate);
    if (log_file) fprintf(log_file, "s:%d trl:%.4f lr:%.6f norm:%.2f\n", step, loss, learning_rate, norm);
}

void report_validation(int step, double loss) {
    if (as_json)
        printf("{\"event\":\"val\",\"step\":%d,\"loss\":%.9g}\n", step, loss);
    else
        printf("val loss %f\n", loss);
    if (log_file) fprintf(log_file, "s:%d tel:%.4f\n", step, loss);
}

void report_profile(const ProfileRow *rows, int count, int steps) {
    double total = 0;
    for (int i = 0; i < count; i++) total += rows[i].seconds;
    if (!as_json)
        printf("\n%-23s %-17s %6s %9s %6s %9s %8s\n", "per step", "N x C x OC", "calls", "ms", "%", "GFLOP/s",
               "GB/s");
    for (const ProfileRow *row = rows; row < rows + count; row++) {
        double seconds = fmax(row->seconds, 1e-9);
        printf(as_json
                   ? "{\"event\":\"profile\",\"operation\":\"%s\",\"shape\":\"%s\",\"calls\":%d,\"ms\":%.6g,"
                     "\"percent\":%.6g,\"gflops\":%.6g,\"gbytes_per_second\":%.6g}\n"
                   : "%-23s %-17s %6d %9.3f %6.1f %9.1f %8.1f\n",
               row->operation, row->shape, row->calls / steps, 1e3 * seconds / steps,
               100 * seconds / fmax(total, 1e-9), 1e-9 * row->flops / seconds, 1e-9 * row->bytes / seconds);
    }
}

void report_end(void) {
    double average_ms = run.steps > 1 ? 1e3 * seconds_after_first_step / (run.steps - 1) : 0;
    printf(as_json ? "{\"event\":\"end\",\"average_ms\":%f}\n" : "total average iteration time: %f ms\n",
           average_ms);
    if (log_file) fclose(log_file);
}
