// CDNA: v_mfma_f32_16x16xK_bf16, on waves of 64. K is 8 on gfx908, 16 on gfx90a and gfx942, and 32 on gfx950.
//
// The instruction gives a lane four rows of one column, so it is handed B first and computes D^T. Two of
// them, on interleaved rows of B, make a Run. An operand is one 16-byte load, 32 deep, which a smaller K
// takes in pieces; that visits k out of order, but equally for A and B.
#pragma once

#include "../pack.h"

namespace gpu {

struct Mfma {
    using Sum = float __attribute__((vector_size(16)));
#if THIS_TARGET(CORE) == CORE_CDNA1_MFMA
    using Operand = short __attribute__((vector_size(4)));
    DEVICE static Sum add(Operand a, Operand b, Sum sum) {
        return __builtin_amdgcn_mfma_f32_16x16x8bf16(a, b, sum, 0, 0, 0);
    }
#elif THIS_TARGET(CORE) == CORE_CDNA2_MFMA
    using Operand = short __attribute__((vector_size(8)));
    DEVICE static Sum add(Operand a, Operand b, Sum sum) {
        return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, sum, 0, 0, 0);
    }
#else
    using Operand = NativeBf16 __attribute__((vector_size(16)));
    DEVICE static Sum add(Operand a, Operand b, Sum sum) {
        return __builtin_amdgcn_mfma_f32_16x16x32_bf16(a, b, sum, 0, 0, 0);
    }
#endif
};

struct MatrixCore {
    using Stored = bf16;
    using Fragment = Pack<bf16, 8>;
    static constexpr int ROWS = 16, COLS = 32, DEPTH = 32, GROUP_STRIDE = 16;
    static constexpr int PARTS = 2, PART_STRIDE = 4;
    static constexpr int PIECES = sizeof(Fragment) / sizeof(Mfma::Operand);
    // The largest takes 64 KiB of LDS, and two waves on each SIMD.
    static constexpr GemmTile LARGEST_TILE = FEW_REGISTERS ? TILE_256X128 : TILE_256X256;

    DEVICE static int row(int of = lane()) { return of % 16; }
    DEVICE static int col(int of = lane()) { return of / 16 * 8; }
    DEVICE static int depth() { return col(); }
    DEVICE static int b_row() { return row() / 4 * 8 + row() % 4; }

    template <int M>
    DEVICE static void multiply(Run (&d)[M], const Fragment (&a)[M], Fragment b, int part) {
        UNROLLED(k, PIECES)
            UNROLLED(m, M) {
                Mfma::Sum sum = Mfma::add(piece<Mfma::Operand>(b, k), piece<Mfma::Operand>(a[m], k),
                                          piece<Mfma::Sum>(d[m], part));
                UNROLLED(i, 4) d[m][4 * part + i] = sum[i];
            }
    }

    // Has the compiler spread so many LDS writes among so many multiplies of a Fragment by a Fragment. The
    // first quarter go ahead, while the last loads arrive.
    template <int PRODUCTS, int WRITES>
    DEVICE static void interleave() {
        constexpr int MATRIX = 0x8, LDS_WRITE = 0x200, INSTRUCTIONS = PIECES * PRODUCTS;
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
