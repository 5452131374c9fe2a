// The end of a GEMM: takes the sums from the accumulators to a Product's finish(), with whatever that reads.
// The reads go out in batches, each of which waits on memory once.
#pragma once

#include <utility>

#include "kernel.h"

namespace gpu {

// A tensor that an epilogue reads, or NULL. The epilogue may also overwrite it, since each Run has one owner.
struct Input {
    const void *tensor;
    bool one_row = false; // for every row of the output
};

template <class Element, int N>
struct Inputs {
    using Real = Element;
    static constexpr int COUNT = N;
    Input each[N];
};

// Where a thread's Runs lie in an output of rows x cols. Some may be past its edges.
struct Spread {
    int rows, cols, first_row, first_col, row_step = 0, col_step = 0;

    DEVICE int row(int m) const { return first_row + m * row_step; }
    DEVICE int col(int n) const { return first_col + n * col_step; }
    DEVICE bool has(int m, int n) const { return row(m) < rows && col(n) < cols; }
};

// The inputs of M x N Runs, from row `first` of a Spread on.
template <class Product, bool ALIGNED, int M, int N>
struct Batch {
    using List = decltype(std::declval<Product>().inputs());
    using Real = typename List::Real;
    Pack<Real, RUN> loaded[M][N][List::COUNT] = {};

    DEVICE Batch(const Product &product, Spread at, int first = 0) {
        List inputs = product.inputs();
        UNROLLED(i, List::COUNT) {
            auto [tensor, one_row] = inputs.each[i];
            if (!tensor) continue;
            UNROLLED(m, M)
                UNROLLED(n, N) {
                    if (one_row && m > 0) continue;
                    Place<ALIGNED> place(one_row ? 0 : min(at.row(first + m), at.rows - 1),
                                         min(at.col(n), (at.cols - 1) / RUN * RUN), at.cols);
                    loaded[m][n][i] =
                        load_pack<ALIGNED>(static_cast<const Real *>(tensor) + place.offset, place.count);
                }
        }
        // All arrive here. A wait among the stores would, on gfx9, wait for those too.
        UNROLLED(m, M)
            UNROLLED(n, N)
                UNROLLED(i, List::COUNT)
                    UNROLLED(w, loaded[m][n][i].WORDS) {
                        uint32_t &word = loaded[m][n][i].words[w];
                        word = inputs.each[i].one_row && m > 0 ? loaded[0][n][i].words[w] : anchored(word);
                    }
    }
};

// In two batches, or three if CRAMPED. The first is smaller: the others also have the registers of its sums.
template <bool ALIGNED, bool CRAMPED, int FIRST = 0, class Product, int N, int M>
DEVICE void finish_sums(const Product &product, const Run (&sums)[N][M], Spread at) {
    constexpr int COUNT = min(M - FIRST, CRAMPED ? (FIRST ? 3 : 2) : FIRST ? M : ceil_div(3 * M, 8));
    Batch<Product, ALIGNED, COUNT, N> batch(product, at, FIRST);
    UNROLLED(m, COUNT)
        UNROLLED(n, N) {
            int row = at.row(FIRST + m), col = at.col(n);
            if (at.has(FIRST + m, n))
                product.finish(Place<ALIGNED>(row, col, at.cols), row, col, sums[n][FIRST + m],
                               batch.loaded[m][n]);
        }
    if constexpr (FIRST + COUNT < M) finish_sums<ALIGNED, CRAMPED, FIRST + COUNT>(product, sums, at);
}

} // namespace gpu
