// Layer norm and RMSNorm, both ways. A block is as wide as a row, a Run to a thread, so the row is read once
// and stays in registers, and so do the weights and their gradients. Rows too wide for that, or not aligned,
// are not HELD: the block walks along them, and reads them again from the cache.
#include "launch.h"

namespace gpu {

// Loading an element at a time takes more registers than a large block leaves on gfx906.
constexpr int most_threads(bool aligned) { return aligned ? MOST_THREADS : MOST_THREADS / 2; }

// A thread's share of each row.
template <class Real, bool HELD, bool ALIGNED>
struct Columns {
    static constexpr int ROWS = HELD ? 2 : 1; // at a time, to have more loads in flight between barriers
    int C, threads;

    DEVICE static int first() { return thread_index() * RUN; }

    // Calls body(col) for each of the thread's Runs.
    template <class Body>
    DEVICE void each(Body body) const {
        if constexpr (HELD) {
            if (first() < C) body(first());
        } else {
#pragma unroll 1
            for (int col = first(); col < C; col += threads * RUN) body(col);
        }
    }

    DEVICE Place<ALIGNED> at(int row, int col) const { return {size_t(row), col, C}; }

    // One row of a tensor: row(col) is the thread's Run there.
    struct Row {
        const Real *start;
        int C;
        Run held;

        DEVICE Run load(int col) const { return unpack(load_pack<ALIGNED>(start + col, C - col)); }
        DEVICE Run operator()(int col) const { return HELD ? held : load(col); }
    };

    DEVICE Row row(const void *tensor, int index) const {
        Row row = {static_cast<const Real *>(tensor) + size_t(index) * C, C, {}};
        if (HELD && first() < C) row.held = row.load(first());
        return row;
    }

    // As a Row, of offset + values. Those are zeros if there are none.
    DEVICE auto parameter(const void *values, float offset) const {
        auto load = [=, *this](int col) INLINE {
            Run run = values ? at(0, col).template load<Real>(values) : Run{};
            UNROLLED(i, RUN) run[i] += offset;
            return run;
        };
        Run held = HELD && first() < C ? load(first()) : Run{};
        return [=](int col) INLINE { return HELD ? held : load(col); };
    }
};

template <class Real, bool HELD, bool ALIGNED>
KERNEL(most_threads(ALIGNED))
layernorm_forward_kernel(LayerNormForward op, int threads, int blocks) {
    using Own = Columns<Real, HELD, ALIGNED>;
    constexpr int ROWS = Own::ROWS;
    Own own = {op.C, threads};
    auto weight = own.parameter(op.weight, op.offset), bias = own.parameter(op.bias, 0);
    float per_channel = 1.0f / op.C;

    for (int first = block_index() * ROWS; first < op.N; first += blocks * ROWS) {
        typename Own::Row inp[ROWS];
        float mean[ROWS] = {}, squares[ROWS] = {};
        UNROLLED(r, ROWS) inp[r] = own.row(op.inp, min(first + r, op.N - 1));
        if (op.mean) {
            UNROLLED(r, ROWS)
                own.each([&](int col) INLINE {
                    Run x = inp[r](col);
                    UNROLLED(i, RUN) mean[r] += x[i];
                });
            reduce_block(mean, threads, Sum());
        }

        UNROLLED(r, ROWS) {
            mean[r] *= per_channel;
            own.each([&](int col) INLINE {
                Run x = inp[r](col);
                UNROLLED(i, RUN)
                    squares[r] += ALIGNED || col + i < op.C ? (x[i] - mean[r]) * (x[i] - mean[r]) : 0;
            });
        }
        reduce_block(squares, threads, Sum());

        UNROLLED(r, ROWS) {
            if (first + r >= op.N) break;
            float rstd = fast_rsqrt(squares[r] * per_channel + op.epsilon);
            own.each([&](int col) INLINE {
                Run x = inp[r](col), w = weight(col), b = bias(col);
                UNROLLED(i, RUN) x[i] = (x[i] - mean[r]) * rstd * w[i] + b[i];
                if (op.residual) x += own.at(first + r, col).template load<Real>(op.residual);
                own.at(first + r, col).template store<Real>(op.out, x);
            });
            if (thread_index() != 0) continue;
            if (op.mean) op.mean[first + r] = mean[r];
            op.rstd[first + r] = rstd;
        }
    }
}

// With n the normalized input and g = dout * weight:  dinp = rstd * (g - mean(g) - n * mean(g * n))
// RMSNorm lacks the mean(g). Unless the norm is frozen, each block leaves two rows in `partials`: its share
// of dweight and of dbias.
template <class Real, bool HELD, bool ALIGNED>
KERNEL(most_threads(ALIGNED))
layernorm_backward_kernel(LayerNormBackward op, int threads, int blocks, float *partials) {
    using Own = Columns<Real, HELD, ALIGNED>;
    constexpr int ROWS = Own::ROWS;
    Own own = {op.C, threads};
    auto weight = own.parameter(op.weight, op.offset);
    float per_channel = 1.0f / op.C;
    Run dweight = {}, dbias = {};
    int partial = 2 * block_index();
    auto store_sums = [&](int col) INLINE {
        if (op.dweight) own.at(partial, col).template store<float>(partials, dweight);
        if (op.dbias) own.at(partial + 1, col).template store<float>(partials, dbias);
    };
    if (!HELD) own.each(store_sums);

    for (int first = block_index() * ROWS; first < op.N; first += blocks * ROWS) {
        typename Own::Row inp[ROWS], dout[ROWS];
        float mean[ROWS], rstd[ROWS], sums[2 * ROWS] = {};
        UNROLLED(r, ROWS) {
            int row = min(first + r, op.N - 1);
            inp[r] = own.row(op.inp, row), dout[r] = own.row(op.dout, row);
            mean[r] = op.mean ? op.mean[row] : 0, rstd[r] = op.rstd[row];
        }
        UNROLLED(r, ROWS)
            own.each([&](int col) INLINE {
                Run x = inp[r](col), d = dout[r](col), w = weight(col);
                UNROLLED(i, RUN) {
                    sums[2 * r] += d[i] * w[i];
                    sums[2 * r + 1] += d[i] * w[i] * ((x[i] - mean[r]) * rstd[r]);
                }
            });
        reduce_block(sums, threads, Sum());

        UNROLLED(r, ROWS) {
            if (first + r >= op.N) break;
            if (!op.mean) sums[2 * r] = 0;
            own.each([&](int col) INLINE {
                if (!HELD && op.dweight) {
                    dweight = own.at(partial, col).template load<float>(partials);
                    if (op.dbias) dbias = own.at(partial + 1, col).template load<float>(partials);
                }
                Run x = inp[r](col), d = dout[r](col), w = weight(col);
                Run dinp = op.dresidual ? own.at(first + r, col).template load<Real>(op.dresidual) : Run{};
                UNROLLED(i, RUN) {
                    float n = (x[i] - mean[r]) * rstd[r];
                    dinp[i] += rstd[r] * (d[i] * w[i] - (sums[2 * r] + n * sums[2 * r + 1]) * per_channel);
                    dweight[i] += d[i] * n;
                    dbias[i] += d[i];
                }
                own.at(first + r, col).template store<Real>(op.dinp, dinp);
                if (!HELD) store_sums(col);
            });
        }
    }
    if (HELD) own.each(store_sums);
}

// Calls body(Real(), HELD, ALIGNED, threads) with a block that spans C channels if it can.
template <class Body>
static void specialize_width(int C, bool aligned, Body body) {
    int spanning = ceil_div(C, RUN * 64) * 64;
    specialize(aligned, [&](auto real, auto ALIGNED) {
        if constexpr (ALIGNED) {
            if (spanning <= MOST_THREADS) return body(real, std::true_type(), ALIGNED, spanning);
        }
        body(real, std::false_type(), ALIGNED, min(spanning, most_threads(ALIGNED)));
    });
}

// A block takes enough rows that its weights, and its partial sums, are a small part of its traffic.
constexpr int FORWARD_ROWS = 16, BACKWARD_ROWS = 40;

void layernorm_forward(const LayerNormForward *op) {
    int blocks = ceil_div(op->N, FORWARD_ROWS);
    bool aligned = is_aligned(op->C, op->out, op->inp, op->weight, op->bias, op->residual);
    specialize_width(op->C, aligned, [&](auto real, auto HELD, auto ALIGNED, int threads) {
        launch("layernorm_forward", layernorm_forward_kernel<decltype(real), HELD, ALIGNED>, blocks, threads,
               *op, threads, blocks);
    });
}

void layernorm_backward(const LayerNormBackward *op) {
    int room = int(context.workspace_floats / (2 * op->C));
    int blocks = min(ceil_div(op->N, BACKWARD_ROWS), min(8 * context.compute_units, room));
    bool aligned = is_aligned(op->C, op->dinp, op->dresidual, op->dout, op->inp, op->weight);
    specialize_width(op->C, aligned, [&](auto real, auto HELD, auto ALIGNED, int threads) {
        launch("layernorm_backward", layernorm_backward_kernel<decltype(real), HELD, ALIGNED>, blocks,
               threads, *op, threads, blocks, context.workspace);
    });
    if (op->dweight) sum_partials(op->dweight, context.workspace, blocks, op->C, 2 * op->C, op->accumulate);
    if (op->dbias)
        sum_partials(op->dbias, context.workspace + op->C, blocks, op->C, 2 * op->C, op->accumulate);
}

} // namespace gpu
