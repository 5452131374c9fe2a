// Every kernel, for one instruction set. An isa_*.c file includes this once it has defined:
//   Vec, LANES                a vector of floats, with the compiler's arithmetic operators
//   TILE_ROWS, TILE_VECTORS   the block of a matrix product that fits in registers
//   maximum(a, b)             which is NaN where b is
//   square_root(x)
//   interleave(a, b, out)     a[0], b[0], a[1], b[1] and so on, in two vectors
//   USE_KERNELS               the name of its function in isa.h
#pragma once

#include "attention.h"
#include "cross_entropy.h"
#include "embedding.h"
#include "isa.h"
#include "layernorm.h"
#include "linear.h"
#include "optimizer.h"

void USE_KERNELS(Backend *backend) {
    backend->embedding_forward = embedding_forward;
    backend->embedding_backward = embedding_backward;
    backend->layernorm_forward = layernorm_forward;
    backend->layernorm_backward = layernorm_backward;
    backend->linear_forward = linear_forward;
    backend->linear_backward_input = linear_backward_input;
    backend->linear_backward_weight = linear_backward_weight;
    backend->attention_forward = attention_forward;
    backend->attention_backward = attention_backward;
    backend->cross_entropy = cross_entropy;
    backend->global_norm = global_norm;
    backend->adamw = adamw;
}
