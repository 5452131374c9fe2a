// What the three flash attention kernels share.
//
// A block keeps RESIDENT tokens of one head, a few rows to a lane, and streams the other tokens past them,
// STEP at a time. Every step has two phases. The first multiplies the resident rows by a tile to get scores.
// The second multiplies those scores, straight from the accumulators, by a transposed tile. Each phase's
// tiles load during the other's arithmetic. Q, K and V are read in place from the packed qkv.
#pragma once

#include "launch.h"
#include "soft_cap.h"
#include "tile.h"

namespace gpu {

constexpr int RESIDENT = ATTENTION_PADDING;
constexpr int NARROW_SLAB = 128; // see Head::SLAB
enum Section { Q, K, V };

// A head of up to D channels, as one block sees it.
template <class Real, int D, bool ALIGNED>
struct Head {
    using Core = CoreFor<Real>;
    using Fragment = typename Core::Fragment;
    using Source = Window<Real, ALIGNED>;
    static constexpr int M = RESIDENT / WAVES / Core::ROWS; // rows in a lane
    static constexpr bool FAST = ALIGNED && !std::is_same_v<Core, FmaCore>;
    // The channels in a tile: only the fast form has the LDS and the registers for the widest heads whole.
    // A head with more is scored a slab at a time, and each slab of its output has a block of its own.
    static constexpr int SLAB = FAST ? D : min(D, NARROW_SLAB);

    int T, size, tiles;
    int qkv_width, out_width;
    int part;          // which of the output's channels the block takes
    int rank;          // of this block among the head's; all heads' blocks of rank 0 start first
    int cols[3];       // where the head begins in a row of qkv, for each Section
    size_t start;      // the sequence's first row
    size_t queries;    // where the head's statistics begin
    float to_exponent; // from a raw score
    SoftCap cap;       // on raw scores

    // The first of the block's `heads` query heads. The grid has `blocks` for each part, and since the host
    // does not know the core, it may end with parts that are not needed.
    template <class Op>
    DEVICE Head(const Op &op, int heads, unsigned blocks)
        : T(op.T), size(op.D), tiles(ceil_div(op.T, RESIDENT)), qkv_width((op.NH + 2 * op.NKV) * op.D),
          out_width(op.NH * op.D), to_exponent(op.scale * LOG2_E),
          cap(op.soft_cap * fast_reciprocal(op.scale)) {
        unsigned all_heads = op.B * op.NH, own = block_index() % blocks * heads;
        unsigned index = own % all_heads, h = index % op.NH;
        part = block_index() / blocks;
        rank = own / all_heads;
        cols[Q] = h * size;
        cols[K] = (op.NH + h * op.NKV / op.NH) * size;
        cols[V] = cols[K] + op.NKV * size;
        start = size_t(index / op.NH) * T;
        queries = size_t(index) * tiles * RESIDENT;
    }

    // Goes on to the next query head, which must share this one's keys.
    DEVICE void advance() { cols[Q] += size, queries += tiles * RESIDENT; }

    // This head's part of out or its gradient, or of a section of qkv, from `token` on.
    DEVICE Source in(const void *tensor, int token) const {
        return {static_cast<const Real *>(tensor) + (start + token) * out_width + cols[Q], out_width,
                T - token, size};
    }
    DEVICE Source in(const void *qkv, Section section, int token) const {
        return {static_cast<const Real *>(qkv) + (start + token) * qkv_width + cols[section], qkv_width,
                T - token, size};
    }

    // The first channel of the block's part of the output, if each part has WIDTH.
    template <int WIDTH>
    DEVICE int first_channel() const {
        return WIDTH == D ? 0 : part * WIDTH;
    }

    // Which of the resident rows is the lane's m-th.
    DEVICE static int row(int m) { return (wave() * M + m) * Core::ROWS + Core::row(); }

    template <class Combine>
    DEVICE static float reduce_row(float value, Combine combine) {
        return reduce_lanes<Core::COLS / RUN, Core::GROUP_STRIDE>(value, combine);
    }

    // Writes the lane's m-th row, times `factor`, to the window that starts at the resident rows.
    template <int N>
    DEVICE static void store(Source to, const Run (&output)[N][M], int m, float factor) {
        UNROLLED(n, N) {
            int col = n * Core::COLS + Core::col();
            if (row(m) >= to.rows || col >= to.cols) continue;
            Run run = output[n][m];
            run *= factor;
            store_pack<ALIGNED>(const_cast<Real *>(to.origin) + row(m) * to.stride + col, to.cols - col,
                                pack<Real>(run));
        }
    }

    // The resident rows as an operand. They stay in registers if they fit, and otherwise in the cache.
    struct Resident {
        static constexpr int STEPS = D / Core::DEPTH;
        static constexpr bool HELD = D <= 64 && FAST;
        Source source;
        Fragment held[HELD ? STEPS : 1][M];

        DEVICE explicit Resident(Source source) : source(source) {
            if constexpr (HELD)
                UNROLLED(i, STEPS) load(held[i], i * Core::DEPTH);
        }

        // Zero past the head's size, so that the streamed tiles may hold anything finite there.
        DEVICE void load(Fragment (&fragments)[M], int k) const {
            using Stored = typename Core::Stored;
            constexpr int CHUNK = 16 / sizeof(Stored), CHUNKS = sizeof(Fragment) / 16;
            UNROLLED(m, M) {
                Pack<Stored, CHUNK> chunks[CHUNKS];
                UNROLLED(i, CHUNKS)
                    chunks[i] = widen<Stored>(
                        source.template load<Edge::Zero, CHUNK>(row(m), k + Core::depth() + i * CHUNK));
                fragments[m] = bit_cast<Fragment>(chunks);
            }
        }

        // The first phase: scores += resident streamed^T. The tile comes with the first slab of `streamed`.
        template <int N, class Stage>
        DEVICE void score(Run (&scores)[N][M], Stage &stage, typename Stage::Target &tile,
                          Source streamed) const {
            score_slab(scores, tile, 0);
            if constexpr (SLAB < D) {
                static_assert(D == 2 * SLAB);
                if (source.cols <= SLAB) return;
                stage.fetch(streamed.from_col(SLAB));
                barrier();
                stage.commit(tile);
                barrier();
                score_slab(scores, tile, SLAB);
            }
        }

        template <int N, class Tile>
        DEVICE void score_slab(Run (&scores)[N][M], const Tile &tile, int col) const {
            if constexpr (HELD) {
                UNROLLED(i, STEPS) multiply<Core>(scores, held[i], tile, 0, i * Core::DEPTH);
            } else {
#pragma unroll 1
                for (int k = 0; k < SLAB; k += Core::DEPTH) {
                    Fragment fragments[M];
                    load(fragments, col + k);
                    multiply<Core>(scores, fragments, tile, 0, k);
                }
            }
            settle(scores);
        }
    };

    // The second phase: output += scores tile^T
    template <int OUT, int N, class Tile>
    DEVICE static void mix(Run (&output)[OUT][M], const Run (&scores)[N][M], const Tile &transposed) {
#pragma unroll
        for (int k = 0; k < N * Core::COLS; k += Core::DEPTH) {
            Fragment fragments[M];
            UNROLLED(m, M) fragments[m] = Core::to_fragment(scores[k / Core::COLS][m], k % Core::COLS);
            multiply<Core>(output, fragments, transposed, 0, k);
        }
        settle(output);
    }
};

// Tokens in a step: `wanted` on matrix cores, and as few as can be for the FMA core,
// whose tiles are twice the size.
template <class Real>
constexpr int step_tokens(int wanted) {
    return std::is_same_v<CoreFor<Real>, FmaCore> ? FmaCore::COLS : wanted;
}

// Calls body(Real(), D, ALIGNED) with the smallest kernel that can take the head.
template <class Body>
void specialize_head(int head_size, bool aligned, Body body) {
    specialize(aligned, [&](auto real, auto ALIGNED) {
        if constexpr (ALIGNED) {
            if (head_size <= 64) return body(real, std::integral_constant<int, 64>(), ALIGNED);
            if (head_size <= 96) return body(real, std::integral_constant<int, 96>(), ALIGNED);
            // In fp32 the widest kernel works in slabs of 128 anyway.
            if constexpr (std::is_same_v<decltype(real), bf16>)
                if (head_size <= 128) return body(real, std::integral_constant<int, 128>(), ALIGNED);
        }
        body(real, std::integral_constant<int, MAX_HEAD_SIZE>(), ALIGNED);
    });
}

} // namespace gpu
