#include "muon.h"

#include <math.h>

#include "../model/precision.h"

MuonScratch muon_take_scratch(Arena *arena, Precision precision, size_t count, int side) {
    size_t square = (size_t)side * (size_t)side, bytes = square * precision_bytes(precision);
    MuonScratch scratch;
    for (int i = 0; i < 2; i++) scratch.x[i] = arena_take(arena, count * precision_bytes(precision));
    scratch.root = arena_take(arena, bytes);
    scratch.square = arena_take(arena, bytes);
    scratch.gram = arena_take(arena, square * sizeof(float));
    scratch.size = arena_take(arena, sizeof(float));
    return scratch;
}

// next = (a I + b G + c G^2) x, where G = x x^T; for a tall x, the same from the right with G = x^T x.
// Completing the square, the polynomial is root^2 + (a - b^2 / 4c) I, which takes three GEMMs.
static void newton_schulz(const Backend *ops, const MuonScratch *s, const void *x, void *next, int rows,
                          int cols) {
    const float a = 3.4445f, b = -4.7750f, c = 2.0315f;
    bool tall = rows > cols;
    int n = tall ? cols : rows;
    Rescale root = {.out = s->root, .rows = n, .cols = n, .factor = sqrtf(c), .diagonal = b / (2 * sqrtf(c))};
    if (tall) {
        ops->linear_backward_weight(
            &(LinearBackwardWeight){.dweight = s->gram, .dout = x, .inp = x, .N = rows, .C = n, .OC = n});
        root.inp_fp32 = s->gram;
    } else {
        ops->linear_forward(
            &(LinearForward){.out = s->square, .inp = x, .weight = x, .N = n, .C = cols, .OC = n});
        root.inp = s->square;
    }
    ops->rescale(&root);
    ops->linear_forward(
        &(LinearForward){.out = s->square, .inp = s->root, .weight = s->root, .N = n, .C = n, .OC = n});

    void *polynomial = s->root;
    ops->rescale(&(Rescale){.out = polynomial,
                            .inp = s->square,
                            .rows = n,
                            .cols = n,
                            .factor = 1,
                            .diagonal = a - b * b / (4 * c)});
    if (tall)
        ops->linear_forward(
            &(LinearForward){.out = next, .inp = x, .weight = polynomial, .N = rows, .C = n, .OC = n});
    else
        ops->linear_backward_input(&(LinearBackwardInput){
            .dinp = next, .dout = polynomial, .weight = x, .N = n, .C = cols, .OC = n});
}

void muon_step(const Backend *ops, const MuonScratch *scratch, const MuonStep *step) {
    enum { STEPS = 5 };
    int rows = step->rows, cols = step->cols;
    size_t count = (size_t)rows * (size_t)cols;
    ops->momentum(&(Momentum){step->m, step->grads, step->norm, count, 0.95f, step->max_norm});

    // Dividing by the Frobenius norm brings every singular value under 1, where the iteration converges.
    ops->global_norm(&(GlobalNorm){scratch->size, step->grads, count});
    ops->rescale(&(Rescale){.out = scratch->x[0],
                            .inp_fp32 = step->grads,
                            .divisor = scratch->size,
                            .rows = rows,
                            .cols = cols,
                            .factor = 1});
    for (int i = 0; i < STEPS; i++)
        newton_schulz(ops, scratch, scratch->x[i % 2], scratch->x[(i + 1) % 2], rows, cols);

    ops->descend(&(Descend){
        .params = step->params,
        .master = step->master,
        .direction = scratch->x[STEPS % 2],
        .norm = step->norm,
        .count = count,
        .step_size = step->learning_rate * 0.2f * sqrtf((float)(rows > cols ? rows : cols)),
        .decay = step->learning_rate * step->weight_decay,
    });
}
