// The backward pass for heads of more than 256 channels. One tile of those is 32 KiB, so the two that a step
// scores take turns in LDS. And a block has the registers for dK or for dV of 32 keys, but not for both, so
// each has a kernel. That computes S once more, but streams five tiles for those keys where two blocks of 16
// would stream eight.
#include "attention_backward.h"

namespace gpu {

// Puts a phase's tile in LDS, and starts to load the next phase's.
template <class Now, class Next, class Source>
DEVICE void begin_phase(Now &now, typename Now::Target &tile, Next &next, Source source) {
    now.commit(tile);
    barrier();
    next.fetch(source);
    schedule_fence();
}

// The lse or delta of a step's streamed queries. A lane holds one, since whole Runs of them would spill.
template <class H>
struct Statistic {
    uint32_t held;
    int first; // anchored at each step, or all the lanes' numbers would be kept in registers

    DEVICE void fetch(const float *tensor, const H &head, int query) {
        held = memory_load<uint32_t>(displaced(tensor + head.queries + query, lane() % H::STEP));
        first = anchored(H::Core::col());
    }
    // The one that goes with scores[n][m][i].
    DEVICE float operator()(int n, int, int i) const {
        return bit_cast<float>(shuffle(held, first + n * H::Core::COLS + i));
    }
};

template <class Real, int D, bool ALIGNED>
KERNEL(THREADS)
attention_wide_query_gradient_kernel(AttentionBackward op) {
    using H = Head<Pass::QueryGradient, Real, D, ALIGNED>;
    auto &tiles = shared<typename H::Tiles>();
    H head(op, 1);
    if (head.is_spare()) return;
    Sight<H> sight(op, head);
    int first_query = sight.first_query;
    float lse[H::M], delta[H::M];
    prepare_queries(op, head, first_query, lse, delta);

    typename H::Resident queries(head.in(op.qkv, Q, first_query)), douts(head.in(op.dout, first_query));
    typename H::Output dqueries = {};
    typename H::Plain keys, values;
    typename H::Turned turned_keys;
    values.fetch(head.in(op.qkv, V, sight.begin));
#pragma unroll 1
    for (int key = sight.begin; key < sight.end; key += H::STEP) {
        bool needs = sight.wave_needs(key);
        typename H::Scores scored[2] = {}, &scores = scored[0], &dscores = scored[1];
        begin_phase(values, tiles.plain[0], keys, head.in(op.qkv, K, key));
        douts.score(
            needs, dscores, [&](int, int m, int) INLINE { return anchored(delta[m]); }, values,
            tiles.plain[0], head.in(op.qkv, V, key));
        barrier();

        begin_phase(keys, tiles.plain[0], turned_keys, head.in(op.qkv, K, key).from_col(head.col));
        queries.score(needs, scores, FromZero(), keys, tiles.plain[0], head.in(op.qkv, K, key));
        H::add_slices(needs, scored, tiles);
        if (needs)
            softmax_backward(scores, dscores, head, op.soft_cap != 0, sight, key,
                             [&](int, int m, int) INLINE { return lse[m]; });
        typename H::Weights dweights;
        H::round(dweights, dscores);

        begin_phase(turned_keys, tiles.turned[0], values,
                    head.in(op.qkv, V, min(key + H::STEP, sight.end - 1)));
        if (needs) H::mix(dqueries, dweights, tiles.turned[0]);
        H::end_step();
    }
    UNROLLED(m, H::M) H::store(head.in(op.dqkv, Q, first_query).from_col(head.col), dqueries, m, op.scale);
}

template <class Real, int D, bool ALIGNED>
KERNEL(THREADS)
attention_wide_key_gradient_kernel(AttentionBackward op) {
    using H = Head<Pass::KeyGradient, Real, D, ALIGNED>;
    auto &tiles = shared<typename H::Tiles>();
    H head(op, op.NH / op.NKV);
    if (head.is_spare()) return;
    Audience<H> audience(op, head);
    int first_key = audience.first_key;
    typename H::Resident keys(head.in(op.qkv, K, first_key)), values(head.in(op.qkv, V, first_key));
    typename H::Output dkeys = {};
    typename H::Plain queries, douts;
    typename H::Turned turned_queries;
    Statistic<H> lse, delta;
    douts.fetch(head.in(op.dout, audience.begin));
    delta.fetch(op.delta, head, audience.begin);
#pragma unroll 1
    for (int query = audience.begin, heads_left = op.NH / op.NKV; heads_left > 0;) {
        bool needs = audience.wave_needs(query);
        typename H::Scores scored[2] = {}, &scores = scored[0], &dscores = scored[1]; // a row is a key
        begin_phase(douts, tiles.plain[0], queries, head.in(op.qkv, Q, query));
        values.score(needs, dscores, delta, douts, tiles.plain[0], head.in(op.dout, query));
        barrier();

        lse.fetch(op.lse, head, query);
        begin_phase(queries, tiles.plain[0], turned_queries, head.in(op.qkv, Q, query).from_col(head.col));
        keys.score(needs, scores, FromZero(), queries, tiles.plain[0], head.in(op.qkv, Q, query));
        H::add_slices(needs, scored, tiles);
        if (needs) softmax_backward(scores, dscores, head, op.soft_cap != 0, audience, query, lse);
        typename H::Weights dweights;
        H::round(dweights, dscores);

        next_step(query, heads_left, head, audience);
        delta.fetch(op.delta, head, query);
        begin_phase(turned_queries, tiles.turned[0], douts, head.in(op.dout, query));
        if (needs) H::mix(dkeys, dweights, tiles.turned[0]);
        H::end_step();
    }
    UNROLLED(m, H::M) H::store(head.in(op.dqkv, K, first_key).from_col(head.col), dkeys, m, op.scale);
}

template <class Real, int D, bool ALIGNED>
KERNEL(THREADS)
attention_wide_value_gradient_kernel(AttentionBackward op) {
    using H = Head<Pass::ValueGradient, Real, D, ALIGNED>;
    auto &tiles = shared<typename H::Tiles>();
    H head(op, op.NH / op.NKV);
    if (head.is_spare()) return;
    Audience<H> audience(op, head);
    int first_key = audience.first_key;
    typename H::Resident keys(head.in(op.qkv, K, first_key));
    typename H::Output dvalues = {};
    typename H::Plain queries;
    typename H::Turned turned_douts;
    Statistic<H> lse;
    queries.fetch(head.in(op.qkv, Q, audience.begin));
#pragma unroll 1
    for (int query = audience.begin, heads_left = op.NH / op.NKV; heads_left > 0;) {
        bool needs = audience.wave_needs(query);
        typename H::Scores scored[1] = {}, &scores = scored[0], unused = {}; // a row is a key
        lse.fetch(op.lse, head, query);
        begin_phase(queries, tiles.plain[0], turned_douts, head.in(op.dout, query).from_col(head.col));
        keys.score(needs, scores, FromZero(), queries, tiles.plain[0], head.in(op.qkv, Q, query));
        H::add_slices(needs, scored, tiles);
        if (needs) softmax_backward(scores, unused, head, op.soft_cap != 0, audience, query, lse);
        typename H::Weights weights;
        H::round(weights, scores);

        next_step(query, heads_left, head, audience);
        begin_phase(turned_douts, tiles.turned[0], queries, head.in(op.qkv, Q, query));
        if (needs) H::mix(dvalues, weights, tiles.turned[0]);
        H::end_step();
    }
    UNROLLED(m, H::M) H::store(head.in(op.dqkv, V, first_key).from_col(head.col), dvalues, m, 1);
}

void attention_backward_wide(const AttentionBackward *op) {
    constexpr int D = MAX_HEAD_SIZE;
    launch_gradient("attention_wide_query_gradient", attention_wide_query_gradient_kernel<bf16, D, true>,
                    Pass::QueryGradient, D, op);
    launch_gradient("attention_wide_key_gradient", attention_wide_key_gradient_kernel<bf16, D, true>,
                    Pass::KeyGradient, D, op);
    launch_gradient("attention_wide_value_gradient", attention_wide_value_gradient_kernel<bf16, D, true>,
                    Pass::ValueGradient, D, op);
}

} // namespace gpu
