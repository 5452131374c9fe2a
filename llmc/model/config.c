#include "config.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../base/fail.h"
#include "../base/parse.h"
#include "../ops.h"

enum {
    MAX_CONTEXT = 1 << 20,
    MAX_VOCABULARY = 1 << 20,
    VOCABULARY_PADDING = 128,
    MAX_WIDTH = 4 * MAX_CHANNELS
};

char layer_letter(const LayerPattern *pattern, int layer) {
    return pattern->letters[(size_t)layer % strlen(pattern->letters)];
}

static bool may_borrow(const Config *c, int layer) { return layer >= c->L - c->borrowing_layers; }
static int window_of(const Config *c, int layer) { return layer_has(&c->windowed, layer) ? c->window : 0; }

// For a layer that borrows, the last one with the same window that does not.
static int lender_of(const Config *c, int layer) {
    for (int l = c->L - c->borrowing_layers - 1; l >= 0 && may_borrow(c, layer); l--)
        if (layer_letter(&c->mixers, l) == 'a' && window_of(c, l) == window_of(c, layer)) return l;
    return layer;
}

Heads heads_of(const Config *c, int layer) {
    Heads h = {c->NH, c->NKV, c->D, window_of(c, layer), .lender = lender_of(c, layer)};
    if (h.window) h.NKV = c->window_NKV ?: c->NKV, h.D = c->window_D ?: c->D;
    h.queries = h.NH * h.D, h.keys = h.NKV * h.D, h.gates = c->output_gate ? h.queries : 0;
    h.W = h.gates + h.queries + 2 * h.keys;
    h.projected = h.W - (h.lender != layer ? 2 * h.keys : c->keys_are_values && !h.window ? h.keys : 0);
    return h;
}

int mlp_width(const Config *c, int layer) {
    return c->borrowing_F && may_borrow(c, layer) ? c->borrowing_F : c->F;
}

// The sizes that are 0 follow from the others.
static Config gpt2_features(int max_T, int V, int L, int NH, int C) {
    return (Config){.max_T = max_T,
                    .V = V,
                    .L = L,
                    .C = C,
                    .NH = NH,
                    .epsilon = 1e-5f,
                    .qkv_bias = 1,
                    .out_bias = 1,
                    .mlp_bias = 1,
                    .mixers = {"a"},
                    .mlps = {"1"},
                    .scan.G = 1,
                    .experts.renormalizes = 1,
                    .rope = {.factor = 1, .gain = 1},
                    .window_rope = {.factor = 1, .gain = 1},
                    .rotated = {"1"},
                    .windowed = {"1"},
                    .tied = 1,
                    .pad_token = -1,
                    .embedding_scale = 1,
                    .branch_scale = 1,
                    .logit_divisor = 1};
}

static void fill_in_sizes(Config *c) {
    if (!c->NKV) c->NKV = c->NH;
    if (!c->D && c->NH > 0 && c->C % c->NH == 0) c->D = c->C / c->NH;
    if (!c->F && c->C > 0 && c->C <= MAX_CHANNELS) c->F = 4 * c->C;
    if (!c->scan.norm_groups) c->scan.norm_groups = c->scan.G;
    if (!c->score_divisor) c->score_divisor = (float)c->D;
}

Config config_of_gpt2(int max_T, int V, int Vp, int L, int NH, int C) {
    Config config = gpt2_features(max_T, V, L, NH, C);
    config.Vp = Vp;
    fill_in_sizes(&config);
    return config;
}

// It has no padding, and no NaN or -0 can be parsed into it.
// NOLINTNEXTLINE(bugprone-suspicious-memory-comparison)
bool config_equal(const Config *a, const Config *b) { return memcmp(a, b, sizeof *a) == 0; }

bool config_equal_but_for_padding(const Config *a, const Config *b) {
    Config padded_alike = *b;
    padded_alike.Vp = a->Vp;
    return config_equal(a, &padded_alike);
}

bool config_is_gpt2(const Config *c) {
    Config gpt2 = config_of_gpt2(c->max_T, c->V, c->Vp, c->L, c->NH, c->C);
    return config_equal(c, &gpt2);
}

// ---- Checking

static void check_range(const char *source, const char *what, int value, int least, int most) {
    if (value < least || value > most)
        fail(EXIT_BAD_INPUT, "%s: the %s is %d, but must be from %d to %d.", source, what, value, least,
             most);
}

static void require(const char *source, bool condition, const char *otherwise) {
    if (!condition) fail(EXIT_BAD_INPUT, "%s: %s.", source, otherwise);
}

static void check_rope(const Config *c, const char *source) {
    int turned = c->rope_channels ? c->rope_channels : c->D;
    const Numbers *divisors = &c->rope.divisors;
    require(source, (c->D % 2 == 0 && c->window_D % 2 == 0) || (learns_positions(c) && !c->qk_norm),
            "rope and qk_norm need an even head_size");
    require(source, !learns_positions(c) || !c->window_rope.theta, "window_rope needs rope");
    require(source, learns_positions(c) || !c->window_D || (c->window_rope.theta && !c->rope_channels),
            "window_head_size needs window_rope, and cannot go with rope_channels");
    require(source, c->rope.pairs <= turned / 2, "rope_pairs must be at most half of head_size");
    require(source, c->rope.factor > 0 && c->window_rope.factor > 0, "rope_factor must be above 0");
    require(source, !c->rope.context || c->rope.low < c->rope.high,
            "rope_context needs rope_low below rope_high");
    require(source, c->rope_channels % 2 == 0 && turned <= c->D,
            "rope_channels must be even, and at most head_size");
    require(source, !divisors->count || divisors->count == turned / 2,
            "rope_divisors needs a number for each pair of rotated channels");
    for (int i = 0; i < divisors->count; i++)
        require(source, divisors->values[i] > 0, "rope_divisors must be above 0");
}

static void check_scan(const ScanConfig *s, const char *source) {
    check_range(source, "scan_heads", s->H, 1, MAX_CHANNELS);
    check_range(source, "scan_head_size", s->V, 1, MAX_SCAN_SIZE);
    check_range(source, "scan_state", s->K, 1, MAX_SCAN_SIZE);
    require(source, s->H % s->G == 0, "scan_groups must divide scan_heads");
    require(source, value_width(s) % s->norm_groups == 0, "scan_norm_groups must divide the heads' channels");
    check_range(source, "width of the scan's heads together", value_width(s), 1, MAX_CHANNELS);
    check_range(source, "width of the scan's keys together", key_width(s), 1, MAX_CHANNELS);
}

static void check_experts(const Config *c, const char *source) {
    const ExpertsConfig *e = &c->experts;
    check_range(source, "number of experts", e->E, 1, MAX_EXPERTS);
    check_range(source, "number of active_experts", e->k, 1,
                e->E < MAX_ACTIVE_EXPERTS ? e->E : MAX_ACTIVE_EXPERTS);
    check_range(source, "width of an expert, expert_mlp,", e->F, 1, MAX_WIDTH);
    require(source, c->gated && !c->mlp_bias, "experts need gated=1 and mlp_bias=0");
    require(source, !strchr(c->mlps.letters, 'b') || (c->post_norms && c->norm == NORM_RMS && !e->shared),
            "the letter b in mlps needs norm=rms and post_norms=1, and cannot go with a shared_expert");
}

static void check_heads(const Config *c, const char *source) {
    if (!c->D)
        fail(EXIT_BAD_INPUT, "%s: %d heads do not divide %d channels. Choose a number of heads that does.",
             source, c->NH, c->C);
    int widest = c->D > c->window_D ? c->D : c->window_D;
    if (widest > MAX_HEAD_SIZE)
        fail(EXIT_BAD_INPUT, "%s: a head has %d channels, but the limit is %d. Use more heads.", source,
             widest, MAX_HEAD_SIZE);
    require(source, c->NH % c->NKV == 0, "kv_heads must divide the number of heads");
    require(source, c->NH % (c->window_NKV ?: 1) == 0, "window_kv_heads must divide the number of heads");
    require(source, c->qk_norm || !c->value_norm, "value_norm needs qk_norm=1");
    require(source, !c->fused_qkv || !(c->keys_are_values || c->borrowing_layers),
            "fused_qkv cannot go with keys_are_values or shared_kv_layers");
    check_range(source, "number of shared_kv_layers", c->borrowing_layers, 0, c->L - 1);
    for (int l = 0; l < c->L; l++) {
        Heads h = heads_of(c, l);
        check_range(source, "width of queries, keys and values together", h.W, 1, MAX_WIDTH);
        require(source, h.lender != l || !may_borrow(c, l) || layer_letter(&c->mixers, l) != 'a',
                "each of the shared_kv_layers needs an earlier layer with the same window");
    }
}

void config_check(const Config *c, const char *source) {
    check_range(source, "number of layers", c->L, 1, MAX_LAYERS);
    check_range(source, "number of channels", c->C, 1, MAX_CHANNELS);
    check_range(source, "number of heads", c->NH, 1, c->D ? MAX_CHANNELS : c->C);
    check_range(source, "context length", c->max_T, 1, MAX_CONTEXT);
    check_range(source, "vocabulary size", c->V, 1, MAX_VOCABULARY);
    check_range(source, "padded vocabulary size", c->Vp, c->V, MAX_VOCABULARY);
    check_heads(c, source);
    check_range(source, "width of the MLP", c->F, 1, MAX_WIDTH);
    check_range(source, "width of the MLP in shared_kv_mlp", c->borrowing_F, 0, MAX_WIDTH);
    check_range(source, "width of layer_input", c->layer_input, 0, MAX_CHANNELS);
    require(source, !c->layer_input || (c->post_norms && c->norm == NORM_RMS),
            "layer_input needs norm=rms and post_norms=1");
    check_range(source, "pad_token", c->pad_token, -1, c->V - 1);
    require(source, c->epsilon > 0, "norm_eps must be above 0");
    require(source, c->embedding_scale > 0 && c->branch_scale > 0 && c->logit_divisor > 0,
            "embedding_scale, branch_scale and logit_divisor must be above 0");
    require(source, c->branch_scale == 1 || !c->post_norms, "branch_scale cannot go with post_norms");
    require(source, c->gated || !c->fused_mlp, "fused_mlp needs gated=1");
    require(source, !c->bidirectional || !strpbrk(c->mixers.letters, "md"),
            "bidirectional needs attention in every layer");
    require(source, !c->normed_residual || !(c->post_norms || has_experts(c)),
            "normed_residual cannot go with post_norms or experts");
    require(source, learns_positions(c) || !c->first_position, "first_position cannot go with rope");
    check_rope(c, source);
    if (strpbrk(c->mixers.letters, "md")) check_scan(&c->scan, source);
    if (has_experts(c)) check_experts(c, source);
}

// ---- Descriptors

typedef enum { COUNT, ID, NUMBER, NUMBERS, CHOICE, PATTERN } ValueKind;

#define FIELD(name) offsetof(Config, name)
// clang-format off
static const struct {
    const char *name;
    ValueKind kind;
    size_t field;
    const char *choices; // or a pattern's letters
} keys[] = {
    {"layers", COUNT, FIELD(L), NULL},                 {"channels", COUNT, FIELD(C), NULL},
    {"heads", COUNT, FIELD(NH), NULL},                 {"vocab", COUNT, FIELD(V), NULL},
    {"context", COUNT, FIELD(max_T), NULL},            {"kv_heads", COUNT, FIELD(NKV), NULL},
    {"head_size", COUNT, FIELD(D), NULL},              {"mlp", COUNT, FIELD(F), NULL},
    {"norm", CHOICE, FIELD(norm), "layer|rms"},        {"norm_eps", NUMBER, FIELD(epsilon), NULL},
    {"norm_offset", CHOICE, FIELD(norm_offset), "0|1"}, {"post_norms", CHOICE, FIELD(post_norms), "0|1"},
    {"qk_norm", CHOICE, FIELD(qk_norm), "0|1"},        {"activation", CHOICE, FIELD(activation), "gelu|silu|exact_gelu"},
    {"gated", CHOICE, FIELD(gated), "0|1"},            {"qkv_bias", CHOICE, FIELD(qkv_bias), "0|1"},
    {"out_bias", CHOICE, FIELD(out_bias), "0|1"},      {"mlp_bias", CHOICE, FIELD(mlp_bias), "0|1"},
    {"rope", NUMBER, FIELD(rope.theta), NULL},         {"rope_factor", NUMBER, FIELD(rope.factor), NULL},
    {"rope_context", COUNT, FIELD(rope.context), NULL}, {"rope_low", NUMBER, FIELD(rope.low), NULL},
    {"rope_high", NUMBER, FIELD(rope.high), NULL},     {"rotated", PATTERN, FIELD(rotated), "10"},
    {"window", COUNT, FIELD(window), NULL},            {"windowed", PATTERN, FIELD(windowed), "10"},
    {"window_rope", NUMBER, FIELD(window_rope.theta), NULL},
    {"window_rope_factor", NUMBER, FIELD(window_rope.factor), NULL},
    {"score_divisor", NUMBER, FIELD(score_divisor), NULL},
    {"attention_cap", NUMBER, FIELD(attention_cap), NULL},
    {"logit_cap", NUMBER, FIELD(logit_cap), NULL},     {"tied", CHOICE, FIELD(tied), "0|1"},
    {"scale_embedding", CHOICE, FIELD(scales_embedding), "0|1"},
    {"pad_token", ID, FIELD(pad_token), NULL},
    {"mixers", PATTERN, FIELD(mixers), "amd"},         {"mlps", PATTERN, FIELD(mlps), "10eb"},
    {"scan_heads", COUNT, FIELD(scan.H), NULL},        {"scan_head_size", COUNT, FIELD(scan.V), NULL},
    {"scan_groups", COUNT, FIELD(scan.G), NULL},       {"scan_state", COUNT, FIELD(scan.K), NULL},
    {"scan_norm_groups", COUNT, FIELD(scan.norm_groups), NULL},
    {"scan_bias", CHOICE, FIELD(scan.has_bias), "0|1"}, {"conv_bias", CHOICE, FIELD(scan.conv_bias), "0|1"},
    {"output_gate", CHOICE, FIELD(output_gate), "0|1"}, {"rope_channels", COUNT, FIELD(rope_channels), NULL},
    {"rope_divisors", NUMBERS, FIELD(rope.divisors), NULL}, {"rope_gain", NUMBER, FIELD(rope.gain), NULL},
    {"embedding_scale", NUMBER, FIELD(embedding_scale), NULL},
    {"branch_scale", NUMBER, FIELD(branch_scale), NULL}, {"logit_divisor", NUMBER, FIELD(logit_divisor), NULL},
    {"fused_qkv", CHOICE, FIELD(fused_qkv), "0|1"},    {"fused_mlp", CHOICE, FIELD(fused_mlp), "0|1"},
    {"experts", COUNT, FIELD(experts.E), NULL},        {"active_experts", COUNT, FIELD(experts.k), NULL},
    {"expert_mlp", COUNT, FIELD(experts.F), NULL},
    {"renormalize", CHOICE, FIELD(experts.renormalizes), "0|1"},
    {"shared_expert", CHOICE, FIELD(experts.shared), "none|added|gated"},
    {"window_head_size", COUNT, FIELD(window_D), NULL}, {"window_kv_heads", COUNT, FIELD(window_NKV), NULL},
    {"rope_pairs", COUNT, FIELD(rope.pairs), NULL},    {"value_norm", CHOICE, FIELD(value_norm), "0|1"},
    {"keys_are_values", CHOICE, FIELD(keys_are_values), "0|1"},
    {"shared_kv_layers", COUNT, FIELD(borrowing_layers), NULL},
    {"shared_kv_mlp", COUNT, FIELD(borrowing_F), NULL}, {"layer_input", COUNT, FIELD(layer_input), NULL},
    {"layer_scales", CHOICE, FIELD(layer_scales), "0|1"},
    {"bidirectional", CHOICE, FIELD(bidirectional), "0|1"},
    {"normed_residual", CHOICE, FIELD(normed_residual), "0|1"},
    {"token_types", COUNT, FIELD(token_types), NULL},  {"first_position", COUNT, FIELD(first_position), NULL},
};

static const struct {
    const char *name;
    int max_T, L, C, NH;
} named_models[] = {
    {"d12", 1024, 12, 768, 12}, // the base for a descriptor with no name
    {"d6", 1024, 6, 384, 6},    {"d24", 1024, 24, 1024, 16}, {"d36", 1024, 36, 1280, 20},
    {"d48", 1024, 48, 1600, 25}, {"d60", 1024, 60, 1920, 30}, {"d72", 1024, 72, 2880, 30},
    {"d84", 1024, 84, 3456, 36},
    {"gpt3:c384", 2048, 6, 384, 6},     {"gpt3:c768", 2048, 12, 768, 12},
    {"gpt3:c1024", 2048, 24, 1024, 16}, {"gpt3:c1536", 2048, 24, 1536, 16},
    {"gpt3:c2048", 2048, 24, 2048, 16}, {"gpt3:c2560", 2048, 32, 2560, 32},
    {"gpt3:c4096", 2048, 32, 4096, 32}, {"gpt3:c12288", 2048, 96, 12288, 96},
};
// clang-format on

enum { KEYS = sizeof keys / sizeof *keys, SHAPE_KEYS = 5 };

static Config named_config(const char *name, const char *source) {
    if (strncmp(name, "gpt2:d", 6) == 0) name += 5;
    for (size_t i = 0; i < sizeof named_models / sizeof *named_models; i++)
        if (strcmp(name, named_models[i].name) == 0)
            return gpt2_features(named_models[i].max_T, 50257, named_models[i].L, named_models[i].NH,
                                 named_models[i].C);
    fail(EXIT_USAGE,
         "%s: neither a .bin or .safetensors file nor a known model. Use d6, d12, d24, d36, d48, d60, d72 or "
         "d84, a GPT-3 shape such as gpt3:c768, or a shape such as layers=4,channels=256,heads=4.",
         source);
}

static int find_key(const char *name, const char *source) {
    for (int i = 0; i < KEYS; i++)
        if (strcmp(name, keys[i].name) == 0) return i;
    char known[32 * KEYS];
    for (int i = 0, length = 0; i < KEYS; i++)
        length += sprintf(known + length, "%s%s=", i ? ", " : "", keys[i].name);
    fail(EXIT_USAGE, "%s: \"%s\" is not one of %s.", source, name, known);
}

static Numbers parse_numbers(const char *name, char *text) {
    Numbers numbers = {0};
    while (text && numbers.count < MAX_FREQUENCIES)
        numbers.values[numbers.count++] = parse_number(name, strsep(&text, ":"));
    if (text) fail(EXIT_USAGE, "%s: has more than %d numbers.", name, MAX_FREQUENCIES);
    return numbers;
}

static void set(Config *config, int key, char *text) {
    void *field = (char *)config + keys[key].field;
    const char *name = keys[key].name;
    switch (keys[key].kind) {
    case COUNT: *(int *)field = parse_integer(name, text, 1, MAX_VOCABULARY); break;
    case ID: *(int *)field = parse_integer(name, text, 0, MAX_VOCABULARY); break;
    case NUMBER: *(float *)field = parse_number(name, text) + 0.0f; break; // -0 becomes 0
    case NUMBERS: *(Numbers *)field = parse_numbers(name, text); break;
    case CHOICE: *(int *)field = parse_choice(name, text, keys[key].choices); break;
    case PATTERN:
        if (!*text || text[strspn(text, keys[key].choices)] || strlen(text) > MAX_LAYERS)
            fail(EXIT_USAGE, "%s %s: expected %s.", name, text,
                 keys[key].field == FIELD(mixers) ? "an a, an m or a d for each layer, such as ddda"
                 : keys[key].field == FIELD(mlps) ? "a 1, an e, a b or a 0 for each layer, such as 1eee"
                                                  : "a 1 or a 0 for each layer, such as 1110");
        memcpy(memset(field, 0, sizeof(LayerPattern)), text, strlen(text));
    }
}

Config config_from_descriptor(const char *descriptor, const char *source) {
    char *copy = format_text("%s", descriptor), *rest = copy;
    bool has_name = copy[strcspn(copy, ",=")] != '=';
    Config config = named_config(has_name ? strsep(&rest, ",") : named_models[0].name, source);
    while (rest) {
        char *value = strsep(&rest, ","), *key = strsep(&value, "=");
        set(&config, find_key(key, source), value ? value : (char[]){""});
    }
    free(copy);
    config.Vp = (config.V + VOCABULARY_PADDING - 1) / VOCABULARY_PADDING * VOCABULARY_PADDING;
    fill_in_sizes(&config);
    config_check(&config, source);
    return config;
}

static void print_value(FILE *text, int key, const void *field) {
    switch (keys[key].kind) {
    case COUNT:
    case ID: fprintf(text, "%d", *(const int *)field); break;
    case NUMBER: fprintf(text, "%.9g", *(const float *)field); break;
    case NUMBERS:
        for (int i = 0; i < ((const Numbers *)field)->count; i++)
            fprintf(text, i ? ":%.9g" : "%.9g", ((const Numbers *)field)->values[i]);
        break;
    case PATTERN: fputs(field, text); break;
    case CHOICE: print_choice(text, *(const int *)field, keys[key].choices);
    }
}

// The first keys, and then whatever differs from GPT-2 of that shape.
static char *describe(const Config *c, int first_keys) {
    Config usual = config_of_gpt2(c->max_T, c->V, c->Vp, c->L, c->NH, c->C);
    usual.score_divisor = (float)c->D, usual.scan.norm_groups = c->scan.G;
    Text text;
    text_begin(&text);
    for (int key = 0; key < KEYS; key++) {
        const char *field = (const char *)c + keys[key].field;
        size_t bytes = keys[key].kind == PATTERN ? sizeof(LayerPattern) : sizeof(int); // a list's count tells
        if (key >= first_keys && memcmp(field, (const char *)&usual + keys[key].field, bytes) == 0) continue;
        fprintf(text.stream, "%s%s=", key ? "," : "", keys[key].name);
        print_value(text.stream, key, field);
    }
    return text_end(&text);
}

char *config_descriptor(const Config *config) { return describe(config, SHAPE_KEYS); }
char *config_features(const Config *config) { return describe(config, KEYS); }
