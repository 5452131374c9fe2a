#include "report.h"

#include <errno.h>
#include <fcntl.h>
#include <locale.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>
#include <wctype.h>

#include "../base/fail.h"
#include "../base/paths.h"
#include "../model/precision.h"

static bool as_json, notes_muted, is_brief;
static FILE *out, *log_file;
static char *log_path;
static RunSummary run;
static int steps_taken;
static double smoothed_rate, seconds_of_first_step, seconds_after_first_step;

void report_configure(bool json, bool plan) {
    notes_muted = json && plan;
    as_json = json;
    out = stdout;
    setvbuf(stdout, NULL, _IOLBF, 0);
    setlocale(LC_CTYPE, "C.UTF-8");
}

void report_briefly(void) { is_brief = true; }

// RCCL writes its log to standard output, where it would be lost, or break the JSON.
void report_as_rank(int rank) {
    int descriptor = rank == 0 ? dup(STDOUT_FILENO) : open("/dev/null", O_WRONLY);
    if (descriptor < 0 || !(out = fdopen(descriptor, "w")))
        fail(EXIT_BAD_INPUT, "standard output: %s.", strerror(errno));
    setvbuf(out, NULL, _IOLBF, 0);
    dup2(STDERR_FILENO, STDOUT_FILENO);
}

bool reports_json(void) { return as_json; }
FILE *report_stream(void) { return out; }

static void end_line(const char *text) { fprintf(out, "%s\n", text); }

void report_log_to(int descriptor, const char *path) {
    log_path = format_text("%s", path);
    log_file = fdopen(descriptor, "a");
    if (!log_file) fail_to_write(path, errno);
}

// A full disk does not stop the run here, as there may be room again by its next checkpoint.
__attribute__((format(printf, 1, 2))) static void log_line(const char *format, ...) {
    if (!log_file) return;
    bool has_failed_before = ferror(log_file);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(log_file, format, arguments);
    va_end(arguments);
    if (fflush(log_file) != 0 && !has_failed_before) warn_of_write(log_path, errno);
}

// Leaves out control codes and broken UTF-8: a model can emit any bytes, and a terminal would obey them.
void report_text(const char *text) {
    for (const char *end = text + strlen(text); text < end;) {
        wchar_t c;
        int length = (int)mbrtowc(&c, text, (size_t)(end - text), &(mbstate_t){0});
        bool is_layout = length == 1 && (c == '\n' || c == '\t');
        if (as_json && (is_layout || *text == '"' || *text == '\\'))
            fprintf(out, "\\u%04x", *text);
        else if (is_layout || (length > 0 && iswprint((wint_t)c)))
            fprintf(out, "%.*s", length, text);
        text += length > 0 ? length : 1;
    }
}

static void print_event(const char *event, const char *key, const char *before, const char *text) {
    if (as_json)
        fprintf(out, "{\"event\":\"%s\",\"%s\":\"", event, key);
    else
        fputs(before, out);
    report_text(text);
    end_line(as_json ? "\"}" : "");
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
        fprintf(out, "{\"event\":\"sample\",\"ms\":%.3f,\"tokens\":[", 1e3 * seconds);
        for (int i = 0; i < count; i++) fprintf(out, "%s%d", i ? "," : "", tokens[i]);
    }
    fputs(as_json ? "],\"text\":\"" : "generating:\n---\n", out);
    report_text(text);
    end_line(as_json ? "\"}" : "\n---");
}

void report_embedding(const float *values, int count) {
    fputs("{\"event\":\"embedding\",\"values\":[", out);
    for (int i = 0; i < count; i++) fprintf(out, "%s%.9g", i ? "," : "", values[i]);
    end_line("]}");
}

void report_saved(const char *path) {
    char *now = path_now(path);
    print_event("saved", "path", "saved ", now);
    free(now);
}

void report_best(const char *path, int step, double loss) {
    if (!as_json) return; // it would come after most validations
    fprintf(out, "{\"event\":\"best\",\"step\":%d,\"loss\":%.9g,\"path\":\"", step, loss);
    char *now = path_now(path);
    report_text(now);
    free(now);
    end_line("\"}");
}

void report_stopped(int step, const char *how) {
    if (as_json)
        fprintf(out, "{\"event\":\"stopped\",\"step\":%d}\n", step);
    else
        fprintf(out, "Stopped after step %d. To continue, run the same command %s.\n", step, how);
}

void report_token(int token) {
    if (as_json) fprintf(out, "{\"event\":\"token\",\"token\":%d}\n", token);
}

void report_start(const RunSummary *summary) {
    run = *summary;
    const Config *c = &run.config;
    const char *precision = precision_name(run.backend->precision);
    size_t parameters = run.parameters;
    fputs(as_json ? "{\"event\":\"start\",\"device\":\"" : "device: ", out);
    report_text(run.backend->name);
    if (as_json)
        fprintf(out,
                "\",\"ranks\":%d,\"first_step\":%d,\"total_bytes\":%zu,\"host_bytes\":%zu,\"trained_"
                "parameters\":%zu",
                run.ranks, run.first_step, run.memory_bytes, run.host_bytes, run.trained);
    else if (run.ranks > 1)
        fprintf(out, " on each of %d ranks", run.ranks);
    if (as_json && run.task) fprintf(out, ",\"task\":\"%s\"", run.task);
    fprintf(
        out,
        as_json
            ? ",\"precision\":\"%s\",\"memory_mib\":%.0f,\"parameters\":%zu,\"layers\":%d,\"channels\":%d,"
              "\"heads\":%d,\"vocab\":%d,\"context\":%d"
            : ", %s, using %.0f MiB\n"
              "model:  %zu parameters (%d layers, %d channels, %d heads, vocabulary %d, context %d)\n",
        precision, ceil((double)run.memory_bytes / (1 << 20)), parameters, c->L, c->C, c->NH, c->V, c->max_T);
    const char *steps = run.steps == 1 ? "step" : "steps";
    long long tokens = run.tokens_per_step;
    if (as_json)
        fprintf(out, ",\"steps\":%d,\"tokens_per_step\":%lld,\"batch_size\":%d,\"seq_len\":%d}\n", run.steps,
                tokens, run.B, run.T);
    else if (run.task)
        fprintf(out, "run:    %d %s of %lld pairs, in batches of %d, for --task %s\n", run.steps, steps,
                tokens / run.T, run.B, run.task);
    else
        fprintf(out, "run:    %d %s of %lld tokens, in batches of %d x %d\n", run.steps, steps, tokens, run.B,
                run.T);
    if (run.lora.rank && run.steps > run.first_step)
        report_note("Training %zu parameters in adapters of rank %d and alpha %g, on a frozen model%s.",
                    run.trained, run.lora.rank, run.lora.alpha, run.lora.in_nf4 ? " in 4 bits" : "");
}

void report_reference(int scored, int pairs, double seconds) {
    enum { SECONDS_BETWEEN_NOTES = 30 };
    static double noted;
    if (!scored) report_note("Scoring %d pairs with the starting model, which is DPO's reference.", pairs);
    if (scored == pairs && as_json)
        fprintf(out, "{\"event\":\"reference\",\"pairs\":%d,\"ms\":%.3f}\n", pairs, 1e3 * seconds);
    if (scored == pairs || seconds < noted + SECONDS_BETWEEN_NOTES) return;
    noted = seconds;
    report_note("Scored %d of %d pairs; about %.0f min left.", scored, pairs,
                ceil(seconds * (pairs - scored) / scored / 60));
}

// Of a layer's weights, those that a token is not multiplied by: experts that it does not choose, and a
// table.
static double idle_weights(const Config *c, int layer) {
    const ExpertsConfig *e = &c->experts;
    bool is_mixture = strchr("eb", layer_letter(&c->mlps, layer));
    return (is_mixture ? 3. * (e->E - e->k) * e->F * c->C : 0) + (double)c->V * c->layer_input;
}

// llm.c's formula, and its -100 for a device whose peak is unknown. A frozen weight has two GEMMs, not
// three. On pairs it leaves out the head, which few tokens reach or none, and attention, as texts may be far
// shorter than -t.
static double percent_of_peak(double tokens_per_second) {
    if (run.backend->peak_flops == 0) return -100;
    const Config *c = &run.config;
    double weights = (double)run.parameters - (run.task ? (c->tied ? 1. : 2.) * c->V * c->C : 0);
    double attended = 0;
    for (int l = 0; l < c->L; l++) {
        weights -= idle_weights(c, l);
        if (!run.task && layer_letter(&c->mixers, l) == 'a')
            attended += (double)heads_of(c, l).queries * run.T;
    }
    double flops_per_token = (run.lora.rank ? 4 : 6) * weights + 6 * attended;
    return 100 * flops_per_token * tokens_per_second / run.ranks / run.backend->peak_flops;
}

// JSON has no NaN or infinity.
static void print_number(const char *key, double value) {
    if (isfinite(value))
        fprintf(out, ",\"%s\":%.9g", key, value);
    else
        fprintf(out, ",\"%s\":null", key);
}

void report_step(const StepSummary *s) {
    double rate = (double)s->tokens / s->seconds, shown_rate = rate;
    if (steps_taken == 0) seconds_of_first_step = s->seconds;
    if (steps_taken++ > 0) { // the first step pays for warming up
        seconds_after_first_step += s->seconds;
        smoothed_rate = 0.95 * smoothed_rate + 0.05 * rate;
        shown_rate = smoothed_rate / (1 - pow(0.95, steps_taken - 1));
    }
    if (as_json) {
        fprintf(out, "{\"event\":\"step\",\"step\":%d,\"steps\":%d", s->step + 1, run.steps);
        print_number("loss", s->loss);
        print_number("norm", s->norm);
        fprintf(out, ",\"lr\":%.9g,\"ms\":%.3f,\"tokens_per_second\":%.1f}\n", s->learning_rate,
                1e3 * s->seconds, rate);
    } else if (is_brief) {
        if ((s->step + 1) % ((run.steps + 9) / 10) == 0)
            fprintf(out, "step %4d/%d | loss %.4f | %.0f tok/s\n", s->step + 1, run.steps, s->loss,
                    shown_rate);
    } else {
        fprintf(
            out,
            "step %4d/%d | loss %7.6f (%+.2fz)| norm %6.4f (%+.2fz)| lr %.2e | %.2f ms | %.1f%% bf16 MFU | "
            "%.0f tok/s\n",
            s->step + 1, run.steps, s->loss, s->loss_z, s->norm, s->norm_z, s->learning_rate,
            1e3 * s->seconds, percent_of_peak(rate), shown_rate);
    }
    log_line("s:%d trl:%.4f lr:%.6f norm:%.2f tok/s:%.0f\n", s->step, s->loss, s->learning_rate, s->norm,
             rate);
}

void report_skipped(int step, const char *cause, double z) {
    if (as_json) {
        fprintf(out, "{\"event\":\"skipped\",\"step\":%d,\"cause\":\"%s\"", step + 1, cause);
        print_number("z", z);
        end_line("}");
    } else {
        fprintf(out, "skipping update due to %s z-score of %f\n", cause, z);
    }
}

void report_gpu_status(const GpuStatus *s) {
    fprintf(
        out,
        as_json
            ? "{\"event\":\"gpu\",\"busy_percent\":%.0f,\"memory_busy_percent\":%.0f,\"fan_percent\":%d,"
              "\"mhz\":%d,\"max_mhz\":%d,\"watts\":%d,\"max_watts\":%d,\"celsius\":%d,\"max_celsius\":%d}\n"
            : "                  compute %.1f%% | memory: %.1f%% | fan: %2d%% | %4d MHz / %4d MHz | %3d W / "
              "%3d W | %d°C / %d°C\n",
        (double)s->busy_percent, (double)s->memory_busy_percent, s->fan_percent, s->mhz, s->max_mhz, s->watts,
        s->max_watts, s->celsius, s->max_celsius);
}

void report_hellaswag(int step, int correct, int total) {
    if (as_json)
        fprintf(out, "{\"event\":\"hellaswag\",\"step\":%d,\"correct\":%d,\"total\":%d}\n", step, correct,
                total);
    else
        fprintf(out, "HellaSwag: %d/%d = %f\n", correct, total, (double)correct / total);
    log_line("s:%d eval:%.4f\n", step, (double)correct / total);
}

void report_validation(int step, Validation v) {
    if (as_json) {
        fprintf(out, "{\"event\":\"val\",\"step\":%d,\"loss\":%.9g", step, v.loss);
        if (v.measure) print_number(v.measure, v.value);
        end_line("}");
    } else {
        fprintf(out, "val loss %f", v.loss);
        if (v.measure) fprintf(out, " | %s %.4f", v.measure, v.value);
        end_line("");
    }
    log_line("s:%d tel:%.4f\n", step, v.loss);
    if (v.measure && isfinite(v.value)) log_line("s:%d %s:%.4f\n", step, v.measure, v.value);
}

void report_end(void) {
    double average_ms =
        1e3 * (steps_taken > 1 ? seconds_after_first_step / (steps_taken - 1) : seconds_of_first_step);
    fprintf(out,
            as_json ? "{\"event\":\"end\",\"average_ms\":%f}\n" : "total average iteration time: %f ms\n",
            average_ms);
    if (log_file) fclose(log_file);
    struct stat status; // a pipe or a terminal may simply have been closed
    if (ferror(out) && fstat(fileno(out), &status) == 0 && S_ISREG(status.st_mode))
        fail(EXIT_BAD_INPUT, "standard output: its file could not be written in full. Check the free space.");
}
