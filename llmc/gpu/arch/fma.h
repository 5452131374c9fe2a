// A core made of plain multiply-adds, for fp32 and for GPUs with no bf16 matrix instruction. It is a register
// tile all the same: each value of B, broadcast from LDS, meets every row that the lane holds.
#pragma once

#include "../pack.h"

namespace gpu {

struct FmaCore {
    using Stored = float; // bf16 is widened once on its way into LDS, not at every use
    using Fragment = Pack<float, 4>;
    static constexpr int ROWS = 16, COLS = WAVE / 2, DEPTH = 4, GROUP_STRIDE = 16;
    static constexpr int PARTS = 8, PART_STRIDE = 1;
    static constexpr GemmTile LARGEST_TILE = TILE_128X128;

    DEVICE static int row(int of = lane()) { return of % 16; }
    DEVICE static int col(int of = lane()) { return of / 16 * 8; }
    DEVICE static int depth() { return 0; }
    DEVICE static int b_row() { return col(); }

    template <int M>
    DEVICE static void multiply(Run (&d)[M], const Fragment (&a)[M], Fragment b, int part) {
        UNROLLED(k, DEPTH)
            UNROLLED(m, M) d[m][part] += a[m][k] * b[k];
    }

    DEVICE static Fragment to_fragment(Run run, int k) {
        Fragment fragment;
        UNROLLED(i, DEPTH)
            fragment.words[i] = shuffle(bit_cast<uint32_t>(run[k % 8 + i]), row() + k / 8 * GROUP_STRIDE);
        return fragment;
    }
};

} // namespace gpu
