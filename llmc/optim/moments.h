// Moments in 8 bits, to and from the fp32 of a checkpoint. What a block decodes to encodes to the same block.
#pragma once

#include "../ops.h"

typedef enum { FIRST_MOMENT, SECOND_MOMENT, MASTER_WEIGHTS } StateArray;

void moments_decode(float *values, const MomentBlock *block, StateArray array, int count);
void moments_encode(MomentBlock *block, const float *values, StateArray array, int count);
