// RDNA 3 (gfx11): v_wmma_f32_16x16x16_bf16, on waves of 32.
//
// The instruction gives a lane every second row of one column, so it is handed B first, with its rows
// interleaved, and computes D^T. Each lane holds all 16 of k,
// and both half-waves must hold the same operands.
#pragma once

#include "../pack.h"

namespace gpu {

struct MatrixCore {
    using Stored = bf16;
    using Fragment = Pack<bf16, 16>;
    static constexpr int ROWS = 16, COLS = 16, DEPTH = 16, GROUP_STRIDE = 16;
    static constexpr int PARTS = 1, PART_STRIDE = 0;
    static constexpr GemmTile LARGEST_TILE = TILE_256X128;

    DEVICE static int row(int of = lane()) { return of % 16; }
    DEVICE static int col(int of = lane()) { return of / 16 * 8; }
    DEVICE static int depth() { return 0; }
    DEVICE static int b_row() { return row() % 2 * 8 + row() / 2; }

    template <int M>
    DEVICE static void multiply(Run (&d)[M], const Fragment (&a)[M], Fragment b, int) {
        using Operand = short __attribute__((vector_size(32)));
        using Sum = float __attribute__((vector_size(32)));
        UNROLLED(m, M)
            d[m] = bit_cast<Run>(__builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(
                bit_cast<Operand>(b), bit_cast<Operand>(a[m]), bit_cast<Sum>(d[m])));
    }

    DEVICE static Fragment to_fragment(Run run, int) { return joined(pack<bf16>(run)); }

    // The other half of the row is in the other half-wave.
    DEVICE static Fragment joined(Pack<bf16, 8> own) {
        Fragment fragment;
        UNROLLED(i, 4) {
            uint32_t mine = own.words[i];
            uint32_t other = __builtin_amdgcn_permlanex16(mine, mine, 0x76543210, 0xfedcba98, false, true);
            fragment.words[i] = lane() < 16 ? mine : other;
            fragment.words[4 + i] = lane() < 16 ? other : mine;
        }
        return fragment;
    }
};

} // namespace gpu
