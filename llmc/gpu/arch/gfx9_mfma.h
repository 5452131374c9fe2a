// CDNA 2 and later (gfx90a, gfx942): v_mfma_f32_16x16x16_bf16, on waves of 64.
//
// The instruction gives a lane four rows of one column, so it is handed B first and computes D^T. Two of
// them, on interleaved rows of B, make a Run. Two more go twice as deep, so that an operand is one 16-byte
// load; that visits k out of order, but equally for A and B.
#pragma once

#include "../pack.h"

namespace gpu {

struct MatrixCore {
    using Stored = bf16;
    using Fragment = Pack<bf16, 8>;
    static constexpr int ROWS = 16, COLS = 32, DEPTH = 32, GROUP_STRIDE = 16;
    static constexpr int PARTS = 2, PART_STRIDE = 4;
    static constexpr GemmTile LARGEST_TILE = TILE_256X256; // all 64 KiB of LDS, and two waves on each SIMD

    DEVICE static int row(int of = lane()) { return of % 16; }
    DEVICE static int col(int of = lane()) { return of / 16 * 8; }
    DEVICE static int depth() { return col(); }
    DEVICE static int b_row() { return row() / 4 * 8 + row() % 4; }

    template <int M>
    DEVICE static void multiply(Run (&d)[M], const Fragment (&a)[M], Fragment b, int part) {
        using Operand = short __attribute__((vector_size(8)));
        using Sum = float __attribute__((vector_size(16)));
        UNROLLED(half, 2)
            UNROLLED(m, M) {
                Sum sum = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(
                    piece<Operand>(b, half), piece<Operand>(a[m], half), piece<Sum>(d[m], part), 0, 0, 0);
                UNROLLED(i, 4) d[m][4 * part + i] = sum[i];
            }
    }

    // Has the compiler spread so many LDS writes among so many products of a Fragment by a Fragment. The
    // first quarter go ahead, while the last loads arrive.
    template <int PRODUCTS, int WRITES>
    DEVICE static void interleave() {
        constexpr int MATRIX = 0x8, LDS_WRITE = 0x200, INSTRUCTIONS = 2 * PRODUCTS;
        constexpr int EACH = INSTRUCTIONS * 3 / 4 / WRITES;
        __builtin_amdgcn_sched_group_barrier(MATRIX, INSTRUCTIONS - EACH * WRITES, 0);
        UNROLLED(i, WRITES) {
            __builtin_amdgcn_sched_group_barrier(LDS_WRITE, 1, 0);
            __builtin_amdgcn_sched_group_barrier(MATRIX, EACH, 0);
        }
    }

    DEVICE static Fragment to_fragment(Run run, int) { return pack<bf16>(run); }
};

} // namespace gpu
