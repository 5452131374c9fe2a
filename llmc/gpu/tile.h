// Tiles in LDS: how they are laid out, how they get there, and how a wave multiplies by one. The GEMM and
// attention are both built from these.
#pragma once

#include "kernel.h"

namespace gpu {

constexpr int THREADS = 256, WAVES = THREADS / WAVE; // in a block that multiplies

// What a load finds past the edge of a matrix.
enum class Edge {
    Repeat, // the last row or the last Pack again: free of branches, and right wherever the result is dropped
    Zero,
};

// A corner of a row-major matrix in global memory. Offsets from it fit 32 bits, which saves registers.
template <class Real, bool ALIGNED>
struct Window {
    const Real *origin;
    int stride, rows, cols;

    template <Edge EDGE, int N>
    DEVICE Pack<Real, N> load(int row, int col) const {
        int near_row = min(row, rows - 1), near_col = min(col, cols - (ALIGNED ? N : 1));
        uint32_t bytes = uint32_t(near_row * stride + near_col) * uint32_t(sizeof(Real));
        auto from = reinterpret_cast<const Real *>(reinterpret_cast<const char *>(origin) + bytes);
        Pack<Real, N> packed = load_pack<ALIGNED, N>(from, cols - near_col);
        if constexpr (EDGE == Edge::Zero)
            UNROLL for (uint32_t &word : packed.words) word = row < rows && col < cols ? word : 0;
        return packed;
    }
};

struct Position {
    unsigned row, k;
};

// ROWS x DEPTH, with k contiguous, cut into panels whose rows are 64 bytes. There is no padding: the 16-byte
// chunks are swizzled, so that neither staging nor any core's fragment loads meet a bank conflict.
template <class Stored, int ROWS, int DEPTH>
struct Tile {
    static constexpr int CHUNK = 16 / sizeof(Stored), PANEL = 4 * CHUNK;
    static_assert(DEPTH % PANEL == 0);
    alignas(128) char bytes[ROWS * DEPTH * sizeof(Stored)];

    DEVICE static unsigned offset(Position p) {
        unsigned swizzle = (p.row >> 1 & 3) ^ (p.row >> 3 & 1) * 6 ^ (p.row >> 4 & 1) * 2;
        return p.k / PANEL * ROWS * 64 +
               ((p.row * 64 + p.k % PANEL * unsigned(sizeof(Stored))) ^ swizzle * 16);
    }

    // The offset of own + step, which have no set bit in common. The swizzle is linear, so it splits into a
    // few registers that depend on the lane and constants that fold into the instruction.
    DEVICE static unsigned offset(Position own, Position step) {
        return (offset(own) ^ offset(step) % 128) + offset(step) / 128 * 128;
    }

    template <class Fragment>
    DEVICE Fragment fragment(Position own, Position step) const {
        Pack<Stored, CHUNK> chunks[sizeof(Fragment) / 16];
        UNROLL for (unsigned i = 0; i < sizeof(Fragment) / 16; i++) chunks[i] =
            shared_load<Pack<Stored, CHUNK>>(bytes + offset(own, {step.row, step.k + i * CHUNK}));
        return bit_cast<Fragment>(chunks);
    }
};

// A tile on its way from global memory to LDS, held in the block's registers so that the load overlaps with
// arithmetic. A TRANSPOSED one has k running down the rows of memory, and is turned as it is stored: LDS only
// ever holds one layout, and no core needs a transposing load.
template <class Real, int ROWS, int DEPTH, bool TRANSPOSED>
struct Stage {
    using Stored = typename CoreFor<Real>::Stored;
    using Target = Tile<Stored, ROWS, DEPTH>;
    static constexpr int CHUNK = Target::CHUNK, PER_WORD = 4 / sizeof(Stored);

    // A thread's unit is a chunk from each of LINES consecutive rows of memory. Turned, that is one or two
    // words for each of CHUNK rows of the tile.
    static constexpr int WORDS = ROWS * DEPTH >= 2 * PER_WORD * CHUNK * THREADS ? 2 : 1;
    static constexpr int LINES = TRANSPOSED ? WORDS * PER_WORD : 1;
    static constexpr int UNITS = ROWS * DEPTH / (CHUNK * LINES), PASSES = ceil_div(UNITS, THREADS);
    Pack<Real, CHUNK> held[PASSES][LINES];

    // Four neighbouring threads always read neighbouring chunks.
    DEVICE static Position position(unsigned unit) {
        unsigned chunk = unit % 4, line = unit / 4;
        if constexpr (TRANSPOSED)
            return {(line / (DEPTH / LINES) * 4 + chunk) * CHUNK, line % (DEPTH / LINES) * LINES};
        else
            return {line % ROWS, (line / ROWS * 4 + chunk) * CHUNK};
    }

    template <Edge EDGE = Edge::Repeat, class Source>
    DEVICE void fetch(Source source) {
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            Position own = position(thread_index()), step = position(pass * THREADS);
            int row = own.row + step.row, k = own.k + step.k;
            UNROLL for (int line = 0; line < LINES; line++) held[pass][line] =
                source.template load<EDGE, CHUNK>(TRANSPOSED ? k + line : row, TRANSPOSED ? row : k);
        }
    }

    DEVICE void commit(Target &tile) const {
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            if (UNITS % THREADS && int(thread_index()) >= UNITS - pass * THREADS) break;
            Position own = position(thread_index()), step = position(pass * THREADS);
            if constexpr (TRANSPOSED) {
                UNROLL for (int i = 0; i < CHUNK; i++) shared_store(
                    tile.bytes + Target::offset(own, {step.row + i, step.k}), column(held[pass], i));
            } else {
                shared_store(tile.bytes + Target::offset(own, step), widen<Stored>(held[pass][0]));
            }
        }
    }

    // Element i of each line.
    DEVICE static auto column(const Pack<Real, CHUNK> (&lines)[LINES], int i) {
        Pack<Stored, LINES> turned;
        UNROLL for (int w = 0; w < WORDS; w++) {
            if constexpr (PER_WORD == 1) {
                turned.words[w] = bit_cast<uint32_t>(lines[w][i]);
            } else {
                uint32_t even = lines[2 * w].words[i / 2], odd = lines[2 * w + 1].words[i / 2];
                turned.words[w] = i % 2 ? high_halves(even, odd) : low_halves(even, odd);
            }
        }
        return turned;
    }
};

// d += a b^T for one step of the core at depth k: the wave's M tiles of rows, against N tiles of b's rows
// from `first_row` on.
template <class Core, int N, int M, class BTile>
DEVICE void multiply(Run (&d)[N][M], const typename Core::Fragment (&a)[M], const BTile &b, int first_row,
                     int k) {
    Position own = {unsigned(first_row + Core::b_row()), unsigned(Core::depth())};
    UNROLL for (int n = 0; n < N; n++) UNROLL for (int part = 0; part < Core::PARTS; part++) {
        Position step = {unsigned(n * Core::COLS + part * Core::PART_STRIDE), unsigned(k)};
        Core::multiply(d[n], a, b.template fragment<typename Core::Fragment>(own, step), part);
    }
}

// Calls body(k) for each step of the core through DEPTH. The FMA core's steps are many and long, so they
// loop.
template <class Core, int DEPTH, class Body>
DEVICE void for_each_step(Body body) {
    if constexpr (std::is_same_v<Core, FmaCore>) {
        ROLLED for (int k = 0; k < DEPTH; k += Core::DEPTH) body(k);
    } else {
        UNROLL for (int k = 0; k < DEPTH; k += Core::DEPTH) body(k);
    }
}

} // namespace gpu
