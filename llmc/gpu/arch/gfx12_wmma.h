// RDNA 4 (gfx12): v_wmma_f32_16x16x16_bf16, on waves of 32.
//
// The instruction gives a lane eight rows of one column, so it is handed B first and computes D^T. Loading
// eight consecutive k in a lane visits k out of the hardware's order, but equally for A and B.
#pragma once

#include "../pack.h"

namespace gpu {

struct MatrixCore {
    using Stored = bf16;
    using Fragment = Pack<bf16, 8>;
    static constexpr int ROWS = 16, COLS = 16, DEPTH = 16, GROUP_STRIDE = 16;
    static constexpr int PARTS = 1, PART_STRIDE = 0;
    static constexpr GemmTile LARGEST_TILE = TILE_256X128;

    DEVICE static int row(int of = lane()) { return of % 16; }
    DEVICE static int col(int of = lane()) { return of / 16 * 8; }
    DEVICE static int depth() { return col(); }
    DEVICE static int b_row() { return row(); }

    template <int M>
    DEVICE static void multiply(Run (&d)[M], const Fragment (&a)[M], Fragment b, int) {
        using Operand = short __attribute__((vector_size(16)));
        using Sum = float __attribute__((vector_size(32)));
        UNROLLED(m, M)
            d[m] = bit_cast<Run>(__builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(
                bit_cast<Operand>(b), bit_cast<Operand>(a[m]), bit_cast<Sum>(d[m])));
    }

    DEVICE static Fragment to_fragment(Run run, int) { return pack<bf16>(run); }
};

} // namespace gpu
