// Tiles in LDS: how they are laid out, how they get there, and how a wave multiplies by one. The GEMM and
// attention are both built from these.
#pragma once

#include "kernel.h"

namespace gpu {

constexpr int THREADS = 256,
              WAVES = THREADS / WAVE; // in a block that multiplies, unless its tile says otherwise

// What a load finds past the edge of a matrix.
enum class Edge {
    Repeat, // the last row or the last Pack again: free of branches, and right wherever the result is dropped
    Zero,
};

DEVICE uint32_t element_at(int row, int col, int stride) {
    return (row & 0xffff) * (stride & 0xffffff) + col; // a 24-bit multiply is fast
}

// Left free, the offset is widened outside the loop, and the load loses its scalar base address.
template <class T>
DEVICE const T *displaced(const T *origin, uint32_t elements) {
    uint32_t bytes = anchored(elements * uint32_t(sizeof(T)));
    return reinterpret_cast<const T *>(reinterpret_cast<const char *>(origin) + bytes);
}

DEVICE uint32_t mask_if(bool condition) { return anchored(condition ? ~0u : 0); }

// A corner of a row-major matrix in global memory. Offsets from it fit 32 bits, which saves registers.
template <class Real, bool ALIGNED>
struct Window {
    template <int N>
    using Loaded = Pack<Real, N>;

    const Real *origin;
    int stride, rows, cols;

    DEVICE Window from_col(int col) const { return {origin + col, stride, rows, cols - col}; }
    DEVICE void advance(size_t elements) { origin += elements; }
    DEVICE Real at(int row, int col) const { return origin[row * stride + col]; }

    template <Edge EDGE, int N>
    DEVICE Pack<Real, N> load(int row, int col) const {
        int near_row = min(row, rows - 1), near_col = min(col, cols - (ALIGNED ? N : 1));
        const Real *from = displaced(origin, element_at(near_row, near_col, stride));
        Pack<Real, N> packed = load_pack<ALIGNED, N>(from, cols - near_col);
        if constexpr (EDGE == Edge::Zero) {
            uint32_t keep = mask_if(row < rows && col < cols);
            UNROLLED(i, packed.WORDS) packed.words[i] &= keep;
        }
        return packed;
    }
};

// Only NF4 has anything to decode.
template <class Real, int N>
DEVICE Pack<Real, N> decoded(Pack<Real, N> packed) {
    return packed;
}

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
        UNROLLED(i, sizeof(Fragment) / 16)
            chunks[i] = memory_load<Pack<Stored, CHUNK>>(
                bytes + offset(own, {step.row, step.k + unsigned(i) * CHUNK}));
        return bit_cast<Fragment>(chunks);
    }
};

// Element i of each line, as Stored.
template <class Stored, class Real, int N, int LINES>
DEVICE Pack<Stored, LINES> column(const Pack<Real, N> (&lines)[LINES], int i) {
    Pack<Stored, LINES> turned;
    UNROLLED(w, turned.WORDS) {
        if constexpr (std::is_same_v<Stored, float>) {
            turned.words[w] = bit_cast<uint32_t>(lines[w][i]);
        } else {
            uint32_t even = lines[2 * w].words[i / 2], odd = lines[2 * w + 1].words[i / 2];
            turned.words[w] = i % 2 ? high_halves(even, odd) : low_halves(even, odd);
        }
    }
    return turned;
}

// A tile on its way from global memory to LDS, held in the block's registers so that the load overlaps with
// arithmetic. A TRANSPOSED one has k running down the rows of memory, and is turned as it is stored: LDS only
// ever holds one layout, and no core needs a transposing load.
template <class Real, int ROWS, int DEPTH, bool TRANSPOSED, bool ALIGNED, int BLOCK = THREADS,
          class Source = Window<Real, ALIGNED>, bool WHOLE_LINES = false>
struct Stage {
    using Stored = typename CoreFor<Real>::Stored;
    using Target = Tile<Stored, ROWS, DEPTH>;
    static constexpr int CHUNK = Target::CHUNK, PER_WORD = 4 / sizeof(Stored);

    // A thread's unit is a chunk from each of LINES consecutive rows of memory. Turned, that is one or two
    // words for each of CHUNK rows of the tile.
    static constexpr int WORDS = ROWS * DEPTH >= 2 * PER_WORD * CHUNK * BLOCK ? 2 : 1;
    static constexpr int LINES = TRANSPOSED ? WORDS * PER_WORD : 1;
    static constexpr int UNITS = ROWS * DEPTH / (CHUNK * LINES), PASSES = ceil_div(UNITS, BLOCK);
    static constexpr int WRITES = PASSES * (TRANSPOSED ? CHUNK : 1); // to LDS, by each thread
    typename Source::template Loaded<CHUNK> held[PASSES][LINES];
    unsigned thread = thread_index();

    // Four neighbouring threads always read neighbouring chunks: 64 bytes. For WHOLE_LINES, the other half of
    // a wave of 64 reads the 64 bytes after them.
    DEVICE static Position position(unsigned unit) {
        constexpr unsigned CHUNKS = WHOLE_LINES ? 8 : 4;
        unsigned chunk = unit % 4, line = unit / 4;
        if constexpr (WHOLE_LINES) chunk += unit / 32 % 2 * 4, line = unit / 64 * 8 + line % 8;
        if constexpr (TRANSPOSED)
            return {(line / (DEPTH / LINES) * CHUNKS + chunk) * CHUNK, line % (DEPTH / LINES) * LINES};
        else
            return {line % ROWS, (line / ROWS * CHUNKS + chunk) * CHUNK};
    }

    // The first panel may be left `gap` short: the depth that would have ended it begins the second.
    template <Edge EDGE = Edge::Repeat>
    DEVICE void fetch(Source source, int gap = 0) {
        UNROLLED(pass, PASSES) {
            Position own = position(thread), step = position(pass * BLOCK);
            UNROLLED(line, LINES) {
                int row = own.row + step.row, k = own.k + step.k + line;
                if (WHOLE_LINES && gap)
                    k = k >= Target::PANEL ? k - gap : k < Target::PANEL - gap ? k : DEPTH;
                held[pass][line] =
                    source.template load<EDGE, CHUNK>(TRANSPOSED ? k : row, TRANSPOSED ? row : k);
            }
        }
    }

    DEVICE void commit(Target &tile) const {
        UNROLLED(pass, PASSES) {
            if (UNITS % BLOCK && int(thread) >= UNITS - pass * BLOCK) break;
            Position own = position(thread), step = position(pass * BLOCK);
            Pack<Real, CHUNK> lines[LINES];
            UNROLLED(line, LINES) lines[line] = decoded(held[pass][line]);
            if constexpr (TRANSPOSED) {
                UNROLLED(i, CHUNK)
                    memory_store(tile.bytes + Target::offset(own, {step.row + i, step.k}),
                                 column<Stored>(lines, i));
            } else {
                memory_store(tile.bytes + Target::offset(own, step), widen<Stored>(lines[0]));
            }
        }
    }
};

// Rows that are not aligned are copied an element at a time, with no overlap and with zeros past every edge.
template <class Real, int ROWS, int DEPTH, bool TRANSPOSED, int BLOCK, class Source>
struct Stage<Real, ROWS, DEPTH, TRANSPOSED, false, BLOCK, Source> {
    using Stored = typename CoreFor<Real>::Stored;
    using Target = Tile<Stored, ROWS, DEPTH>;
    Source source;
    unsigned thread = thread_index();

    template <Edge = Edge::Repeat>
    DEVICE void fetch(Source window, int = 0) {
        source = window;
    }

    DEVICE void commit(Target &tile) const {
        constexpr int WIDTH = TRANSPOSED ? ROWS : DEPTH;
#pragma unroll 1
        for (int pass = 0; pass < ROWS * DEPTH / BLOCK; pass++) {
            int i = pass * BLOCK + thread, row = i / WIDTH, col = i % WIDTH;
            Real element = source.at(min(row, source.rows - 1), min(col, source.cols - 1));
            if (row >= source.rows || col >= source.cols) element = {};
            Position at = {unsigned(TRANSPOSED ? col : row), unsigned(TRANSPOSED ? row : col)};
            memory_store(tile.bytes + Target::offset(at), Stored(element));
        }
    }
};

// A part of B's tile n, counted from `first_row`, at depth k.
template <class Core, class BTile>
DEVICE typename Core::Fragment b_fragment(const BTile &b, int first_row, int n, int part, int k) {
    Position own = {unsigned(first_row + Core::b_row()), unsigned(Core::depth())};
    Position step = {unsigned(n * Core::COLS + part * Core::PART_STRIDE), unsigned(k)};
    return b.template fragment<typename Core::Fragment>(own, step);
}

// d += a b^T for one step of the core at depth k: the wave's M tiles of rows, against N tiles of b's rows
// from `first_row` on. If PACED, no fragment is loaded ahead of its turn.
template <class Core, bool PACED = false, int N, int M, class BTile>
DEVICE void multiply(Run (&d)[N][M], const typename Core::Fragment (&a)[M], const BTile &b, int first_row,
                     int k) {
    UNROLLED(n, N)
        UNROLLED(part, Core::PARTS) {
            Core::multiply(d[n], a, b_fragment<Core>(b, first_row, n, part, k), part);
            if constexpr (PACED) schedule_fence();
        }
}

// Ends a run of multiplies here. LLVM 19 would sink WMMAs into later blocks: their operands then spill, and
// in a divergent branch some of the lanes that they need are off.
template <int N, int M>
DEVICE void settle(Run (&d)[N][M]) {
    UNROLLED(n, N)
        UNROLLED(m, M)
            UNROLLED(i, RUN) d[n][m][i] = anchored(d[n][m][i]);
}

// Calls body(k) for each step of the core through DEPTH.
// The FMA core's steps are many and long, so they loop.
template <class Core, int DEPTH, class Body>
DEVICE void for_each_step(Body body) {
    if constexpr (std::is_same_v<Core, FmaCore>) {
#pragma unroll 1
        for (int k = 0; k < DEPTH; k += Core::DEPTH) body(k);
    } else {
#pragma unroll
        for (int k = 0; k < DEPTH; k += Core::DEPTH) body(k);
    }
}

} // namespace gpu
