// Weights in NF4, decoded a stretch at a time.
#pragma once

#include "ops.h"
#include "words.h"

typedef struct {
    const uint8_t *codes;
    const float *scales; // or NULL for a weight that is not in NF4
    Index first;         // of the weights that count as its own
} Nf4;

enum { STRETCH = 32, STRETCH_VECTORS = STRETCH / VECTOR_TERMS }; // of codes that are looked up together

static const float nf4_levels[16] = NF4_LEVELS;

INLINE Real nf4_at(Nf4 w, size_t i) {
    Real weight;
    set(&weight, 0, nf4_levels[w.codes[i / 2] >> (i % 2 ? 0 : 4) & 15] * w.scales[i / NF4_BLOCK]);
    return weight;
}

INLINE void look_up_stretch(Vec words[STRETCH_VECTORS], const uint8_t *codes, float scale) {
#ifdef LOOK_UP_CODES
    LOOK_UP_CODES(words, nf4_levels, scale, codes);
#else
    UNROLL for (int v = 0; v < STRETCH_VECTORS; v++) {
        Vec levels = {0};
        UNROLL for (int i = 0; i < LANES; i++) levels[i] =
            nf4_levels[codes[(v * LANES + i) / 2] >> (i % 2 ? 0 : 4) & 15];
        words[v] = levels * scale;
    }
#endif
}

// `count` weights from `first` on.
static void decode_nf4(Real *to, Nf4 w, Index first, Index count) {
    size_t i = (size_t)(w.first + first), end = i + (size_t)count;
    for (; i < end && i % STRETCH; i++) *to++ = nf4_at(w, i);
    for (; i + STRETCH <= end; i += STRETCH) {
        Vec words[STRETCH_VECTORS];
        look_up_stretch(words, w.codes + i / 2, w.scales[i / NF4_BLOCK]);
        UNROLL for (int v = 0; v < STRETCH_VECTORS; v++, to += VECTOR_TERMS)
            store_whole(to, sizeof(float), words[v]);
    }
    for (; i < end; i++) *to++ = nf4_at(w, i);
}

// Of x with the weights from i up to `end`, one by one.
static float dot_slowly(const Real *x, Nf4 w, Index i, Index end) {
    float sum = 0;
    for (; i < end; i++) {
        Real weight = nf4_at(w, (size_t)i);
        sum += get(x++, 0) * get(&weight, 0);
    }
    return sum;
}

enum { MOST_NF4_ROWS = 4 };

// For each of the rows x[r], sums[r * step] gets lanes that add up to its dot product with those weights,
// which never leave the registers. `rows` must be a constant.
INLINE void multiply_by_nf4(Vec *sums, Index step, const Real *const *x, Index rows, Nf4 w, Index first,
                            Index count) {
    enum { BLOCKS_AHEAD = 128 };
    Index begin = w.first + first, end = begin + count;
    Index whole = min(round_up(begin, NF4_BLOCK), end), rest = max(end / NF4_BLOCK * NF4_BLOCK, whole);
    Vec own[MOST_NF4_ROWS] = {0};
    UNROLL for (Index r = 0; r < rows; r++) if (begin < whole || rest < end) own[r][0] =
        dot_slowly(x[r], w, begin, whole) + dot_slowly(x[r] + (rest - begin), w, rest, end);
    Index k = whole - begin;
    const uint8_t *codes = w.codes + whole / 2;
    for (const float *scale = w.scales + whole / NF4_BLOCK; codes < w.codes + rest / 2; scale++) {
        prefetch_byte(codes, BLOCKS_AHEAD * NF4_BLOCK / 2);
        prefetch(scale, BLOCKS_AHEAD);
        // In fp32 it is quicker to scale a block's sum. In bf16 each weight is rounded with its scale.
        Vec parts[MOST_NF4_ROWS][2] = {0};
        UNROLL for (int half = 0; half < 2; half++, codes += STRETCH / 2) {
            Vec words[STRETCH_VECTORS];
            look_up_stretch(words, codes, TERMS > 1 ? *scale : 1);
            UNROLL for (int v = 0; v < STRETCH_VECTORS; v++, k += VECTOR_TERMS) {
                UNROLL for (Index r = 0; r < rows; r++) parts[r][v % 2] =
                    multiply_add(parts[r][v % 2], words[v], load_whole(x[r] + k, sizeof(float)));
            }
        }
        UNROLL for (Index r = 0; r < rows; r++) own[r] +=
            TERMS > 1 ? parts[r][0] : (parts[r][0] + parts[r][1]) * *scale;
    }
    UNROLL for (Index r = 0; r < rows; r++) sums[r * step] = own[r];
}
