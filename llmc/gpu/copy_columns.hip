// Copies or adds some columns of one tensor to some of another. A thread takes one Run, so that narrow rows
// still fill a block.
#include "launch.h"

namespace gpu {

constexpr int THREADS = 256;

template <class Real, bool ALIGNED>
KERNEL(THREADS)
copy_columns_kernel(CopyColumns op) {
    unsigned item = unsigned(block_index()) * THREADS + thread_index(), runs = ceil_div(op.C, RUN);
    int row = item / runs, col = item % runs * RUN;
    if (row >= op.N) return;
    Place<ALIGNED> from(row, col, op.C, op.inp_stride),
        to(op.rows ? op.rows[row] : row, col, op.C, op.out_stride);
    Run run = from.template load<Real>(op.inp);
    if (op.accumulate) run += to.template load<Real>(op.out);
    to.template store<Real>(op.out, run);
}

void copy_columns(const CopyColumns *op) {
    bool aligned =
        is_aligned(op->C, op->out, op->inp) && is_aligned(op->out_stride) && is_aligned(op->inp_stride);
    size_t blocks = ceil_div(size_t(op->N) * ceil_div(op->C, RUN), THREADS);
    specialize(aligned, [&](auto real, auto ALIGNED) {
        launch("copy_columns", copy_columns_kernel<decltype(real), ALIGNED>, blocks, THREADS, *op);
    });
}

} // namespace gpu
