// As panels.h, with both operands rounded to bf16. A word holds two terms of a sum, which AVX512_BF16
// multiplies and adds at once, so the tiles and their loops are those of fp32 at half the depth.
#pragma once

#include "tile.h"

enum { TERMS = 2 };
_Static_assert(LANES == 2 * TILE_ROWS, "a vector must hold a word of two tiles");

static bool is_packed(Matrix a) {
    (void)a;
    return true;
}

INLINE Vec load_or_zero(const float *from, Index count) {
    return _mm512_maskz_loadu_ps((__mmask16)(count >= LANES ? 0xffff
                                             : count > 0    ? (1 << count) - 1
                                                            : 0),
                                 from);
}

// The words of m's first 2 * LANES rows and LANES columns, for an m that is stored by columns.
INLINE void turn_words(Vec words[LANES], Matrix m, Index rows, Index columns) {
    UNROLL for (Index j = 0; j < LANES; j++) {
        const float *column = from(m, 0, j).data;
        Index count = j < columns ? rows : 0;
        words[j] = (Vec)_mm512_cvtne2ps_pbh(load_or_zero(column + LANES, count - LANES),
                                            load_or_zero(column, count));
    }
    transpose(words);
}

// The words of its first two rows, for one that is stored by rows.
INLINE Vec pair_rows(Matrix m, Index rows, Index columns) {
    Bits places = {0};
    UNROLL for (unsigned j = 0; j < LANES; j++) places[j] = j | (j + LANES) << 16;
    Vec odd = load_or_zero(from(m, 1, 0).data, rows > 1 ? columns : 0);
    return (Vec)_mm512_permutexvar_epi16((__m512i)places,
                                         (__m512i)_mm512_cvtne2ps_pbh(odd, load_or_zero(m.data, columns)));
}

// Word w of columns j and on, into panels that are `width` wide and `words` deep.
INLINE void put(float *to, Index width, Index words, Index w, Index j, Vec x) {
    if (width >= LANES) {
        store(to + w * width + j, x);
        return;
    }
    _mm256_storeu_ps(to + j * words + w * width, _mm512_castps512_ps256(x));
    _mm256_storeu_ps(to + (j + width) * words + w * width, _mm512_extractf32x8_ps(x, 1));
}

INLINE void pack_words(float *to, Index width, Matrix m, Index depth, Index columns) {
    enum { AHEAD = 8 }; // rows
    Index words = ceil_div(depth, TERMS);
    if (m.column_stride == 1) {
        for (Index k = 0; k < depth; k += TERMS)
            for (Index j = 0; j < columns; j += LANES) {
                if (width < LANES)
                    UNROLL for (int r = 0; r < TERMS; r++)
                        prefetch(from(m, k, j).data, (AHEAD + r) * m.row_stride);
                put(to, width, words, k / TERMS, j, pair_rows(from(m, k, j), depth - k, columns - j));
            }
        return;
    }
    for (Index j = 0; j < columns; j += LANES) {
        for (Index k = 0; k < depth; k += TERMS * LANES) {
            Vec square[LANES];
            if (depth - k >= TERMS * LANES && columns - j >= LANES) { // constants remove every test
                turn_words(square, from(m, k, j), TERMS * LANES, LANES);
                UNROLL for (Index w = 0; w < LANES; w++) put(to, width, words, k / TERMS + w, j, square[w]);
            } else {
                turn_words(square, from(m, k, j), depth - k, columns - j);
                for (Index w = k / TERMS; w < min(words, k / TERMS + LANES); w++)
                    put(to, width, words, w, j, square[w % LANES]);
            }
        }
    }
}

static void pack_panel(float *panel, Matrix b, Index depth, Index columns) {
    pack_words(panel, TILE_COLUMNS, b, depth, columns);
}

static void pack_block(float *block, Matrix a, Index rows, Index depth, float *row_sums, bool accumulate) {
    pack_words(block, TILE_ROWS, (Matrix){a.data, a.column_stride, a.row_stride}, depth, rows);
    for (Index k = 0; k < depth && row_sums; k++)
        write_row(row_sums, from(a, 0, k).data, rows, accumulate || k > 0);
}
