#include "moments.h"

#include <math.h>

void moments_decode(float *values, const MomentBlock *block, StateArray array, int count) {
    for (int i = 0; i < count; i++)
        values[i] = array == FIRST_MOMENT ? first_moment_at(block, i) : second_moment_at(block, i);
}

void moments_encode(MomentBlock *block, const float *values, StateArray array, int count) {
    float scale = 0;
    for (int i = 0; i < count; i++) scale = fmaxf(scale, fabsf(values[i]));
    if (scale < LEAST_MOMENT_SCALE) scale = 0;
    *(array == FIRST_MOMENT ? &block->m_scale : &block->v_scale) = scale;
    for (int i = 0; i < count; i++) {
        float root = scale ? sqrtf(fabsf(values[i]) / scale) : 0;
        if (array == FIRST_MOMENT)
            block->m[i] = (int8_t)lroundf(copysignf(127 * root, values[i]));
        else
            block->v[i] = (uint8_t)lroundf(fmaxf(255 * sqrtf(root), scale ? 1 : 0));
    }
}
