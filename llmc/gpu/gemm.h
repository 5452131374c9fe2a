// The one GEMM: out = A B^T, tiled through two LDS buffers,
// with the next tiles in flight during the arithmetic.
//
// A Product names the element type (Real), says which operands are stored transposed and whether it can be
// ADAPTED, and has the epilogue: finish(place, row, col, run, inputs) gets each Run straight from the
// accumulators, with the same Run of each tensor that inputs() lists. The tuner tells its calls apart by
// epilogue().
#pragma once

#include "epilogue.h"
#include "launch.h"
#include "nf4.h"
#include "tile.h"
#include "tuner.h"
#include "workspace.h"

namespace gpu {

struct Gemm {
    const void *a, *b; // (rows, depth) and (cols, depth), or their transposes
    int rows, cols, depth;
    // Experts share out the rows, and each has its own b. In a weight's gradient, whose a is transposed, they
    // share out the depth, and each has its own output.
    Groups groups = {};
    const float *scales = nullptr; // of b, if that is in NF4
    // An adapter's term: two more operands, stored the same way round, that go on `rank` deep.
    const void *more_a = nullptr, *more_b = nullptr;
    int rank = 0;
    void *unpacked = nullptr; // room to decode b into first
    int chiplets = 1;
    GemmPiece piece = {};      // what one launch does
    float *partials = nullptr; // (slices, the piece's rows, cols), if it has more than one slice
    unsigned *counters = nullptr;
};

// The form of a Product whose b is in NF4.
template <class Product>
struct Coded : Product {};
template <class Product>
struct Uncoded : Exactly<Product> {};
template <class Product>
struct Uncoded<Coded<Product>> : Exactly<Product> {};
template <class Product>
constexpr bool IS_CODED = !std::is_same_v<Product, typename Uncoded<Product>::Type>;

// The depth of one of a Tile's panels. A DEEP tile has two, so that its loads are whole cache lines.
template <class Real>
constexpr int PANEL_DEPTH = 64 / sizeof(typename CoreFor<Real>::Stored);

// One operand's rows from `first` on, for a block.
template <class Real, int ROWS, int DEPTH, bool TRANSPOSED, bool ALIGNED, int BLOCK, bool CODED = false,
          class Source = std::conditional_t<CODED, CodedWindow<Real>, Window<Real, ALIGNED>>>
struct Operand : Stage<Real, ROWS, DEPTH, TRANSPOSED, ALIGNED, BLOCK, Source, (DEPTH > PANEL_DEPTH<Real>)> {
    Source next = {};

    DEVICE Operand(const void *matrix, int all_rows, int all_depth, int first, int k, int expert = 0,
                   [[maybe_unused]] const float *scales = nullptr) {
        if constexpr (CODED)
            next.codes = static_cast<const uint8_t *>(matrix), next.scales = scales;
        else
            next.origin = static_cast<const Real *>(matrix);
        next.stride = TRANSPOSED ? all_rows : all_depth;
        (TRANSPOSED ? next.cols : next.rows) = all_rows - first;
        size_t line = size_t(expert) * (TRANSPOSED ? all_depth : all_rows) + (TRANSPOSED ? k : first);
        next.advance(line * next.stride + (TRANSPOSED ? first : k));
    }

    template <Edge EDGE>
    DEVICE void fetch_next(int depth, int gap = 0) {
        (TRANSPOSED ? next.rows : next.cols) = depth;
        this->template fetch<EDGE>(next, gap);
        move(depth);
    }

    DEVICE void move(ptrdiff_t depth) { next.advance(TRANSPOSED ? depth * next.stride : depth); }
};

template <bool ALIGNED>
DEVICE Place<ALIGNED> partial_place(const Gemm &gemm, int slice, int row, int col) {
    return {size_t(slice) * gemm.piece.rows + (row - gemm.piece.first_row), col, gemm.cols};
}

struct Assignment {
    unsigned slice, tile_row, tile_col;
};

// Blocks that share an L2 and run together take a patch of the output, BAND tiles high,
// so that they share both operands.
DEVICE Assignment assign(unsigned slices, unsigned tile_rows, unsigned tile_cols, unsigned chiplets) {
    constexpr unsigned BAND = 8;
    unsigned tiles = tile_rows * tile_cols, per_chiplet = slices * tiles / chiplets, block = block_index();
    if (block < per_chiplet * chiplets) block = block % chiplets * per_chiplet + block / chiplets;
    unsigned tile = block % tiles, first = tile / (BAND * tile_cols) * BAND,
             within = tile - first * tile_cols;
    unsigned height = min(BAND, tile_rows - first);
    return {block / tiles, first + within % height, within / height};
}

// What one block multiplies.
struct Share {
    int slice, first_k, depth;
    int first_row, end_row, first_col;
    int expert; // whose b it takes
};

// The host never learns how many rows an expert has. So expert e gets the tiles from starts[e] / ROWS + e on,
// which are always enough, and a block that finds no rows of its own leaves at once.
template <class Product, int ROWS, int COLS>
DEVICE Share share_of_block(const Gemm &gemm) {
    GemmPiece piece = gemm.piece;
    Assignment own =
        assign(piece.slices, ceil_div(piece.rows, ROWS), ceil_div(gemm.cols, COLS), gemm.chiplets);
    int slice = own.slice, tile = own.tile_row, first_k = slice * piece.slice;
    Share share = {slice,
                   first_k,
                   min(piece.slice, gemm.depth - first_k),
                   piece.first_row + tile * ROWS,
                   gemm.rows,
                   int(own.tile_col * COLS),
                   0};
    const int32_t *starts = gemm.groups.starts;
    if (!starts) return share;
    auto start = [&](int expert) INLINE { return int(uniform(starts[expert])); };
    if constexpr (Product::A_TRANSPOSED) {
        share.first_k = start(slice), share.depth = start(slice + 1) - share.first_k;
    } else {
        auto first_tile = [&](int e) INLINE { return int(unsigned(start(e)) / ROWS) + e; };
        int e = first_where(1, gemm.groups.E, [&](int later) INLINE { return first_tile(later) > tile; }) - 1;
        share.first_row = start(e) + (tile - first_tile(e)) * ROWS, share.end_row = start(e + 1);
        share.expert = e;
    }
    return share;
}

// Rows are usually a multiple of 512 bytes apart, so blocks that kept to the same k would all load from the
// same few memory channels. Instead each band of rows starts one channel further along its depth, and wraps
// round. A band is as high as the largest tile, so every tile adds the same terms in the same order.
template <class Real>
DEVICE int stagger(const Share &share) {
    constexpr unsigned BAND = 256, CHANNEL = 256 / sizeof(Real), DEEPEST_TILE = 64;
    if (share.depth % DEEPEST_TILE) return 0;
    return share.first_row / BAND % max(share.depth / CHANNEL, 1u) * CHANNEL;
}

constexpr int SMALL_TILE = 64; // each way: for thin GEMMs, and for all that are not aligned

// A thin GEMM is so short that a second launch, to add up its slices, would be a large part of it.
template <int ROWS, bool ALIGNED>
constexpr bool JOINS_ITSELF = ALIGNED && ROWS == SMALL_TILE;
constexpr int THIN_WAVES = 4; // in a block, at most

// Each wave stores its slice's sums. The last to finish gets true, and in `sums` the total of all the slices.
// It adds them in their order, so the bits do not depend on which wave that is.
template <int N, int M>
DEVICE bool join_slices(const Gemm &gemm, const Share &share, Spread at, Run (&sums)[N][M]) {
    constexpr int PAIRS = RUN / 2; // no coherent access is wider, so the same pair of each Run lies together
    GemmPiece piece = gemm.piece;
    auto address = [&](int slice, int m, int n, int pair) INLINE {
        unsigned row = min(at.row(m), at.rows - 1) - piece.first_row, run = min(at.col(n), at.cols - 1) / RUN;
        return reinterpret_cast<uint64_t *>(gemm.partials) +
               (slice * PAIRS + pair) * (at.cols / RUN * piece.rows) + (run * piece.rows + row);
    };
    UNROLLED(m, M)
        UNROLLED(n, N) {
            if (at.has(m, n))
                UNROLLED(pair, PAIRS)
                    coherent_store(address(share.slice, m, n, pair), gpu::piece<uint64_t>(sums[n][m], pair));
            sums[n][m] = {};
        }
    int tile = (share.first_row - piece.first_row) / SMALL_TILE * ceil_div(at.cols, SMALL_TILE) +
               share.first_col / SMALL_TILE;
    if (!is_last_to_arrive(gemm.counters + tile * THIN_WAVES + wave(), piece.slices)) return false;
#pragma unroll 1
    for (int slice = 0; slice < piece.slices; slice++) {
        uint64_t loaded[N][M][PAIRS];
        UNROLLED(m, M)
            UNROLLED(n, N)
                UNROLLED(pair, PAIRS) loaded[n][m][pair] = coherent_load(address(slice, m, n, pair));
        schedule_fence();
        UNROLLED(m, M)
            UNROLLED(n, N) sums[n][m] += bit_cast<Run>(loaded[n][m]);
    }
    return true;
}

// In bf16 a wave takes at least 64 x 64 of a larger tile, or loading its fragments would outweigh multiplying
// them. A small tile has too few Packs for all THREADS.
template <class Real, int ROWS, int COLS, bool ALIGNED>
constexpr int tile_threads(int wave_size) {
    if (ALIGNED && ROWS == SMALL_TILE) return THREADS / 2;
    return ALIGNED && std::is_same_v<Real, bf16> ? ROWS / 32 * wave_size : THREADS;
}

template <class Product, int ROWS, int COLS, bool ALIGNED>
DEVICE void multiply_tile(const Gemm &gemm, const Product &product) {
    using Real = typename Product::Real;
    using Core = CoreFor<Real>;
    constexpr int PANEL = PANEL_DEPTH<Real>;
    constexpr bool DEEP = ROWS == 256 && WAVE == 64; // on CDNA, as the FMA core has no such tile
    constexpr int DEPTH = DEEP ? 2 * PANEL : PANEL;
    constexpr int BLOCK = tile_threads<Real, ROWS, COLS, ALIGNED>(WAVE);
    // With few registers, fp32 has one operand in flight at a time, each for half a panel.
    constexpr bool CRAMPED = FEW_REGISTERS && ROWS == 128 && std::is_same_v<Real, float>;
    constexpr int SWEEP = CRAMPED ? PANEL / 2 : PANEL;
    // The FMA core reads eight fragments for each tile of columns, and one for each tile of rows.
    constexpr bool TALL = std::is_same_v<Core, FmaCore>;
    constexpr int WAVE_COLS = TALL ? max(Core::COLS, COLS / (BLOCK / WAVE)) : min(COLS / 2, 64);
    constexpr int WAVES_ACROSS = COLS / WAVE_COLS;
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
    constexpr int BUFFERS = DEEP ? 1 : 2;
    auto &buffers = shared<Buffer[BUFFERS]>();

    const Share share = share_of_block<Product, ROWS, COLS>(gemm);
    if (share.first_row >= share.end_row || share.depth == 0) return;
    int wave_row = wave() / WAVES_ACROSS * WAVE_ROWS, wave_col = wave() % WAVES_ACROSS * WAVE_COLS;
    // The blocks of a transposed operand read different columns of it, and so different channels already.
    constexpr bool STAGGERS = ALIGNED && !Product::A_TRANSPOSED;
    int skipped = STAGGERS ? stagger<Real>(share) : 0;
    A a(gemm.a, share.end_row, gemm.depth, share.first_row, share.first_k + skipped);
    B b(gemm.b, gemm.cols, gemm.depth, share.first_col, share.first_k + skipped, share.expert, gemm.scales);

    Run sums[N][M] = {};
    using Fragment = typename Core::Fragment;
    auto read_rows = [&](Fragment(&rows)[M], const Buffer &buffer, int k) INLINE {
        Position own = {unsigned(wave_row + Core::row()), unsigned(Core::depth())};
        UNROLLED(m, M)
            rows[m] = buffer.a.template fragment<Fragment>(own, {unsigned(m * Core::ROWS), unsigned(k)});
    };
    // Multiplies a panel from depth `first` on, or if CRAMPED and in the main loop, half of one.
    auto sweep = [&](const Buffer &buffer, int first, auto is_last) INLINE {
        constexpr bool LAST = decltype(is_last)::value;
        for_each_step<Core, LAST ? PANEL : SWEEP>([&](int k) INLINE {
            Fragment rows[M];
            read_rows(rows, buffer, first + k);
            multiply<Core, PACED || (CRAMPED && LAST)>(sums, rows, buffer.b, wave_col, first + k);
        });
    };
    // With few registers, the addresses in LDS and those of NF4 are worked out afresh in each step.
    auto commit = [&](auto operand, auto &tile) INLINE {
        if constexpr (FEW_REGISTERS) operand.thread = anchored(operand.thread);
        operand.commit(tile);
    };
    auto step = [&](const Buffer &current, Buffer &next) INLINE {
        // The barrier says that this buffer is full, and that every wave is done with the other.
        if constexpr (!EARLY_LOADS) barrier();
        if constexpr (FEW_REGISTERS && IS_CODED<Product>) b.thread = anchored(thread_index());
        a.template fetch_next<Edge::Repeat>(DEPTH);
        if constexpr (!CRAMPED) b.template fetch_next<Edge::Repeat>(DEPTH);
        schedule_fence(); // to save registers, the compiler would sink the loads to where they are needed
        if constexpr (EARLY_LOADS) barrier();
        sweep(current, 0, std::false_type());
        if constexpr (DEEP) {
            // There is no other. The second panel moves to registers, and is multiplied as it is overwritten.
            Fragment rows[M], cols[N][Core::PARTS];
            read_rows(rows, current, PANEL);
            UNROLLED(n, N)
                UNROLLED(part, Core::PARTS)
                    cols[n][part] = b_fragment<Core>(current.b, wave_col, n, part, PANEL);
            schedule_fence();
            barrier();
            schedule_fence();
            UNROLLED(n, N)
                UNROLLED(part, Core::PARTS) Core::multiply(sums[n], rows, cols[n][part], part);
            a.commit(next.a);
            b.commit(next.b);
            Core::template interleave<M * N * Core::PARTS, A::WRITES + B::WRITES>();
            schedule_fence();
        } else {
            schedule_fence();
            commit(a, next.a);
            if constexpr (CRAMPED) {
                b.template fetch_next<Edge::Repeat>(DEPTH);
                schedule_fence();
                sweep(current, SWEEP, std::false_type());
                schedule_fence();
            }
            commit(b, next.b);
        }
    };

    // The first panel takes the odd depth, which leaves the main loop with no edge to test, and gives every
    // tile the same panels.
    int whole_tiles = (share.depth - 1) / DEPTH, odd = share.depth - whole_tiles * DEPTH,
        gap = DEEP ? -odd & (PANEL - 1) : 0;
    a.template fetch_next<Edge::Zero>(odd, gap);
    b.template fetch_next<Edge::Zero>(odd, gap);
    a.commit(buffers[0].a);
    b.commit(buffers[0].b);
#pragma unroll 1
    for (int left = whole_tiles; left > 0; left -= BUFFERS) { // so that every LDS address is fixed
        step(buffers[0], buffers[BUFFERS - 1]);
        if (STAGGERS && left == skipped / DEPTH + 1) a.move(-share.depth), b.move(-share.depth);
        if (!DEEP && left > 1) step(buffers[BUFFERS - 1], buffers[0]);
    }

    // The last tile is still to be multiplied. An adapter's tiles follow it, in the last slice alone.
    int rank = Product::ADAPTED && share.slice == gemm.piece.slices - 1 ? gemm.rank : 0;
#pragma unroll 1
    for (int k = 0, current = whole_tiles % BUFFERS;; k += DEPTH) {
        barrier();
        sweep(buffers[current], 0, std::true_type());
        if constexpr (DEEP) {
            settle(sums); // both panels' fragments at once would spill
            schedule_fence();
            sweep(buffers[current], PANEL, std::true_type());
        }
        settle(sums);
        if (k >= rank) break;
        A more_a(gemm.more_a, share.end_row, rank, share.first_row, k);
        PlainB more_b(gemm.more_b, gemm.cols, rank, share.first_col, k, share.expert);
        // Or their addresses would be worked out early, and take registers from the main loop.
        more_a.thread = more_b.thread = anchored(thread_index());
        more_a.template fetch_next<Edge::Zero>(min(rank - k, DEPTH));
        more_b.template fetch_next<Edge::Zero>(min(rank - k, DEPTH));
        if constexpr (DEEP) barrier();
        current ^= BUFFERS - 1;
        more_a.commit(buffers[current].a);
        more_b.commit(buffers[current].b);
    }

    unsigned thread = anchored(thread_index()); // or the main loop would have to keep these too
    bool slices_are_experts = Product::A_TRANSPOSED && gemm.groups.starts;
    int above = slices_are_experts ? share.slice * gemm.rows : 0;
    int row = share.first_row + thread / WAVE / WAVES_ACROSS * WAVE_ROWS + Core::row(thread % WAVE);
    int col = share.first_col + thread / WAVE % WAVES_ACROSS * WAVE_COLS + Core::col(thread % WAVE);
    Spread at = {above + share.end_row, gemm.cols, above + row, col, Core::ROWS, Core::COLS};
    bool is_whole = gemm.piece.slices == 1 || slices_are_experts;
    if constexpr (JOINS_ITSELF<ROWS, ALIGNED>) {
        if (is_whole || join_slices(gemm, share, at, sums)) finish_sums<ALIGNED, CRAMPED>(product, sums, at);
    } else if (is_whole) {
        finish_sums<ALIGNED, CRAMPED>(product, sums, at);
    } else {
        UNROLLED(m, M)
            UNROLLED(n, N)
                if (at.has(m, n))
                    partial_place<ALIGNED>(gemm, share.slice, at.row(m), at.col(n))
                        .template store<float>(gemm.partials, sums[n][m]);
    }
}

// A tile too large for this family is left empty. The tuner never chooses it. A bound of eight waves
// also holds the compiler to the registers that leave room for two on a SIMD.
template <class Product, int ROWS, int COLS, bool ALIGNED>
KERNEL(ROWS == 256 || (FEW_REGISTERS && ROWS == 128) ? 8 * WAVE : THREADS)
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
    int row = gemm.piece.first_row + run / runs_in_row, col = run % runs_in_row * RUN;
    if (row >= gemm.piece.first_row + gemm.piece.rows) return;
    Batch<Product, ALIGNED, 1, 1> batch(product, {gemm.rows, gemm.cols, row, col});
    Run sum = {};
    for (int slice = 0; slice < gemm.piece.slices; slice++)
        sum += partial_place<ALIGNED>(gemm, slice, row, col).template load<float>(gemm.partials);
    product.finish(Place<ALIGNED>(row, col, gemm.cols), row, col, sum, batch.loaded[0][0]);
}

template <int ROWS, int COLS, bool ALIGNED, class Product>
void launch_pieces(const char *name, Gemm gemm, Product product, const GemmCut &cut) {
    gemm.chiplets = context.chiplets, gemm.partials = context.workspace, gemm.counters = context.counters;
    for (int i = 0; i < cut.count; i++) {
        GemmPiece piece = gemm.piece = cut.pieces[i];
        size_t tiles = size_t(ceil_div(piece.rows, ROWS)) * ceil_div(gemm.cols, COLS);
        launch(name, gemm_kernel<Product, ROWS, COLS, ALIGNED>, tiles * piece.slices,
               tile_threads<typename Product::Real, ROWS, COLS, ALIGNED>(context.wave_size), gemm, product);
        if constexpr (!JOINS_ITSELF<ROWS, ALIGNED>) {
            size_t runs = size_t(piece.rows) * ceil_div(gemm.cols, RUN);
            if (piece.slices > 1 && !gemm.groups.starts)
                launch(name, join_slices_kernel<typename Uncoded<Product>::Type, ALIGNED>,
                       ceil_div(runs, THREADS), THREADS, gemm, product);
        }
    }
}

inline GemmShape shape_of(const Gemm &gemm) { return {gemm.rows, gemm.cols, gemm.depth}; }

template <class Product>
GemmCut cut_for(const Gemm &gemm, TileShape tile, size_t room = context.workspace_floats) {
    int E = gemm.groups.E;
    if (!gemm.groups.starts) return gemm_cut(shape_of(gemm), tile, context.compute_units, room);
    if (Product::A_TRANSPOSED) return {1, {{0, gemm.rows, E, 0}}};
    return {1, {{0, (gemm.rows / tile.rows + E) * tile.rows, 1, gemm.depth}}};
}

// For a GEMM with few rows or few columns, or one that is not aligned.
template <bool ALIGNED, class Product>
void launch_thin_gemm(const char *name, Gemm gemm, Product product) {
    // With more tiles than there are counters for, any card is full without slices.
    size_t tiles = size_t(ceil_div(gemm.rows, SMALL_TILE)) * ceil_div(gemm.cols, SMALL_TILE);
    size_t room = tiles * THIN_WAVES <= GPU_COUNTERS ? context.workspace_floats : 0;
    launch_pieces<SMALL_TILE, SMALL_TILE, ALIGNED>(name, gemm, product,
                                                   cut_for<Product>(gemm, {SMALL_TILE, SMALL_TILE}, room));
}

template <bool ALIGNED, class Product>
void launch_best_tiles(const char *name, Gemm gemm, Product product) {
    if constexpr (!ALIGNED) {
        launch_thin_gemm<false>(name, gemm, product);
    } else if (std::is_same_v<typename Product::Real, float> ||
               gemm.groups.starts) { // an expert has few rows
        launch_pieces<128, 128, true>(name, gemm, product, cut_for<Product>(gemm, {128, 128}));
    } else if constexpr (std::is_same_v<typename Product::Real, bf16>) {
        // One cut for every tile, and so the same bits, whichever the tuner chooses.
        GemmCut cut = cut_for<Product>(gemm, gemm_tile_shape(largest_tile(gemm.rows)));
        TileChoice choice({name, shape_of(gemm), IS_CODED<Product>, gemm.rank, product.epilogue()}, cut);
        switch (choice.tile) {
        case TILE_256X256: launch_pieces<256, 256, true>(name, gemm, product, cut); break;
        case TILE_256X128: launch_pieces<256, 128, true>(name, gemm, product, cut); break;
        default: launch_pieces<128, 128, true>(name, gemm, product, cut);
        }
    }
}

template <bool ALIGNED, class Product>
void launch_gemm(const char *name, Gemm gemm, Product product) {
    if (ALIGNED && gemm.scales && gemm.unpacked) {
        unpack_nf4(gemm.unpacked, gemm.b, gemm.scales, size_t(gemm.cols) * gemm.depth);
        gemm.b = gemm.unpacked, gemm.scales = nullptr;
    }
    if (!gemm.scales)
        launch_best_tiles<ALIGNED>(name, gemm, product);
    else if constexpr (Product::ADAPTED)
        launch_best_tiles<ALIGNED>(name, gemm, Coded<Product>{product});
}

} // namespace gpu
