// The scan, forward: by chunks, with the formulas in scan.h, or for one token straight from the recurrence.
#include "scan.h"

namespace gpu {

// It lasts until the first multiply. With LDS of its own, only one block would fit a CU in fp32.
struct GatesLds {
    float exponents[SIDE];
    Gates gates;
};

// Four lanes share the sums of a token. Past the end of the sequence, nothing decays and nothing is written.
template <class Real, bool ALIGNED>
DEVICE const Gates &make_gates(const Chunk<Real, ALIGNED> &chunk) {
    constexpr int LANES = THREADS / SIDE;
    constexpr float ROUNDER = -32768; // to multiples of 2^-8, whose sums are exact
    auto &lds = reinterpret_cast<GatesLds &>(shared<SquareLds<Real>>());
    float *exponents = lds.exponents;
    int token = thread_index() / LANES, share = thread_index() % LANES;
    Gate<Real> gate(chunk.scan, chunk.first + min(token, chunk.rows - 1), chunk.head);
    if (share == 0) exponents[token] = token < chunk.rows ? gate.exponent : 0;
    barrier();

    float coarse = 0, fine = 0, after = 0;
    UNROLLED(i, SIDE / LANES) {
        int other = i * LANES + share;
        float before = other <= token ? exponents[other] : 0, rounded = before + ROUNDER - ROUNDER;
        coarse += rounded, fine += before - rounded, after += exponents[other] - before;
    }
    auto total = [](float value) INLINE { return reduce_lanes<LANES, 1>(value, Sum()); };
    coarse = total(coarse), fine = total(fine), after = total(after);
    auto write = [&](Gates &to) INLINE {
        to.coarse[token] = coarse, to.fine[token] = fine;
        to.e[token] = fast_exp2(coarse + fine), to.f[token] = fast_exp2(after);
        to.b[token] = token < chunk.rows ? gate.strength : 0;
    };
    if (share == 0) write(lds.gates), write(chunk.record().gates);
    barrier();
    return lds.gates;
}

// All that a chunk needs but the state.
template <class Real, bool ALIGNED>
KERNEL(THREADS)
scan_prepare_kernel(ChunkedScan scan) {
    Chunk<Real, ALIGNED> chunk(scan, block_index());
    Loaded<Real> q[KEY_SLABS], k[KEY_SLABS];
    chunk.load_slabs(q, scan.q), chunk.load_slabs(k, scan.k);
    const Gates &gates = make_gates(chunk);
    Square<Real> decays = gates.decays<Real>(), qk = {}, kk = {};
    Column b = load_column<Real>(gates.b);

    scan.for_each_key_slab([&](int s) INLINE { qk = add_product(qk, q[s], transposed(k[s])); });
    chunk.reads().store(scan.read * qk * decays);
    if (!scan.beta) return;

    scan.for_each_key_slab([&](int s) INLINE { kk = add_product(kk, k[s], transposed(k[s])); });
    Square<Real> erases = scan.erase * b * kk * decays.below_diagonal();
    chunk.erases().store(erases);
    store_inverse(chunk.inverse(), erases);
}

// The state stays in the block's accumulators from the first chunk to the last.
template <class Real, bool ALIGNED>
KERNEL(THREADS)
scan_forward_kernel(ChunkedScan scan, void *out, float *carried) {
    Sweep own(scan);
    auto chunk_at = [&](int number) INLINE {
        return Chunk<Real, ALIGNED>(scan, own.sequence, min(number, scan.chunks - 1), own.head);
    };
    auto carried_rows = [&]() INLINE {
        size_t first = own.head * scan.V + own.slab * SIDE;
        return Window<float, ALIGNED>{carried + first * scan.K, scan.K, scan.V - own.slab * SIDE, scan.K};
    };
    float skip = skip_of<Real>(scan, own.head);
    Square<Real> state[KEY_SLABS] = {};
    if (carried && scan.positions[0] != 0)
        UNROLLED(s, KEY_SLABS) state[s] = load_square<Real>(carried_rows(), s);

    // Queries are loaded a chunk ahead. Were that skipped without `out`, the compiler could not count the
    // loads in flight, and would wait for all of them. So that sweep draws its next keys into the cache.
    const void *ahead = out ? scan.q : scan.k;
    Loaded<Real> q[KEY_SLABS], k[KEY_SLABS];
    chunk_at(0).load_slabs(q, ahead);
#pragma unroll 1
    for (int number = 0; number < scan.chunks; number++) {
        auto chunk = chunk_at(number);
        const Gates &gates = chunk.record().gates;
        chunk.load_slabs(k, scan.k);
        Loaded<Real> v = load_square<Real>(chunk.like_v(scan.v), own.slab), reads = chunk.reads().load();
        Column e = load_column<Real>(gates.e), f = load_column<Real>(gates.f), b = load_column<Real>(gates.b);
        float decay = gates.e[SIDE - 1];
        Loaded<Real> inverse = {};
        if (scan.beta) inverse = chunk.inverse().load();

        Square<Real> y = {}, known = {}, u;
        scan.for_each_key_slab([&](int s) INLINE {
            auto entering = transposed(rounded(state[s]));
            if (out)
                y = add_product(y, q[s], entering);
            else
                chunk.state(own.slab, s).store(state[s]);
            if (scan.beta) known = add_product(known, k[s], entering);
        });
        if (scan.beta) {
            u = add_product<Real>({}, inverse, b * (-scan.erase * e * known + v));
        } else {
            u = b * Square<Real>(v);
        }
        if (out) {
            y = add_product(scan.read * e * y + skip * Square<Real>(v), reads, u);
            store_square(chunk.like_out(out), own.slab, y);
        } else {
            chunk.u(own.slab).store(u);
        }
        chunk_at(number + 1).load_slabs(q, ahead);
        scan.for_each_key_slab(
            [&](int s) INLINE { state[s] = add_product(decay * state[s], transposed(f * u), k[s]); });
    }
    if (carried)
        UNROLLED(s, KEY_SLABS) store_square(carried_rows(), s, state[s]);
}

constexpr int STEP_LANES = MAX_SCAN_SIZE / RUN, STEP_ROWS = THREADS / STEP_LANES;

// One token. Each row of the state has a lane for each Run, and crosses the memory bus once each way.
template <class Real, bool ALIGNED>
KERNEL(THREADS)
scan_step_kernel(ChunkedScan scan, void *out, float *carried) {
    int rows = scan.H * scan.V, own_row = block_index() * STEP_ROWS + thread_index() / STEP_LANES;
    int row = min(own_row, rows - 1), head = row / scan.V, col = thread_index() % STEP_LANES * RUN;
    bool is_inside = own_row < rows && col < scan.K;
    Place<ALIGNED> in_state(row, col, scan.K), in_keys(head / (scan.H / scan.G), col, scan.K);
    Run q = {}, k = {}, state = {};
    if (is_inside) {
        q = in_keys.template load<Real>(scan.q), k = in_keys.template load<Real>(scan.k);
        if (scan.positions[0] != 0) state = in_state.template load<float>(carried);
    }
    auto recall = [&](Run by) INLINE {
        float sum = 0;
        UNROLLED(i, RUN) sum += state[i] * by[i];
        return reduce_lanes<STEP_LANES, 1>(sum, Sum());
    };

    Gate<Real> gate(scan, 0, head);
    float v = load_element<Real>(scan.v, row);
    state *= fast_exp2(gate.exponent);
    float u = gate.strength * (scan.beta ? v - scan.erase * recall(k) : v);
    UNROLLED(i, RUN) state[i] += u * k[i];
    float y = scan.read * recall(q) + skip_of<Real>(scan, head) * v;
    if (!is_inside) return;
    in_state.template store<float>(carried, state);
    if (col == 0) store_element<Real>(out, row, y);
}

void sweep_forward(const ChunkedScan &scan, void *out, float *state) {
    specialize(scan.is_aligned(out, state), [&](auto real, auto ALIGNED) {
        using Real = decltype(real);
        launch("scan_prepare", scan_prepare_kernel<Real, ALIGNED>, scan.records(), THREADS, scan);
        launch("scan_forward", scan_forward_kernel<Real, ALIGNED>, Sweep::blocks(scan), THREADS, scan, out,
               state);
    });
}

void scan_forward(const ScanForward *op) {
    ChunkedScan scan(op->scan, false);
    if (scan.T > 1 || !op->state) return sweep_forward(scan, op->out, op->state);
    specialize(is_aligned(scan.K, scan.q, scan.k, op->state), [&](auto real, auto ALIGNED) {
        launch("scan_step", scan_step_kernel<decltype(real), ALIGNED>, ceil_div(scan.H * scan.V, STEP_ROWS),
               THREADS, scan, op->out, op->state);
    });
}

} // namespace gpu
