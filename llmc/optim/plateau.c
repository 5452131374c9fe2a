#include "plateau.h"

#include <math.h>

int plateau_add(Plateau *plateau, int step, float loss, float min_gain) {
    if (!plateau->gain_step || plateau->lowest_loss - loss > min_gain) *plateau = (Plateau){loss, step};
    plateau->lowest_loss = fminf(plateau->lowest_loss, loss);
    return step - plateau->gain_step;
}
