// Attention for one query in each sequence, as in decoding. Reading the cache bounds it, so the keys are
// split over enough blocks to fill the card, and a block serves all the query heads that share its keys. Keys
// and values go straight from memory to the multiply-adds. A second kernel merges the splits in a fixed
// order.
#include "attention.h"

namespace gpu {

constexpr int STEP = 64;  // keys
constexpr int HEADS = 16; // in a block. A larger group of query heads takes several.
constexpr int BLOCKS_PER_UNIT = 4, MERGING_THREADS = 64;

// Each split's own attention, in the workspace. A sequence with few keys leaves its last splits unused.
struct Splits {
    int most;
    float *outputs; // (B, NH, most, D)
    float *lse;     // (B, NH, most), as powers of 2
};

// The rows of the cache that a sequence's query sees, in splits of whole steps.
struct SeenKeys {
    int begin, end, per_split, splits;

    DEVICE SeenKeys(const AttentionDecode &op, int sequence, int most_splits) {
        int count = uniform(min(op.positions[sequence] + 1, op.window ? op.window : op.T));
        end = uniform(op.rows[sequence] + 1), begin = end - count;
        per_split = ceil_div(count, most_splits * STEP) * STEP;
        splits = ceil_div(count, per_split);
    }
};

// One block's query heads. Each phase of a step shares the work among the threads in its own way.
template <class Real, bool ALIGNED>
struct Decoder {
    using Source = Window<Real, ALIGNED>;
    using Packed = Pack<Real, RUN>;
    static constexpr int QUAD = 4, RUNS = MAX_HEAD_SIZE / RUN;
    using Quad = Pack<float, QUAD>;

    // Scoring: a key has KEY_LANES lanes, which hold a SLAB of its channels at a time.
    static constexpr int KEY_LANES = THREADS / STEP, HELD = 4, SLAB = KEY_LANES * HELD * RUN;
    // The softmax: a head has HEAD_LANES lanes, each with a Quad of scores.
    static constexpr int HEAD_LANES = THREADS / HEADS;
    static_assert(HEAD_LANES * QUAD == STEP);
    // The end: a thread adds up one Run of one head.
    static constexpr int HEADS_AT_ONCE = THREADS / RUNS;

    struct Memory {
        alignas(16) float scores[HEADS][STEP];
        float factors[HEADS]; // for the outputs so far
        union {
            Packed queries[HEADS][RUNS];
            Quad team_outputs[HEADS_AT_ONCE][THREADS];
        };
    };

    Memory &lds = shared<Memory>();
    int heads, D;
    int team_size, teams; // mixing: a team takes a Run of keys, and its threads a Quad of channels each
    float largest = LOWEST, sum = 0;
    float outputs[HEADS][QUAD] = {};

    // A row of `queries` is a head. They are padded with zeros to whole slabs.
    DEVICE explicit Decoder(Source queries)
        : heads(queries.rows), D(queries.cols), team_size(ceil_div(D, RUN) * RUN / QUAD),
          teams(min(THREADS / team_size, STEP / RUN)) {
        int run = thread_index() % RUNS;
        for (int h = thread_index() / RUNS; h < heads; h += HEADS_AT_ONCE)
            memory_store(&lds.queries[h][run],
                         run * RUN < D ? queries.template load<Edge::Repeat, RUN>(h, run * RUN) : Packed{});
    }

    // Anchored, so that one phase's addresses take no registers during the others.
    DEVICE static unsigned thread() { return anchored(thread_index()) % THREADS; }

    DEVICE void score(Source keys) {
#pragma unroll 1
        for (int slab = 0; slab < D; slab += SLAB) {
            int key = thread() / KEY_LANES, own = thread() % KEY_LANES;
            auto run = [&](int j) INLINE { return slab / RUN + j * KEY_LANES + own; };
            Packed held[HELD] = {};
            UNROLLED(j, HELD)
                if (key < keys.rows && run(j) * RUN < D)
                    held[j] = keys.template load<Edge::Repeat, RUN>(key, run(j) * RUN);
#pragma unroll 1
            for (int h = 0; h < heads; h++) {
                float dot = 0;
                UNROLLED(j, HELD) {
                    Packed query = memory_load<Packed>(&lds.queries[h][run(j)]);
                    UNROLLED(i, RUN) dot += query[i] * held[j][i];
                }
                dot = reduce_lanes<KEY_LANES, 1>(dot, Sum());
                if (own == 0) lds.scores[h][key] = slab ? lds.scores[h][key] + dot : dot;
            }
        }
    }

    // Turns the scores of `keys` into weights, against each head's largest exponent so far.
    DEVICE void weigh(int keys, const AttentionDecode &op) {
        int h = thread() / HEAD_LANES, first = thread() % HEAD_LANES * QUAD;
        Quad quad = h < heads ? memory_load<Quad>(&lds.scores[h][first]) : Quad{};
        float scores[QUAD], top = largest;
        UNROLLED(i, QUAD) {
            float score = op.soft_cap != 0 ? SoftCap(op.soft_cap)(quad[i] * op.scale) : quad[i] * op.scale;
            scores[i] = first + i < keys ? score * LOG2_E : LOWEST;
            top = larger(top, scores[i]);
        }
        top = reduce_lanes<HEAD_LANES, 1>(top, Largest());
        float shrink = fast_exp2(largest - top);
        largest = top;
        sum *= shrink;
        UNROLLED(i, QUAD) sum += scores[i] = fast_exp2(scores[i] - top);
        memory_store(&lds.scores[h][first], bit_cast<Quad>(scores));
        if (first == 0) lds.factors[h] = shrink;
    }

    DEVICE void mix(Source values) {
        int own = thread(), team = own / team_size, col = own % team_size * QUAD;
        if (team >= teams) return;
        UNROLLED(h, HEADS)
            UNROLLED(i, QUAD) outputs[h][i] *= lds.factors[h];
#pragma unroll 1
        for (int key = team * RUN; key < values.rows; key += teams * RUN) {
            Pack<Real, QUAD> held[RUN];
            UNROLLED(k, RUN) held[k] = values.template load<Edge::Repeat, QUAD>(key + k, col);
            int used = uniform(anchored(heads)); // or each comparison's result would be kept in registers
            UNROLLED(h, HEADS)
                if (h < used) {
                    auto weights = memory_load<Pack<float, RUN>>(&lds.scores[h][key]);
                    UNROLLED(k, RUN)
                        UNROLLED(i, QUAD) outputs[h][i] += weights[k] * held[k][i];
                }
        }
    }

    // Calls put_lse(h, lse) for each head, and put_run(h, col, run) for each Run of its attention.
    template <class PutLse, class PutRun>
    DEVICE void finish(PutLse put_lse, PutRun put_run) {
        float total = reduce_lanes<HEAD_LANES, 1>(sum, Sum());
        barrier();
        if (int h = thread_index() / HEAD_LANES; thread_index() % HEAD_LANES == 0 && h < heads) {
            lds.factors[h] = fast_reciprocal(total);
            put_lse(h, largest + fast_log2(total));
        }
        int own = thread_index() / RUNS, col = thread_index() % RUNS * RUN;
#pragma unroll 1
        for (int first = 0; first < heads; first += HEADS_AT_ONCE) {
            UNROLLED(h, HEADS_AT_ONCE)
                memory_store(&lds.team_outputs[h][thread_index()], bit_cast<Quad>(outputs[h]));
            UNROLLED(h, HEADS - HEADS_AT_ONCE) // the next move up, since registers cannot be indexed
                UNROLLED(i, QUAD) outputs[h][i] = outputs[h + HEADS_AT_ONCE][i];
            barrier();
            if (first + own < heads && col < D) {
                Run run = {};
                for (int team = 0; team < teams; team++)
                    run += unpack(
                        memory_load<Pack<float, RUN>>(&lds.team_outputs[own][team * team_size + col / QUAD]));
                run *= lds.factors[first + own];
                put_run(first + own, col, run);
            }
            barrier();
        }
    }
};

// Where a Run of a head lies in `out`.
template <bool ALIGNED>
DEVICE Place<ALIGNED> in_output(const AttentionDecode &op, int sequence, int head, int col) {
    return {size_t(sequence) * op.NH + head, col, op.D};
}

constexpr int blocks_in_split(int NH, int NKV) { return NKV * ceil_div(NH / NKV, HEADS); }

template <class Real, bool ALIGNED>
KERNEL(THREADS)
decode_attention_kernel(AttentionDecode op, Splits splits) {
    // Neighbouring blocks read neighbouring heads of the same rows.
    unsigned blocks = blocks_in_split(op.NH, op.NKV), own = block_index() % blocks;
    int split = block_index() / blocks % splits.most, sequence = block_index() / blocks / splits.most;
    int group = op.NH / op.NKV, kv_head = own % op.NKV, in_group = own / op.NKV * HEADS;
    int head = kv_head * group + in_group;
    SeenKeys seen(op, sequence, splits.most);
    if (split >= seen.splits) return;
    int width = 2 * op.NKV * op.D;
    auto cached = [&](int row, int h)
                      INLINE { return static_cast<const Real *>(op.cache) + size_t(row) * width + h * op.D; };

    const Real *queries = static_cast<const Real *>(op.queries) + size_t(sequence) * op.stride + head * op.D;
    Decoder<Real, ALIGNED> decoder({queries, op.D, min(HEADS, group - in_group), op.D});
    int begin = seen.begin + split * seen.per_split, end = min(seen.end, begin + seen.per_split);
#pragma unroll 1
    for (int key = begin; key < end; key += STEP) {
        int keys = min(STEP, end - key);
        barrier();
        decoder.score({cached(key, kv_head), width, keys, op.D});
        barrier();
        decoder.weigh(keys, op);
        barrier();
        decoder.mix({cached(key, op.NKV + kv_head), width, keys, op.D});
    }

    auto row = [&](int h) INLINE { return (size_t(sequence) * op.NH + head + h) * splits.most + split; };
    decoder.finish(
        [&](int h, float lse) INLINE {
            if (splits.most > 1) splits.lse[row(h)] = lse;
        },
        [&](int h, int col, Run run) INLINE {
            if (splits.most > 1)
                Place<ALIGNED>(row(h), col, op.D).template store<float>(splits.outputs, run);
            else
                in_output<ALIGNED>(op, sequence, head + h, col).template store<Real>(op.out, run);
        });
}

// A block takes one Run of a head, and its threads share out the splits.
template <class Real, bool ALIGNED>
KERNEL(MERGING_THREADS)
merge_splits_kernel(AttentionDecode op, Splits splits) {
    unsigned runs = ceil_div(op.D, RUN), query = block_index() / runs;
    int col = block_index() % runs * RUN, sequence = query / op.NH;
    int used = SeenKeys(op, sequence, splits.most).splits;
    size_t first = size_t(query) * splits.most;

    float largest = LOWEST, sum = 0;
    for (int split = thread_index(); split < used; split += MERGING_THREADS)
        largest = larger(largest, splits.lse[first + split]);
    largest = reduce_block(largest, MERGING_THREADS, Largest());
    Run output = {};
    for (int split = thread_index(); split < used; split += MERGING_THREADS) {
        float weight = fast_exp2(splits.lse[first + split] - largest);
        Run run = Place<ALIGNED>(first + split, col, op.D).template load<float>(splits.outputs);
        UNROLLED(i, RUN) output[i] += weight * run[i];
        sum += weight;
    }
    reduce_block(output.values, MERGING_THREADS, Sum());
    output *= fast_reciprocal(reduce_block(sum, MERGING_THREADS, Sum()));
    if (thread_index() == 0)
        in_output<ALIGNED>(op, sequence, query % op.NH, col).template store<Real>(op.out, output);
}

void attention_decode(const AttentionDecode *op) {
    bool aligned = is_aligned(op->D, op->out, op->cache) && is_aligned(op->stride, op->queries);
    size_t queries = size_t(op->B) * op->NH, room = context.workspace_floats / (queries * (op->D + 1));
    int blocks = blocks_in_split(op->NH, op->NKV), keys = op->window ? min(op->window, op->T) : op->T;
    // Enough for one sequence to fill the card, so that its bits do not depend on how many others there are.
    int wanted = min(ceil_div(BLOCKS_PER_UNIT * context.compute_units, blocks), ceil_div(keys, STEP));
    int most = int(max<size_t>(min<size_t>(wanted, room), 1));
    Splits splits = {most, context.workspace,
                     most > 1 ? context.workspace + queries * most * op->D : nullptr};
    specialize(aligned, [&](auto real, auto ALIGNED) {
        launch("attention_decode", decode_attention_kernel<decltype(real), ALIGNED>,
               size_t(op->B) * most * blocks, THREADS, *op, splits);
        if (most > 1)
            launch("merge_splits", merge_splits_kernel<decltype(real), ALIGNED>,
                   queries * ceil_div(op->D, RUN), MERGING_THREADS, *op, splits);
    });
}

} // namespace gpu
