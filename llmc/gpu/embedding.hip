// Token and position embeddings, both ways. A block takes one position, or one token.
#include "launch.h"

namespace gpu {

constexpr int THREADS = 128;

template <class Real, bool ALIGNED>
KERNEL(THREADS)
embedding_forward_kernel(EmbeddingForward op) {
    using At = Place<ALIGNED>;
    int t = block_index();
    for (int col = thread_index() * RUN; col < op.C; col += THREADS * RUN) {
        Run position = At(t, col, op.C).template load<Real>(op.wpe);
#pragma unroll 4
        for (int row = t; row < op.B * op.T; row += op.T) {
            Run run = At(op.tokens[row], col, op.C).template load<Real>(op.wte);
            run += position;
            At(row, col, op.C).template store<Real>(op.out, run);
        }
    }
}

// There is a block for every entry of `order`. The first of each token's does that token's whole sum.
template <class Real, bool ALIGNED>
KERNEL(THREADS)
token_gradient_kernel(EmbeddingBackward op) {
    using At = Place<ALIGNED>;
    int first = block_index(), token = op.tokens[op.order[first]];
    if (first > 0 && op.tokens[op.order[first - 1]] == token) return;

    // With the end known in advance, a common token's many loads do not wait on each other.
    int end = first + 1;
    for (int limit = op.B * op.T; end < limit;) {
        int middle = (end + limit) / 2;
        if (op.tokens[op.order[middle]] == token)
            end = middle + 1;
        else
            limit = middle;
    }
    for (int col = thread_index() * RUN; col < op.C; col += THREADS * RUN) {
        Run sum = At(token, col, op.C).template load<float>(op.dwte);
#pragma unroll 8
        for (int i = first; i < end; i++) sum += At(op.order[i], col, op.C).template load<Real>(op.dout);
        At(token, col, op.C).template store<float>(op.dwte, sum);
    }
}

template <class Real, bool ALIGNED>
KERNEL(THREADS)
position_gradient_kernel(EmbeddingBackward op) {
    using At = Place<ALIGNED>;
    int t = block_index();
    for (int col = thread_index() * RUN; col < op.C; col += THREADS * RUN) {
        Run sum = op.accumulate ? At(t, col, op.C).template load<float>(op.dwpe) : Run{};
#pragma unroll 4
        for (int b = 0; b < op.B; b++) sum += At(b * op.T + t, col, op.C).template load<Real>(op.dout);
        At(t, col, op.C).template store<float>(op.dwpe, sum);
    }
}

void embedding_forward(const EmbeddingForward *op) {
    specialize(is_aligned(op->C, op->out, op->wte, op->wpe), [&](auto real, auto ALIGNED) {
        launch("embedding_forward", embedding_forward_kernel<decltype(real), ALIGNED>, op->T, THREADS, *op);
    });
}

void embedding_backward(const EmbeddingBackward *op) {
    specialize(is_aligned(op->C, op->dwte, op->dwpe, op->dout), [&](auto real, auto ALIGNED) {
        launch("token_gradient", token_gradient_kernel<decltype(real), ALIGNED>, op->B * op->T, THREADS, *op);
        launch("position_gradient", position_gradient_kernel<decltype(real), ALIGNED>, op->T, THREADS, *op);
    });
}

} // namespace gpu
