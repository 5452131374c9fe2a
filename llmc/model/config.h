// A model's shape and the features of its blocks. As text, that is a descriptor, whose keys are in
// docs/contributing/formats.md#descriptors.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

enum { MAX_LAYERS = 1024, MAX_FREQUENCIES = 256 };

typedef enum { NORM_LAYER, NORM_RMS } NormKind;

// A letter or a digit for each layer, repeated as often as it takes.
typedef struct {
    char letters[MAX_LAYERS + 4];
} LayerPattern;

typedef struct {
    int count;
    float values[MAX_FREQUENCIES];
} Numbers;

// Rotary positions. Frequencies are divided by `factor`: all of them, or if there is a `context`, those that
// turn fewer than `low` times in it, and in part those that turn fewer than `high` times.
typedef struct {
    float theta, factor, low, high; // theta is 0 for none
    int context;
    int pairs;        // of channels that turn, each as it would if all did; or 0 for all
    Numbers divisors; // none, or a further one for each frequency
    float gain;       // of the cosines and sines
} Rope;

// Mamba-2's and DeltaNet's recurrence.
typedef struct {
    int H, V; // heads, and the values of each
    int G, K; // heads of queries and keys, and their channels
    int norm_groups;
    int has_bias, conv_bias;
} ScanConfig;

// A mixture of experts. Each is a gated MLP of F channels, and a shared one is as wide as the model's MLP.
typedef struct {
    int E, k; // all of them, and those that a token chooses
    int F;
    int renormalizes;
    int shared; // a SharedExpert
} ExpertsConfig;

typedef struct {
    int max_T; // context length
    int V, Vp; // vocabulary, and its padded size
    int L, C;
    int NH, NKV, D;      // heads, heads of keys and values, and the channels of each
    int F;               // of the MLP
    LayerPattern mixers; // a for attention, m for Mamba-2 or d for DeltaNet
    LayerPattern mlps; // what follows: 1 for an MLP, e for experts, b for both side by side, or 0 for nothing
    ScanConfig scan;
    ExpertsConfig experts;

    int norm, norm_offset;   // a NormKind, and what is added to its weights
    int post_norms;          // on the way out of attention and of the MLP too
    int normed_residual;     // a branch adds to its norm's output, and not to its input: BERT's post-norm
    int qk_norm, value_norm; // the second has no weights
    float epsilon;
    int activation, gated; // an Activation
    int qkv_bias, out_bias, mlp_bias;
    int bidirectional;        // attention also sees the later tokens of a document
    int output_gate;          // on attention's heads
    int fused_qkv, fused_mlp; // an adapter's `down` serves all their matrices

    Rope rope, window_rope; // with no theta, positions are learned; and windowed layers have the first
    int rope_channels;      // of a head, or 0 for all
    int window;             // or 0
    LayerPattern rotated, windowed;
    int window_NKV, window_D;       // of the windowed layers, or 0 if they are as the others
    int keys_are_values;            // before their norms, in the layers that have no window
    int borrowing_layers;           // the last so many have no keys and values of their own,
    int borrowing_F;                // and MLPs this wide, unless it is 0
    float score_divisor;            // scores are scaled by its inverse root
    float attention_cap, logit_cap; // or 0

    int layer_input;  // the channels of a further embedding of the token for each layer, or 0
    int layer_scales; // each block's output is multiplied by a number that is stored, and never trained

    int tied;             // the head is the token embedding
    int scales_embedding; // by the root of C
    int pad_token;        // whose lookup gets no gradient; or -1
    int token_types;      // rows of a further table, whose first is added to every embedding; or 0
    int first_position;   // the row of the learned positions at which a document starts
    float embedding_scale, branch_scale, logit_divisor;
} Config;

static inline int value_width(const ScanConfig *s) { return s->H * s->V; }
static inline int key_width(const ScanConfig *s) { return s->G * s->K; }
static inline int conv_width(const ScanConfig *s) { return value_width(s) + 2 * key_width(s); }
static inline int expert_choices(const ExpertsConfig *e) { return e->k + (e->shared != 0); }
static inline bool learns_positions(const Config *c) { return c->rope.theta == 0; }
char layer_letter(const LayerPattern *pattern, int layer);
static inline bool layer_has(const LayerPattern *pattern, int layer) {
    return layer_letter(pattern, layer) == '1';
}

static inline bool has_experts(const Config *c) { return strpbrk(c->mlps.letters, "eb"); }

// One layer's attention. A row of its qkv has any output gates, and then the queries, keys and values.
typedef struct {
    int NH, NKV, D;
    int window;                  // or 0
    int gates, queries, keys, W; // the channels of each of those, with as many values as keys; and of all
    int projected;               // how many of them its own matrix gives
    int lender;                  // the layer whose keys and values it reads, which may be itself
} Heads;

Heads heads_of(const Config *config, int layer);
int mlp_width(const Config *config, int layer);

// GPT-2 of that shape.
Config config_of_gpt2(int max_T, int V, int Vp, int L, int NH, int C);
bool config_is_gpt2(const Config *config); // and so fits llm.c's files
bool config_equal(const Config *a, const Config *b);
bool config_equal_but_for_padding(const Config *a, const Config *b);

// Exits, naming `source`, unless it can be trained.
void config_check(const Config *config, const char *source);

// From "d12", "gpt3:c768", "d12,context=4096" or "layers=2,channels=128,heads=2,norm=rms,rope=10000".
Config config_from_descriptor(const char *descriptor, const char *source);
char *config_descriptor(const Config *config); // for free()
char *config_features(const Config *config);   // the same with every key, also those at their defaults
