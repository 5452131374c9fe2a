// The second half of a sum over rows: adds the blocks' partial sums, in an order that never varies.
#include "launch.h"

namespace gpu {

constexpr int COLUMNS = 16, TEAMS = 16;

KERNEL(COLUMNS *TEAMS)
sum_partials_kernel(float *out, const float *partials, int count, int width, int stride, bool accumulate) {
    auto &per_team = shared<float[TEAMS][COLUMNS]>();
    int own = thread_index() % COLUMNS, team = thread_index() / COLUMNS, col = block_index() * COLUMNS + own;
    float sum = 0;
    if (col < width)
#pragma unroll 4
        for (int p = team; p < count; p += TEAMS)
            sum += memory_load<float>(partials + size_t(p) * stride + col);
    per_team[team][own] = sum;
    barrier();
    if (team != 0 || col >= width) return;
#pragma unroll
    for (int other = 1; other < TEAMS; other++) sum += per_team[other][own];
    out[col] = accumulate ? out[col] + sum : sum;
}

void sum_partials(float *out, const float *partials, int count, int width, int stride, bool accumulate) {
    launch("sum_partials", sum_partials_kernel, ceil_div(width, COLUMNS), COLUMNS * TEAMS, out, partials,
           count, width, stride, accumulate);
}

} // namespace gpu
