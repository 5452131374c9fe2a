// Every kernel, for one instruction set. An isa_*.c file includes this once it has defined:
//   Vec, LANES                a vector of floats, with the compiler's arithmetic operators
//   TILE_ROWS, TILE_VECTORS   the block of a matrix multiply that fits in registers
//   maximum(a, b)             which is NaN where b is
//   square_root(x)
//   interleave(a, b, out)     a[0], b[0], a[1], b[1] and so on, in two vectors
//   USE_KERNELS               the name of its function in isa.h
// and, if it has instructions for them:
//   WIDEN(halves)             16-bit lanes to 32
//   LOOK_UP_CODES(words, table, scale, codes)   32 weights of NF4
//   HAS_MASKS                 with load_bytes and store_bytes, for less than a vector
// With these three, tensors are in bf16:
//   NARROW(x)                 floats to bf16
//   NARROW_PAIRS(a, b)        the same, to words that hold a lane of each
//   MULTIPLY_PAIRS(sum, a, b) adds both products of each word
#pragma once

#include "activate.h"
#include "adamw8.h"
#include "adapter.h"
#include "attention_backward.h"
#include "attention_decode.h"
#include "attention_forward.h"
#include "conv.h"
#include "copy_columns.h"
#include "cross_entropy.h"
#include "embedding.h"
#include "experts.h"
#include "group_norm.h"
#include "isa.h"
#include "layernorm.h"
#include "linear.h"
#include "muon.h"
#include "optimizer.h"
#include "output_gate.h"
#include "rotary.h"
#include "scan_backward.h"

void USE_KERNELS(Backend *backend) {
#define USE_KERNEL(name, Arguments) backend->name = name;
    FOR_EACH_OPERATION(USE_KERNEL)
    backend->scan_scratch_bytes = scan_scratch_bytes;
}
