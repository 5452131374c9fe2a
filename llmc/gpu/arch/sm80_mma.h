// NVIDIA sm_80 and later: mma.sync m16n8k16.
//
// The instruction gives a lane two columns of rows r and r + 8, so it serves two tiles of A at once. Four of
// them, on interleaved rows of B, make a Run. Four more go twice as deep, so that an operand is one 16-byte
// load; that visits k out of order, but equally for A and B.
#pragma once

#include "../pack.h"

namespace gpu {

struct MatrixCore {
    using Stored = bf16;
    using Fragment = Pack<bf16, 8>;
    static constexpr int ROWS = 8, COLS = 32, DEPTH = 32, GROUP_STRIDE = 1;
    static constexpr int PARTS = 4, PART_STRIDE = 2;
    static constexpr GemmTile LARGEST_TILE = TILE_256X128;

    DEVICE static int row(int of = lane()) { return of / 4; }
    DEVICE static int col(int of = lane()) { return of % 4 * 8; }
    DEVICE static int depth() { return col(); }
    DEVICE static int b_row() { return row() / 2 * 8 + row() % 2; }

    template <int M>
    DEVICE static void multiply(Run (&d)[M], const Fragment (&a)[M], Fragment b, int part) {
        static_assert(M % 2 == 0);
        int j = 2 * part;
#pragma unroll
        for (int w = 0; w < 4; w += 2)
#pragma unroll
            for (int m = 0; m < M; m += 2)
                mma_m16n8k16(d[m][j], d[m][j + 1], d[m + 1][j], d[m + 1][j + 1], a[m].words[w],
                             a[m + 1].words[w], a[m].words[w + 1], a[m + 1].words[w + 1], b.words[w],
                             b.words[w + 1]);
    }

    DEVICE static Fragment to_fragment(Run run, int) { return pack<bf16>(run); }
};

} // namespace gpu
