// Layer norm, both ways. A block is as wide as a row, so the row is read once and stays in registers, and a
// thread keeps the same columns throughout, so the weight's gradient adds up in registers too.
#include "launch.h"

namespace gpu {

// A thread's RUNS Runs of each row. Those past the row's end are zero.
template <class Real, int RUNS, bool ALIGNED>
struct Columns {
    int C, threads;

    DEVICE int col(int j) const { return (j * threads + thread_index()) * RUN; }
    DEVICE bool holds(int j, int i) const { return col(j) + (ALIGNED ? 0 : i) < C; }

    DEVICE Run load(const void *tensor, int row, int j) const {
        return holds(j, 0) ? Place<ALIGNED>(row, col(j), C).template load<Real>(tensor) : Run{};
    }
    template <class As = Real>
    DEVICE void store(void *tensor, int row, int j, Run run) const {
        if (holds(j, 0)) Place<ALIGNED>(row, col(j), C).template store<As>(tensor, run);
    }
};

// Narrow rows go several at a time, to have more loads in flight between barriers.
constexpr int rows_at_once(int runs) { return runs == 1 ? 2 : 1; }

template <class Real, int RUNS, bool ALIGNED>
KERNEL(MOST_THREADS)
layernorm_forward_kernel(LayerNormForward op, int threads) {
    constexpr int ROWS = rows_at_once(RUNS);
    Columns<Real, RUNS, ALIGNED> own = {op.C, threads};
    int first = block_index() * ROWS;
    float per_channel = 1.0f / op.C, sums[ROWS] = {}, squares[ROWS] = {};

    Run x[ROWS][RUNS];
    UNROLLED(r, ROWS)
        UNROLLED(j, RUNS) x[r][j] = own.load(op.inp, min(first + r, op.N - 1), j);
    UNROLLED(r, ROWS)
        UNROLLED(j, RUNS)
            UNROLLED(i, RUN) sums[r] += x[r][j][i];
    reduce_block(sums, threads, Sum());

    UNROLLED(r, ROWS)
        UNROLLED(j, RUNS)
            UNROLLED(i, RUN) {
                x[r][j][i] = own.holds(j, i) ? x[r][j][i] - sums[r] * per_channel : 0;
                squares[r] += x[r][j][i] * x[r][j][i];
            }
    reduce_block(squares, threads, Sum());

    UNROLLED(j, RUNS) {
        Run weight = own.load(op.weight, 0, j), bias = own.load(op.bias, 0, j);
        UNROLLED(r, ROWS) {
            if (first + r >= op.N) break;
            float rstd = fast_rsqrt(squares[r] * per_channel + 1e-5f);
            UNROLLED(i, RUN) x[r][j][i] = x[r][j][i] * rstd * weight[i] + bias[i];
            own.store(op.out, first + r, j, x[r][j]);
            if (own.col(j) != 0) continue;
            op.mean[first + r] = sums[r] * per_channel;
            op.rstd[first + r] = rstd;
        }
    }
}

// With n the normalized input and g = dout * weight:  dinp = rstd * (g - mean(g) - n * mean(g * n))
// Each block leaves two rows in `partials`: its share of dweight and of dbias.
template <class Real, int RUNS, bool ALIGNED>
KERNEL(MOST_THREADS)
layernorm_backward_kernel(LayerNormBackward op, int threads, int blocks, float *partials) {
    constexpr int ROWS = rows_at_once(RUNS);
    Columns<Real, RUNS, ALIGNED> own = {op.C, threads};
    float per_channel = 1.0f / op.C;
    Run weight[RUNS], dweight[RUNS] = {}, dbias[RUNS] = {};
    UNROLLED(j, RUNS) weight[j] = own.load(op.weight, 0, j);

    for (int first = block_index() * ROWS; first < op.N; first += blocks * ROWS) {
        Run n[ROWS][RUNS], g[ROWS][RUNS];
        float rstd[ROWS], sums[2 * ROWS] = {};
        UNROLLED(r, ROWS) {
            int row = min(first + r, op.N - 1);
            float mean = op.mean[row];
            rstd[r] = op.rstd[row];
            UNROLLED(j, RUNS) {
                n[r][j] = own.load(op.inp, row, j);
                g[r][j] = own.load(op.dout, row, j);
                UNROLLED(i, RUN) {
                    float dout = first + r < op.N ? g[r][j][i] : 0;
                    n[r][j][i] = (n[r][j][i] - mean) * rstd[r];
                    g[r][j][i] = dout * weight[j][i];
                    dweight[j][i] += dout * n[r][j][i];
                    dbias[j][i] += dout;
                    sums[2 * r] += g[r][j][i];
                    sums[2 * r + 1] += g[r][j][i] * n[r][j][i];
                }
            }
        }
        reduce_block(sums, threads, Sum());

        UNROLLED(r, ROWS)
            UNROLLED(j, RUNS) {
                if (first + r >= op.N) break;
                Run dinp = op.dresidual ? own.load(op.dresidual, first + r, j) : Run{};
                UNROLLED(i, RUN)
                    dinp[i] +=
                        rstd[r] * (g[r][j][i] - (sums[2 * r] + n[r][j][i] * sums[2 * r + 1]) * per_channel);
                own.store(op.dinp, first + r, j, dinp);
            }
    }
    UNROLLED(j, RUNS) {
        own.template store<float>(partials, 2 * block_index(), j, dweight[j]);
        own.template store<float>(partials, 2 * block_index() + 1, j, dbias[j]);
    }
}

// Calls body(Real(), RUNS, ALIGNED, threads) with a block that spans C channels.
template <class Body>
static void specialize_width(int C, bool aligned, Body body) {
    constexpr int MOST_RUNS = MAX_CHANNELS / (MOST_THREADS * RUN);
    auto threads = [&](int runs) { return ceil_div(C, runs * RUN * 64) * 64; };
    specialize(aligned, [&](auto real, auto ALIGNED) {
        if (threads(1) <= MOST_THREADS)
            return body(real, std::integral_constant<int, 1>(), ALIGNED, threads(1));
        body(real, std::integral_constant<int, MOST_RUNS>(), ALIGNED, threads(MOST_RUNS));
    });
}

void layernorm_forward(const LayerNormForward *op) {
    bool aligned = is_aligned(op->C, op->out, op->inp, op->weight, op->bias);
    specialize_width(op->C, aligned, [&](auto real, auto RUNS, auto ALIGNED, int threads) {
        launch("layernorm_forward", layernorm_forward_kernel<decltype(real), RUNS, ALIGNED>,
               ceil_div(op->N, rows_at_once(RUNS)), threads, *op, threads);
    });
}

void layernorm_backward(const LayerNormBackward *op) {
    constexpr int LEAST_ROWS = 32; // in a block, so that its partial sums are a small part of the traffic
    int room = int(context.workspace_floats / (2 * op->C));
    int blocks = min(ceil_div(op->N, LEAST_ROWS), min(8 * context.compute_units, room));
    bool aligned = is_aligned(op->C, op->dinp, op->dresidual, op->dout, op->inp, op->weight);
    specialize_width(op->C, aligned, [&](auto real, auto RUNS, auto ALIGNED, int threads) {
        launch("layernorm_backward", layernorm_backward_kernel<decltype(real), RUNS, ALIGNED>, blocks,
               threads, *op, threads, blocks, context.workspace);
    });
    sum_partials(op->dweight, context.workspace, blocks, op->C, 2 * op->C, op->accumulate);
    sum_partials(op->dbias, context.workspace + op->C, blocks, op->C, 2 * op->C, op->accumulate);
}

} // namespace gpu
