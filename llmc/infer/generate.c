#include "generate.h"

#include <stdlib.h>
#include <string.h>

#include "../base/clock.h"
#include "../base/fail.h"
#include "../base/random.h"
#include "../network.h"
#include "../report/reply_report.h"
#include "../report/report.h"
#include "sampler.h"

typedef struct {
    int32_t *tokens; // with room for T + 1
    int count;
    int slot, cached; // where the cache has it, and how many of its tokens
    uint64_t random;

    // If it answers a line of standard input:
    int line, given, reused;
    double began;
} Sequence;

static Sequence new_sequence(const Model *model, int slot) {
    return (Sequence){host_allocate((size_t)model->T + 1, sizeof(int32_t)), .slot = slot};
}

// Each line has random numbers of its own, so its reply does not depend on which others share its passes.
static uint64_t random_for(const Options *options, int line) {
    return (uint64_t)options->seed + 1295 + (uint64_t)line * 0x9e3779b97f4a7c15; // llm.c's 1337 by default
}

// Of the tokens that are not in the cache yet. Of several sequences, each must have just one.
static Pass upload_new_tokens(const Model *model, const Sequence *batch, int B, int *slots) {
    int T = batch->count - batch->cached, N = B * T;
    Pass pass = {
        model, B, T, N, .cached = T > 1 ? batch->cached : 0, .slots = model->cache_slots ? slots : NULL};
    for (int b = 0; b < B; b++) slots[b] = batch[b].slot, pass.longest = max(pass.longest, batch[b].count);
    int32_t *words = model->host_order;
    for (int n = 0; n < N; n++) words[n] = batch[n / T].tokens[batch[n / T].cached + n % T];
    upload_words(model, model->tokens, words, N);
    for (int n = 0; n < N; n++) words[n] = batch[n / T].slot * model->T + batch[n / T].cached + n % T;
    upload_words(model, model->cache_rows, words, N);
    for (int n = 0; n < pass.cached + N; n++) words[n] = T > 1 ? n : batch[n].cached;
    upload_words(model, model->positions, words, pass.cached + N);
    return pass;
}

// Gives each of B sequences its next token.
static void extend(const Model *model, Sampling sampling, Sequence *batch, int B) {
    int slots[MOST_PROMPTS];
    Pass pass = upload_new_tokens(model, batch, B, slots);
    network_forward(&pass);
    for (int first = 0; first < B; first += model->head.chunk) {
        int rows = min(B - first, model->head.chunk);
        float *logits = head_logits(model, pass.N - B + first, rows), *row = logits;
        for (Sequence *s = batch + first; s < batch + first + rows; s++, row += model->config.Vp) {
            s->cached = model->cache_slots ? s->count : 0;
            s->tokens[s->count++] =
                sample_token(row, model->config.V, sampling, xorshift_uniform(&s->random));
        }
        free(logits);
    }
}

// ---- A sample

// With the last `kept` of `count` tokens. If that cuts any off, a start token replaces the first. Returns how
// many it holds.
static int fill_window(int32_t *window, const int32_t *tokens, int count, int kept, StartToken start) {
    bool needs_start = start.exists && kept < count;
    if (needs_start && kept > 1 && tokens[count - kept + 1] == start.id) kept--; // and never two
    memcpy(window, tokens + count - kept, (size_t)kept * sizeof *window);
    if (needs_start) window[0] = start.id;
    return kept;
}

void generate_sample(const Model *model, const Job *job) {
    const Options *options = job->options;
    int given = job->prompt.count, generated = options->sample_length - 1;
    double began = seconds_now();
    int32_t *tokens = host_allocate((size_t)given + (size_t)generated, sizeof *tokens);
    memcpy(tokens, job->prompt.tokens, (size_t)given * sizeof *tokens);
    Sequence window = new_sequence(model, 0);
    window.random = random_for(options, 0);
    window.count = fill_window(window.tokens, tokens, given, min(given, model->T), job->tokenizer.start);
    for (int count = given; count - given < generated; count++) {
        // Positions are absolute, so a full window restarts from its later half.
        if (window.count > model->T) {
            window.count =
                fill_window(window.tokens, tokens, count, (model->T + 1) / 2, job->tokenizer.start);
            window.cached = 0;
        }
        extend(model, options->sampling, &window, 1);
        tokens[count] = window.tokens[window.count - 1];
        if (options->stream) report_token(tokens[count]);
    }
    free(window.tokens);
    int hidden = options->prompt || options->prompt_tokens ? 0 : given; // the start token
    char *text = tokenizer_decode(&job->tokenizer, tokens + hidden, given - hidden + generated);
    report_sample(text, tokens + given, generated, seconds_now() - began);
    free(text);
    free(tokens);
}

// ---- Replies

static bool is_among(int token, Prompt list) {
    for (int i = 0; i < list.count; i++)
        if (list.tokens[i] == token) return true;
    return false;
}

// Gives the sequence the next line of standard input, if there is one. In a conversation, what that shares
// with the sequence's tokens so far stays in the cache.
static bool read_line(const Model *model, const Options *options, Sequence *s, int number) {
    char *line = NULL;
    bool is_there = getline(&line, &(size_t){0}, stdin) > 0;
    if (is_there) line[strcspn(line, "\r\n")] = '\0';
    Prompt prompt =
        is_there ? prompt_of_ids("standard input: the token", line, model->config.V) : (Prompt){0};
    free(line);
    if (!is_there) return false;
    if (prompt.count > model->T)
        fail(EXIT_BAD_INPUT, "standard input: has a line of %d tokens, more than -t %d. Raise -t.",
             prompt.count, model->T);
    int shared = 0;
    while (shared < min(s->cached, prompt.count - 1) && s->tokens[shared] == prompt.tokens[shared]) shared++;
    if (options->prompts || (shared < s->cached && !model->cache_rewinds)) shared = 0;
    memcpy(s->tokens, prompt.tokens, (size_t)prompt.count * sizeof *s->tokens);
    free(prompt.tokens);
    s->count = s->given = prompt.count, s->cached = s->reused = shared;
    s->line = number, s->random = random_for(options, number), s->began = seconds_now();
    return true;
}

// Reports the reply's newest token, and its end if it has come.
static bool goes_on(const Model *model, const Options *options, const Sequence *s, Prompt stops) {
    int length = s->count - s->given, newest = s->tokens[s->count - 1];
    bool has_stopped = length && is_among(newest, stops);
    if (length) report_reply_token(s->line, newest);
    if (!has_stopped && length < options->sample_length - 1 && s->count <= model->T) return true;
    report_reply_end(s->line, length, s->reused, has_stopped, seconds_now() - s->began);
    return false;
}

// The first B sequences are being answered. As soon as a reply ends, the next line takes its slot.
void generate_replies(const Model *model, const Options *options) {
    int V = model->config.V, slots = max(model->cache_slots, 1);
    Prompt stops =
        options->stop_tokens ? prompt_of_ids("--stop-tokens", options->stop_tokens, V) : (Prompt){0};
    Sequence *all = host_allocate((size_t)slots, sizeof *all);
    for (int slot = 0; slot < slots; slot++) all[slot] = new_sequence(model, slot);
    for (int B = 0, lines = 0;;) {
        while (B < slots && read_line(model, options, &all[B], lines)) {
            if (options->sample_length > 1) extend(model, options->sampling, &all[B], 1);
            B += goes_on(model, options, &all[B], stops), lines++;
        }
        if (!B) break;
        extend(model, options->sampling, all, B);
        for (int b = B - 1; b >= 0; b--) {
            if (goes_on(model, options, &all[b], stops)) continue;
            Sequence ended = all[b];
            all[b] = all[--B], all[B] = ended;
        }
    }
    for (int slot = 0; slot < slots; slot++) free(all[slot].tokens);
    free(all);
    free(stops.tokens);
}
