// What the flash attention kernels share.
//
// A block keeps ROWS tokens of one head, a few rows to a lane, and streams the other tokens past them,
// STEP at a time. Every step has two phases. The first multiplies the resident rows by a tile to get scores.
// The second multiplies those scores, which stay in registers, by a transposed tile. Each phase's
// tiles load during the other's arithmetic. Q, K and V are read in place from the packed qkv.
#pragma once

#include "attention_layout.h"
#include "launch.h"
#include "soft_cap.h"

namespace gpu {

enum Section { Q, K, V };

// What a multiply's sums start from, unless they have something to add.
struct FromZero {
    DEVICE float operator()(int, int, int) const { return 0; }
};

// A Stage that, if CROWDED, works its addresses out at each use, so that they take no registers in between.
template <class Staged, bool CROWDED>
struct Stream : Staged {
    DEVICE void forget() {
        if constexpr (CROWDED) this->thread = anchored(thread_index()) % THREADS;
    }
    template <class Source>
    DEVICE void fetch(Source source) {
        forget(), Staged::fetch(source);
    }
    DEVICE void commit(typename Staged::Target &tile) { forget(), Staged::commit(tile); }
};

// A head of up to D channels, as one block sees it.
template <Pass PASS, class Real, int D, bool ALIGNED>
struct Head : Layout<PASS, Real, D, ALIGNED> {
    using L = Layout<PASS, Real, D, ALIGNED>;
    using L::M, L::ROWS, L::SCORED, L::SLAB, L::SLICES, L::STEP, L::WIDTH;
    using Core = CoreFor<Real>;
    using Stored = typename Core::Stored;
    using Fragment = typename Core::Fragment;
    using Source = Window<Real, ALIGNED>;
    using Plain = Stream<Stage<Real, STEP, SLAB, false, ALIGNED>, L::CROWDED>;
    using Turned = Stream<Stage<Real, WIDTH, STEP, true, ALIGNED>, L::CROWDED>;
    static constexpr int N = STEP / Core::COLS, OUT = WIDTH / SLICES / Core::COLS;
    using Scores = Run[N][M];
    using Weights = Pack<Stored, RUN>[N][M]; // scores as they wait for the second phase
    using Output = Run[OUT][M];

    // Whether the first phase has barriers, which a wave must meet even if it skips the step.
    static constexpr bool MEETS = SLICES > 1 || SLAB < D;

    // The LDS. Slices need room to add up their scores, so there the phases take turns in the same memory.
    using Quad = Pack<float, 4>;
    struct Apart {
        typename Plain::Target plain[L::PLAIN_TILES];
        typename Turned::Target turned[L::MIXED];
    };
    union Overlaid {
        typename Plain::Target plain[L::PLAIN_TILES];
        Quad partial_scores[SCORED * sizeof(Scores) / sizeof(Quad)][THREADS];
        typename Turned::Target turned[L::MIXED];
    };
    using Tiles = std::conditional_t<SLICES == 1, Apart, Overlaid>;

    int T, padded_T, size;
    int qkv_width, out_width;
    int col;           // the first of the output's channels that the block takes
    int rank;          // of this block among the head's; all heads' blocks of rank 0 start first
    int cols[3];       // where the head begins in a row of qkv, for each Section
    size_t start;      // the sequence's first row
    size_t queries;    // where the head's statistics begin
    float to_exponent; // from a raw score
    SoftCap cap;       // on raw scores

    // The first of the block's `heads` query heads.
    template <class Op>
    DEVICE Head(const Op &op, int heads)
        : T(op.T), padded_T(ceil_div(op.T, ATTENTION_PADDING) * ATTENTION_PADDING), size(op.D),
          qkv_width(op.W), out_width(op.NH * op.D), to_exponent(op.scale * LOG2_E),
          cap(op.soft_cap * fast_reciprocal(op.scale)) {
        unsigned all_heads = op.B * op.NH, own = block_index() * heads;
        unsigned index = own % all_heads, h = index % op.NH;
        col = own / all_heads % L::parts(size) * WIDTH;
        rank = own / all_heads / L::parts(size);
        cols[Q] = h * size;
        cols[K] = (op.NH + h * op.NKV / op.NH) * size;
        cols[V] = cols[K] + op.NKV * size;
        start = size_t(index / op.NH) * T;
        queries = size_t(index) * padded_T;
    }

    // The grid may have blocks to spare: see most_blocks.
    DEVICE bool is_spare() const { return col >= size || rank * ROWS >= T; }

    // Goes on to the next query head, which must share this one's keys.
    DEVICE void advance() { cols[Q] += size, queries += padded_T; }

    // This head's part of out or its gradient, or of a section of qkv, from `token` on.
    DEVICE Source in(const void *tensor, int token) const {
        return {static_cast<const Real *>(tensor) + (start + token) * out_width + cols[Q], out_width,
                T - token, size};
    }
    DEVICE Source in(const void *qkv, Section section, int token) const {
        return {static_cast<const Real *>(qkv) + (start + token) * qkv_width + cols[section], qkv_width,
                T - token, size};
    }

    DEVICE static int slice() { return wave() % SLICES; }

    // Which of the resident rows is the wave's first, and the lane's m-th.
    DEVICE static int wave_row() { return wave() / SLICES * L::WAVE_ROWS; }
    DEVICE static int row(int m) { return wave_row() + m * Core::ROWS + Core::row(); }

    // Whether the lane is the one to write this query's statistic.
    DEVICE bool records(int query) const { return col + slice() + Core::col() == 0 && query < padded_T; }

    template <class Combine>
    DEVICE static float reduce_row(float value, Combine combine) {
        return reduce_lanes<Core::COLS / RUN, Core::GROUP_STRIDE>(value, combine);
    }

    // Writes the lane's m-th row, times `factor`, to the window that starts at the resident rows.
    DEVICE static void store(Source to, const Output &output, int m, float factor) {
        UNROLLED(n, OUT) {
            int col = (slice() * OUT + n) * Core::COLS + Core::col();
            if (row(m) >= to.rows || col >= to.cols) continue;
            Run run = output[n][m];
            run *= factor;
            store_pack<ALIGNED>(const_cast<Real *>(to.origin) + row(m) * to.stride + col, to.cols - col,
                                pack<Real>(run));
        }
    }

    // The wave's slice of the resident rows, as an operand. Outside the fast form it stays in the cache.
    struct Resident {
        static constexpr int DEPTH = SLAB / SLICES, STEPS = DEPTH / Core::DEPTH;
        using Slice = Tile<Stored, STEP, DEPTH>;
        using Held = std::conditional_t<L::HALVED, Pack<Stored, RUN>, Fragment>;
        Source source;
        Held held[L::FAST ? STEPS : 1][M];

        DEVICE explicit Resident(Source source) : source(source) {
            if constexpr (L::FAST)
                UNROLLED(i, STEPS) load(held[i], i * Core::DEPTH);
        }

        // Zero past the head's size, so that the streamed tiles may hold anything finite there.
        DEVICE void load(Held (&fragments)[M], int k) const {
            constexpr int CHUNK = 16 / sizeof(Stored), CHUNKS = sizeof(Held) / 16;
            k += slice() * DEPTH + (L::HALVED ? Core::col() : Core::depth());
            UNROLLED(m, M) {
                Pack<Stored, CHUNK> chunks[CHUNKS];
                UNROLLED(i, CHUNKS)
                    chunks[i] = widen<Stored>(source.template load<Edge::Zero, CHUNK>(row(m), k + i * CHUNK));
                fragments[m] = bit_cast<Held>(chunks);
            }
        }

        DEVICE static Fragment whole(Held &held) {
            if constexpr (L::HALVED) {
                UNROLLED(i, held.WORDS)
                    held.words[i] = anchored(held.words[i]); // or it is joined once for all
                return Core::joined(held);
            } else {
                return held;
            }
        }

        // The first phase: scores = start + resident streamed^T, if the wave `needs` them. The tile comes
        // with the first slab of `streamed`.
        template <class Start>
        DEVICE void score(bool needs, Scores &scores, Start start, Plain &stage, typename Plain::Target &tile,
                          Source streamed) {
            const Slice &own = reinterpret_cast<const Slice *>(&tile)[slice()]; // whole panels
            if (needs) {
                UNROLLED(n, N)
                    UNROLLED(m, M)
                        UNROLLED(i, RUN) scores[n][m][i] = start(n, m, i) / SLICES;
                score_slab(scores, own, 0);
            }
#pragma unroll 1
            for (int col = SLAB; col < D && col < source.cols; col += SLAB) {
                stage.fetch(streamed.from_col(col));
                barrier();
                stage.commit(tile);
                barrier();
                if (needs) score_slab(scores, own, col);
            }
        }

        DEVICE void score_slab(Scores &scores, const Slice &tile, int col) {
            Fragment fragments[M];
            if constexpr (L::FAST) {
                UNROLLED(i, STEPS) {
                    UNROLLED(m, M) fragments[m] = whole(held[i][m]);
                    multiply<Core>(scores, fragments, tile, 0, i * Core::DEPTH);
                    if constexpr (L::HALVED) schedule_fence();
                }
            } else {
#pragma unroll 1
                for (int k = 0; k < DEPTH; k += Core::DEPTH) {
                    load(fragments, col + k);
                    multiply<Core>(scores, fragments, tile, 0, k);
                }
            }
            settle(scores);
        }
    };

    // Between the phases: adds to each slice's scores those of the others, in a fixed order.
    DEVICE static void add_slices(bool needs, Scores (&scores)[SCORED], Tiles &tiles) {
        if constexpr (SLICES > 1) {
            auto for_each_quad = [&](auto body) INLINE {
                UNROLLED(i, sizeof scores / sizeof(Quad))
                    body(scores[i / 2 / M / N][i / 2 / M % N][i / 2 % M], i % 2, tiles.partial_scores[i]);
            };
            barrier();
            if (needs)
                for_each_quad([](Run &run, int half, Quad *partials) INLINE {
                    memory_store(partials + thread_index(), piece<Quad>(run, half));
                });
            barrier();
            if (needs)
                for_each_quad([](Run &run, int half, Quad *partials) INLINE {
                    UNROLLED(other, SLICES - 1) {
                        Quad quad = memory_load<Quad>(partials + (thread_index() ^ (other + 1) * WAVE));
                        UNROLLED(i, 4) run[4 * half + i] += quad[i];
                    }
                });
            barrier();
        }
    }

    DEVICE static void round(Weights &weights, const Scores &scores) {
        UNROLLED(n, N)
            UNROLLED(m, M) weights[n][m] = pack<Stored>(scores[n][m]);
    }

    DEVICE static Fragment to_fragment(Pack<Stored, RUN> weights, int k) {
        if constexpr (L::FMA)
            return Core::to_fragment(unpack(weights), k);
        else if constexpr (sizeof(Fragment) > sizeof weights)
            return Core::joined(weights);
        else
            return weights;
    }

    // The second phase: output += weights tile^T. Unfenced, it would read all of the tile at once, into
    // registers that cost waves.
    DEVICE static void mix(Output &output, const Weights &weights, const typename Turned::Target &tile) {
        constexpr int GROUP = OUT % 2 || Core::PARTS > 1 ? 1 : 2;
        Position own = {unsigned(slice() * OUT * Core::COLS + Core::b_row()), unsigned(Core::depth())};
#pragma unroll
        for (int k = 0; k < STEP; k += Core::DEPTH) {
            Fragment fragments[M];
            UNROLLED(m, M) fragments[m] = to_fragment(weights[k / Core::COLS][m], k % Core::COLS);
            UNROLLED(n, OUT) {
                UNROLLED(part, Core::PARTS) {
                    Position step = {unsigned(n * Core::COLS + part * Core::PART_STRIDE), unsigned(k)};
                    Core::multiply(output[n], fragments, tile.template fragment<Fragment>(own, step), part);
                }
                if (n % GROUP == GROUP - 1) schedule_fence();
            }
        }
        settle(output);
    }

    DEVICE static void end_step() {
        if constexpr (SLICES > 1) barrier();
    }
};

// Calls body(Real(), D, ALIGNED) with the smallest kernel that can take the head.
template <class Body>
void specialize_head(int head_size, bool aligned, Body body) {
    specialize(aligned, [&](auto real, auto ALIGNED) {
        if constexpr (ALIGNED) {
            if (head_size <= 64) return body(real, std::integral_constant<int, 64>(), ALIGNED);
            if (head_size <= 96) return body(real, std::integral_constant<int, 96>(), ALIGNED);
            // In fp32 the widest kernel works in slabs of 128 anyway.
            if constexpr (std::is_same_v<decltype(real), bf16>) {
                if (head_size <= 128) return body(real, std::integral_constant<int, 128>(), ALIGNED);
                if (head_size <= 256) return body(real, std::integral_constant<int, 256>(), ALIGNED);
            }
        }
        body(real, std::integral_constant<int, MAX_HEAD_SIZE>(), ALIGNED);
    });
}

} // namespace gpu
