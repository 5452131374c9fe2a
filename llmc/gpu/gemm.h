// The one GEMM: out = A B^T, tiled through two LDS buffers,
// with the next tiles in flight during the arithmetic.
//
// A Product names the element type (Real), says which operands are stored transposed and whether it can be
// ADAPTED, and has the epilogue: finish(place, row, col, run) gets each Run straight from the accumulators.
#pragma once

#include "launch.h"
#include "nf4.h"
#include "tile.h"
#include "tuner.h"

namespace gpu {

struct Gemm {
    const void *a, *b; // (rows, depth) and (cols, depth), or their transposes
    int rows, cols, depth;
    const float *scales = nullptr; // of b, if that is in NF4
    // An adapter's term: two more operands, stored the same way round, that go on `rank` deep.
    const void *more_a = nullptr, *more_b = nullptr;
    int rank = 0;
    // Split-K: if `partials` is set, each block goes `slice` deep and leaves its sum there.
    int slice = 0, slices = 1;
    float *partials = nullptr;
};

// The form of a Product whose b is in NF4.
template <class Product>
struct Coded : Product {};
template <class Product>
constexpr bool IS_CODED = false;
template <class Product>
constexpr bool IS_CODED<Coded<Product>> = true;

// One operand's rows from `first` on, for a block.
template <class Real, int ROWS, int DEPTH, bool TRANSPOSED, bool ALIGNED, int BLOCK, bool CODED = false,
          class Source = std::conditional_t<CODED, CodedWindow<Real>, Window<Real, ALIGNED>>>
struct Operand : Stage<Real, ROWS, DEPTH, TRANSPOSED, ALIGNED, BLOCK, Source> {
    Source next = {};

    DEVICE Operand(const void *matrix, int all_rows, int all_depth, int first, int k,
                   [[maybe_unused]] const float *scales = nullptr) {
        if constexpr (CODED)
            next.codes = static_cast<const uint8_t *>(matrix), next.scales = scales;
        else
            next.origin = static_cast<const Real *>(matrix);
        next.stride = TRANSPOSED ? all_rows : all_depth;
        (TRANSPOSED ? next.cols : next.rows) = all_rows - first;
        next.advance(TRANSPOSED ? size_t(k) * next.stride + first : size_t(first) * next.stride + k);
    }

    template <Edge EDGE>
    DEVICE void fetch_next(int depth) {
        (TRANSPOSED ? next.rows : next.cols) = depth;
        this->template fetch<EDGE>(next);
        next.advance(TRANSPOSED ? size_t(depth) * next.stride : depth);
    }
};

struct Assignment {
    unsigned slice, tile_row, tile_col;
};

// Blocks that share an L2 and run together take a patch of the output, BAND tiles high,
// so that they share both operands.
DEVICE Assignment assign(unsigned slices, unsigned tile_rows, unsigned tile_cols) {
    constexpr unsigned BAND = 8;
    unsigned tiles = tile_rows * tile_cols, per_chiplet = slices * tiles / CHIPLETS, block = block_index();
    if (block < per_chiplet * CHIPLETS) block = block % CHIPLETS * per_chiplet + block / CHIPLETS;
    unsigned tile = block % tiles, first = tile / (BAND * tile_cols) * BAND,
             within = tile - first * tile_cols;
    unsigned height = min(BAND, tile_rows - first);
    return {block / tiles, first + within % height, within / height};
}

constexpr int SMALL_TILE = 64; // each way: for thin products, and for all that are not aligned

// In bf16 a wave takes at least 64 x 64 of a larger tile, or loading its fragments would outweigh multiplying
// them. A small tile has too few Packs for all THREADS.
template <class Real, int ROWS, int COLS, bool ALIGNED>
constexpr int tile_threads(int wave_size) {
    if (ALIGNED && ROWS == SMALL_TILE) return THREADS / 2;
    if (std::is_same_v<Real, bf16> && ROWS == 128) return 4 * wave_size;
    return COLS == 256 ? 2 * THREADS : THREADS;
}

template <class Product, int ROWS, int COLS, bool ALIGNED>
DEVICE void multiply_tile(const Gemm &gemm, const Product &product) {
    using Real = typename Product::Real;
    using Core = CoreFor<Real>;
    constexpr int DEPTH = 64 / sizeof(typename Core::Stored);
    constexpr int BLOCK = tile_threads<Real, ROWS, COLS, ALIGNED>(WAVE);
    constexpr int WAVE_COLS = min(COLS / 2, 64), WAVES_ACROSS = COLS / WAVE_COLS;
    constexpr int WAVE_ROWS = ROWS / (BLOCK / WAVE / WAVES_ACROSS);
    constexpr int M = WAVE_ROWS / Core::ROWS, N = WAVE_COLS / Core::COLS;
    // Left free, the scheduler loads so many fragments of this size ahead that the sums spill.
    constexpr bool PACED = sizeof(typename Core::Fragment) > 16;
    using A = Operand<Real, ROWS, DEPTH, Product::A_TRANSPOSED, ALIGNED, BLOCK>;
    using B = Operand<Real, COLS, DEPTH, Product::B_TRANSPOSED, ALIGNED, BLOCK, IS_CODED<Product>>;
    using PlainB = Operand<Real, COLS, DEPTH, Product::B_TRANSPOSED, ALIGNED, BLOCK>;
    struct Buffer {
        typename A::Target a;
        typename B::Target b;
    };
    auto &buffers = shared<Buffer[2]>();

    Assignment own_tile = assign(gemm.slices, ceil_div(gemm.rows, ROWS), ceil_div(gemm.cols, COLS));
    int slice = own_tile.slice, first_k = slice * gemm.slice;
    int first_row = own_tile.tile_row * ROWS, first_col = own_tile.tile_col * COLS;
    int wave_row = wave() / WAVES_ACROSS * WAVE_ROWS, wave_col = wave() % WAVES_ACROSS * WAVE_COLS;
    A a(gemm.a, gemm.rows, gemm.depth, first_row, first_k);
    B b(gemm.b, gemm.cols, gemm.depth, first_col, first_k, gemm.scales);

    Run sums[N][M] = {};
    auto multiply_buffer = [&](const Buffer &buffer) INLINE {
        for_each_step<Core, DEPTH>([&](int k) INLINE {
            typename Core::Fragment rows[M];
            Position own = {unsigned(wave_row + Core::row()), unsigned(Core::depth())};
            UNROLLED(m, M)
                rows[m] = buffer.a.template fragment<typename Core::Fragment>(
                    own, {unsigned(m * Core::ROWS), unsigned(k)});
            multiply<Core, PACED>(sums, rows, buffer.b, wave_col, k);
        });
    };
    auto commit = [&](Buffer &buffer) INLINE {
        a.commit(buffer.a);
        b.commit(buffer.b);
        barrier(); // this buffer is full, and every wave is done with the other
    };
    auto step = [&](const Buffer &current, Buffer &next) INLINE {
        a.template fetch_next<Edge::Repeat>(DEPTH);
        b.template fetch_next<Edge::Repeat>(DEPTH);
        schedule_fence(); // to save registers, the compiler would sink the loads to where they are needed
        multiply_buffer(current);
        schedule_fence();
        commit(next);
    };

    // The first tile takes the odd depth, which leaves the main loop with no edge to test.
    int depth = min(gemm.slice, gemm.depth - first_k), whole_tiles = (depth - 1) / DEPTH;
    a.template fetch_next<Edge::Zero>(depth - whole_tiles * DEPTH);
    b.template fetch_next<Edge::Zero>(depth - whole_tiles * DEPTH);
    commit(buffers[0]);
#pragma unroll 1
    for (int left = whole_tiles; left > 0; left -= 2) { // in pairs, so that every LDS address is fixed
        step(buffers[0], buffers[1]);
        if (left > 1) step(buffers[1], buffers[0]);
    }

    // The last tile is still to be multiplied. An adapter's tiles follow it, in the last slice alone.
    int rank = Product::ADAPTED && slice == gemm.slices - 1 ? gemm.rank : 0;
#pragma unroll 1
    for (int k = 0, current = whole_tiles % 2;; k += DEPTH, current ^= 1) {
        multiply_buffer(buffers[current]);
        settle(sums);
        if (k >= rank) break;
        A more_a(gemm.more_a, gemm.rows, rank, first_row, k);
        PlainB more_b(gemm.more_b, gemm.cols, rank, first_col, k);
        // Or their addresses would be worked out early, and take registers from the main loop.
        more_a.thread = more_b.thread = anchored(thread_index());
        more_a.template fetch_next<Edge::Zero>(min(rank - k, DEPTH));
        more_b.template fetch_next<Edge::Zero>(min(rank - k, DEPTH));
        more_a.commit(buffers[current ^ 1].a);
        more_b.commit(buffers[current ^ 1].b);
        barrier();
    }

    UNROLLED(m, M)
        UNROLLED(n, N) {
            int row = first_row + wave_row + m * Core::ROWS + Core::row();
            int col = first_col + wave_col + n * Core::COLS + Core::col();
            if (row >= gemm.rows || col >= gemm.cols) continue;
            if (gemm.partials)
                Place<ALIGNED>(size_t(slice) * gemm.rows + row, col, gemm.cols)
                    .template store<float>(gemm.partials, sums[n][m]);
            else
                product.finish(Place<ALIGNED>(row, col, gemm.cols), row, col, sums[n][m]);
        }
}

// A tile too large for this family is left empty. The tuner never chooses it.
template <class Product, int ROWS, int COLS, bool ALIGNED>
KERNEL(COLS == 256 ? 2 * THREADS : THREADS)
gemm_kernel([[maybe_unused]] Gemm gemm, [[maybe_unused]] Product product) {
    constexpr GemmTile TILE = COLS == 256 ? TILE_256X256 : ROWS == 256 ? TILE_256X128 : TILE_128X128;
    if constexpr (TILE <= CoreFor<typename Product::Real>::LARGEST_TILE)
        multiply_tile<Product, ROWS, COLS, ALIGNED>(gemm, product);
}

// Adds the slices of a split GEMM in order, and finishes as the GEMM would have.
template <class Product, bool ALIGNED>
KERNEL(THREADS)
join_slices_kernel(Gemm gemm, Product product) {
    unsigned runs_in_row = ceil_div(gemm.cols, RUN), run = block_index() * THREADS + thread_index();
    int row = run / runs_in_row, col = run % runs_in_row * RUN;
    if (row >= gemm.rows) return;
    Run sum = {};
    for (int slice = 0; slice < gemm.slices; slice++)
        sum += Place<ALIGNED>(size_t(slice) * gemm.rows + row, col, gemm.cols)
                   .template load<float>(gemm.partials);
    product.finish(Place<ALIGNED>(row, col, gemm.cols), row, col, sum);
}

inline size_t count_tiles(const Gemm &gemm, int rows, int cols) {
    return size_t(ceil_div(gemm.rows, rows)) * ceil_div(gemm.cols, cols);
}

// A weight gradient has few tiles and a great depth, so it is cut along k until it fills the GPU. The cut
// does not depend on the tile shape, so every shape gives the same bits.
inline void split_depth(Gemm &gemm) {
    constexpr int LEAST_SLICE = 384, WHOLE_TILES = 32;
    size_t wanted = 2 * context.compute_units / count_tiles(gemm, 128, 128);
    size_t room = context.workspace_floats / (size_t(gemm.rows) * gemm.cols);
    int slices = max(1, min(int(min(wanted, room)), gemm.depth / LEAST_SLICE));
    gemm.slice = ceil_div(ceil_div(gemm.depth, slices), WHOLE_TILES) * WHOLE_TILES;
    gemm.slices = ceil_div(gemm.depth, gemm.slice);
    if (gemm.slices > 1) gemm.partials = context.workspace;
}

template <int ROWS, int COLS, bool ALIGNED, class Product>
void launch_tiles(const char *name, Gemm gemm, Product product) {
    launch(name, gemm_kernel<Product, ROWS, COLS, ALIGNED>, count_tiles(gemm, ROWS, COLS) * gemm.slices,
           tile_threads<typename Product::Real, ROWS, COLS, ALIGNED>(context.wave_size), gemm, product);
}

template <bool ALIGNED, class Product>
void launch_best_tiles(const char *name, Gemm gemm, Product product) {
    if constexpr (!ALIGNED) {
        launch_tiles<SMALL_TILE, SMALL_TILE, false>(name, gemm, product);
    } else if constexpr (std::is_same_v<typename Product::Real, float>) {
        launch_tiles<128, 128, true>(name, gemm, product);
    } else {
        TileChoice choice(name, IS_CODED<Product>, gemm.rows, gemm.cols, gemm.depth);
        switch (choice.tile) {
        case TILE_256X256: launch_tiles<256, 256, true>(name, gemm, product); break;
        case TILE_256X128: launch_tiles<256, 128, true>(name, gemm, product); break;
        default: launch_tiles<128, 128, true>(name, gemm, product);
        }
    }
}

template <bool ALIGNED, class Product>
void join_slices(const char *name, Gemm gemm, Product product) {
    if (!gemm.partials) return;
    size_t runs = size_t(gemm.rows) * ceil_div(gemm.cols, RUN);
    launch(name, join_slices_kernel<Product, ALIGNED>, ceil_div(runs, THREADS), THREADS, gemm, product);
}

template <bool ALIGNED, class Product>
void launch_gemm(const char *name, Gemm gemm, Product product) {
    split_depth(gemm);
    if (!gemm.scales)
        launch_best_tiles<ALIGNED>(name, gemm, product);
    else if constexpr (Product::ADAPTED)
        launch_best_tiles<ALIGNED>(name, gemm, Coded<Product>{product});
    join_slices<ALIGNED>(name, gemm, product);
}

// For a product with few rows or few columns. The same cut gives twice as many of these blocks, and so keeps
// as many loads in flight.
template <bool ALIGNED, class Product>
void launch_thin_gemm(const char *name, Gemm gemm, Product product) {
    split_depth(gemm);
    launch_tiles<SMALL_TILE, SMALL_TILE, ALIGNED>(name, gemm, product);
    join_slices<ALIGNED>(name, gemm, product);
}

} // namespace gpu
