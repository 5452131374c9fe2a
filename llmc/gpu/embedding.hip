// Token and position embeddings, both ways. A block takes one row, or all rows with one id.
#include "launch.h"

namespace gpu {

constexpr int THREADS = 128;

template <class Real, bool ALIGNED>
KERNEL(THREADS)
embedding_forward_kernel(EmbeddingForward op) {
    using At = Place<ALIGNED>;
    int row = block_index(), token = op.tokens[row], position = op.wpe ? op.positions[row] : 0;
    for (int col = thread_index() * RUN; col < op.C; col += THREADS * RUN) {
        Run run = At(token, col, op.C).template load<Real>(op.wte);
        run *= op.scale;
        if (op.wpe) run += At(position, col, op.C).template load<Real>(op.wpe);
        At(row, col, op.C).template store<Real>(op.out, run);
    }
}

// There is a block for every entry of `order`. The first of each id's does that id's whole sum.
template <class Real, bool ALIGNED>
KERNEL(THREADS)
embedding_backward_kernel(EmbeddingBackward op) {
    using At = Place<ALIGNED>;
    int first = block_index(), id = op.ids[op.order[first]];
    if (id == op.frozen_id || (first > 0 && op.ids[op.order[first - 1]] == id)) return;

    // With the end known in advance, a common token's many loads do not wait on each other.
    int end = first_where(first + 1, op.N, [&](int i) INLINE { return op.ids[op.order[i]] != id; });
    for (int col = thread_index() * RUN; col < op.C; col += THREADS * RUN) {
        Run sum = At(id, col, op.C).template load<float>(op.dtable);
#pragma unroll 8
        for (int i = first; i < end; i++) {
            Run term = At(op.order[i], col, op.C).template load<Real>(op.dout);
            term *= op.scale;
            sum += term;
        }
        At(id, col, op.C).template store<float>(op.dtable, sum);
    }
}

void embedding_forward(const EmbeddingForward *op) {
    specialize(is_aligned(op->C, op->out, op->wte, op->wpe), [&](auto real, auto ALIGNED) {
        launch("embedding_forward", embedding_forward_kernel<decltype(real), ALIGNED>, op->N, THREADS, *op);
    });
}

void embedding_backward(const EmbeddingBackward *op) {
    specialize(is_aligned(op->C, op->dtable, op->dout), [&](auto real, auto ALIGNED) {
        launch("embedding_backward", embedding_backward_kernel<decltype(real), ALIGNED>, op->N, THREADS, *op);
    });
}

} // namespace gpu
