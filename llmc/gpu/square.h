// Matrices of 64 x 64 that a block holds in its registers, so that a kernel can be written as its formulas.
//
// On every core a thread holds one patch: a Run in each of two neighbouring rows. Two rows make a whole word
// of a column, so a square goes into LDS as easily turned as straight, and any result can be either operand.
#pragma once

#include "tile.h"
#include "workspace.h"

namespace gpu {

constexpr int SIDE = SCAN_CHUNK, PAIRS = SIDE / 2, RUNS = SIDE / RUN;
static_assert(PAIRS * RUNS == THREADS);

struct Patch {
    unsigned row, col;
};

// The thread's own, which is where the core leaves its part of a multiply's result.
template <class Real, class Core = CoreFor<Real>>
DEVICE Patch patch() {
    constexpr unsigned ACROSS = SIDE / Core::COLS;
    unsigned row = Core::row(), own_wave = wave();
    // Where two rows are read at once, they must lie in different banks.
    if constexpr (Core::GROUP_STRIDE == 1) row = row % 2 * 4 + row / 2;
    return {(own_wave / ACROSS * Core::ROWS + row) * 2, own_wave % ACROSS * Core::COLS + Core::col()};
}

// A number for each row: a diagonal matrix, or the thread's share of each row's sum.
struct Column {
    float rows[2];
};

DEVICE Column operator*(Column a, Column b) { return {a.rows[0] * b.rows[0], a.rows[1] * b.rows[1]}; }
DEVICE Column operator*(float factor, Column b) { return Column{factor, factor} * b; }
DEVICE void operator+=(Column &a, Column b) { a = {a.rows[0] + b.rows[0], a.rows[1] + b.rows[1]}; }

template <class Real>
DEVICE Column load_column(const float (&values)[SIDE]) {
    return bit_cast<Column>(memory_load<Pack<float, 2>>(values + patch<Real>().row));
}

// In fp32, as the core for Real lays it out. Its `*` works element by element.
template <class Real>
struct Square {
    using Stored = typename CoreFor<Real>::Stored;
    Run rows[2];

    DEVICE Pack<Stored, RUN> operand(int m) const { return pack<Stored>(rows[m]); }

    // Element i of the patch's row m is element(m, i).
    template <class Element>
    DEVICE static Square of(Element element) {
        Square square;
        UNROLLED(m, 2)
            UNROLLED(i, RUN) square.rows[m][i] = element(m, i);
        return square;
    }

    // The same where keeps(row, col), and 0 elsewhere.
    template <class Keeps>
    DEVICE Square where(Keeps keeps, Patch at = patch<Real>()) const {
        return of([&](int m, int i) INLINE { return keeps(at.row + m, at.col + i) ? rows[m][i] : 0; });
    }
    DEVICE Square below_diagonal() const {
        return where([](unsigned row, unsigned col) INLINE { return col < row; });
    }
    DEVICE static Square ones() {
        return of([](int, int) INLINE { return 1.0f; });
    }

    DEVICE Column row_sums() const {
        Column sums = {};
        UNROLLED(m, 2)
            UNROLLED(i, RUN) sums.rows[m] += rows[m][i];
        return sums;
    }

    DEVICE friend Square operator+(Square a, Square b) {
        return of([&](int m, int i) INLINE { return a.rows[m][i] + b.rows[m][i]; });
    }
    DEVICE friend Square operator*(Square a, Square b) {
        return of([&](int m, int i) INLINE { return a.rows[m][i] * b.rows[m][i]; });
    }
    DEVICE friend Square operator*(Column a, Square b) {
        return of([&](int m, int i) INLINE { return a.rows[m] * b.rows[m][i]; });
    }
    DEVICE friend Square operator*(float factor, Square b) { return Column{factor, factor} * b; }
    DEVICE friend Column dot(Square a, Square b) { return (a * b).row_sums(); }
};

// A square as it came from memory. What lay past an edge turns to 0 only when used, so nothing waits till
// then.
template <class Real, class Element = Real>
struct Loaded {
    using Stored = typename CoreFor<Real>::Stored;
    Pack<Element, RUN> rows[2];
    bool is_inside[2];

    DEVICE Pack<Element, RUN> row(int m) const {
        Pack<Element, RUN> kept;
        UNROLLED(i, kept.WORDS) kept.words[i] = is_inside[m] ? rows[m].words[i] : 0;
        return kept;
    }
    DEVICE Pack<Stored, RUN> operand(int m) const { return widen<Stored>(row(m)); }
    DEVICE operator Square<Real>() const { return {unpack(row(0)), unpack(row(1))}; }
};

// For a square that is an operand in two branches, each of which would round it.
template <class Real>
DEVICE Loaded<Real, typename Square<Real>::Stored> rounded(Square<Real> square) {
    return {{square.operand(0), square.operand(1)}, {true, true}};
}

// The square of a tensor that begins `slab` sides from the window's left edge.
template <class Real, class Element>
DEVICE Loaded<Real, Element> load_square(Window<Element, true> from, int slab) {
    int row = patch<Real>().row, col = slab * SIDE + patch<Real>().col;
    Loaded<Real, Element> loaded;
    UNROLLED(m, 2) {
        loaded.rows[m] = from.template load<Edge::Repeat, RUN>(row + m, col);
        loaded.is_inside[m] = row + m < from.rows && col < from.cols;
    }
    return loaded;
}

// Rows that are not aligned come an element at a time, in a loop: unrolled, their addresses would spill.
template <class Real, class Element>
DEVICE Loaded<Real, Element> load_square(Window<Element, false> from, int slab) {
    int row = anchored(patch<Real>().row), col = anchored(slab * SIDE + patch<Real>().col);
    Run rows[2] = {};
#pragma unroll 1
    for (int i = 0; i < RUN; i++)
        UNROLLED(m, 2) {
            float element = float(from.at(min(row + m, from.rows - 1), min(col + i, from.cols - 1)));
            UNROLLED(j, RUN - 1) rows[m][j] = rows[m][j + 1];
            rows[m][RUN - 1] = row + m < from.rows && col + i < from.cols ? element : 0;
        }
    return {{pack<Element>(rows[0]), pack<Element>(rows[1])}, {true, true}};
}

template <class Real, class Element, bool ALIGNED>
DEVICE void store_square(Window<Element, ALIGNED> to, int slab, Square<Real> square) {
    int row = anchored(patch<Real>().row), col = anchored(slab * SIDE + patch<Real>().col);
    UNROLLED(m, 2) {
        auto *run = const_cast<Element *>(displaced(to.origin, element_at(row + m, col, to.stride)));
        if (row + m < to.rows && col < to.cols)
            store_pack<ALIGNED>(run, to.cols - col, pack<Element>(square.rows[m]));
    }
}

// A square in scratch memory. It has no edges, and neighbouring lanes have neighbouring Runs.
template <class Real>
struct Saved {
    Pack<Real, RUN> runs[2][RUNS][PAIRS];

    DEVICE Loaded<Real> load(Patch at = patch<Real>()) const {
        Loaded<Real> loaded = {{}, {true, true}};
        UNROLLED(m, 2) loaded.rows[m] = memory_load<Pack<Real, RUN>>(&runs[m][at.col / RUN][at.row / 2]);
        return loaded;
    }
    DEVICE void store(Square<Real> square, Patch at = patch<Real>()) {
        UNROLLED(m, 2) memory_store(&runs[m][at.col / RUN][at.row / 2], pack<Real>(square.rows[m]));
    }
};

// Each function below has all of the LDS, from a barrier on.
template <class Real>
union SquareLds {
    using Operand = Tile<typename CoreFor<Real>::Stored, SIDE, SIDE>;
    Operand operands[2];
    Pack<float, 4> triangle[2][2][RUNS][PAIRS + 1];
    float shares[THREADS / SIDE][RUNS][SIDE];
};

template <class Matrix>
struct Transposed {
    Matrix matrix;
};
template <class Matrix>
DEVICE Transposed<Matrix> transposed(Matrix matrix) {
    return {matrix};
}

template <class Real, bool TURNED, class Matrix, class Operand>
DEVICE void commit(Operand &tile, const Matrix &matrix) {
    using Stored = typename Matrix::Stored;
    constexpr unsigned CHUNK = Operand::CHUNK;
    Patch at = patch<Real>();
    Pack<Stored, RUN> rows[] = {matrix.operand(0), matrix.operand(1)};
    if constexpr (TURNED) {
        UNROLLED(i, RUN)
            memory_store(tile.bytes + Operand::offset({at.col, at.row}, {unsigned(i), 0}),
                         column<Stored>(rows, i));
    } else {
        UNROLLED(m, 2)
            UNROLLED(i, RUN / CHUNK)
                memory_store(tile.bytes + Operand::offset({at.row, at.col}, {unsigned(m), i * CHUNK}),
                             piece<Pack<Stored, CHUNK>>(rows[m], i));
    }
}
template <class Real, bool TURNED, class Matrix, class Operand>
DEVICE void commit(Operand &tile, const Transposed<Matrix> &transposed) {
    commit<Real, !TURNED>(tile, transposed.matrix);
}

// sum + a b, where a and b are each a Square or a Loaded one, or the transpose of either.
template <class Real, class A, class B>
DEVICE Square<Real> add_product(Square<Real> sum, const A &a, const B &b) {
    using Core = CoreFor<Real>;
    using Fragment = typename Core::Fragment;
    auto &tiles = shared<SquareLds<Real>>().operands;
    barrier();
    commit<Real, false>(tiles[0], a);
    commit<Real, true>(tiles[1], b);
    barrier();
    Patch at = patch<Real>();
    Run sums[1][2] = {{sum.rows[0], sum.rows[1]}};
    for_each_step<Core, SIDE>([&](int k) INLINE {
        Fragment rows[2];
        UNROLLED(m, 2)
            rows[m] = tiles[0].template fragment<Fragment>({at.row, unsigned(Core::depth())},
                                                           {unsigned(m), unsigned(k)});
        multiply<Core>(sums, rows, tiles[1], at.col / Core::COLS * Core::COLS, k);
        if (Core::DEPTH == 16 && k == 16) schedule_fence(); // or all of both tiles is read at once
    });
    settle(sums);
    return {sums[0][0], sums[0][1]};
}

// Adds up the threads' shares of N sums for each row.
template <class Real, int N>
DEVICE void store_row_sums(float (&to)[N][SIDE], const Column (&sums)[N]) {
    auto &shares = shared<SquareLds<Real>>().shares;
    static_assert(N * SIDE <= THREADS);
    Patch at = patch<Real>();
    barrier();
    UNROLLED(n, N) memory_store(&shares[n][at.col / RUN][at.row], bit_cast<Pack<float, 2>>(sums[n]));
    barrier();
    unsigned n = thread_index() / SIDE, row = thread_index() % SIDE;
    if (n >= N) return;
    float sum = 0;
    UNROLLED(i, RUNS) sum += memory_load<float>(&shares[n][i][row]);
    to[n][row] = sum;
}

// The inverse of I + lower, where that is 0 from its diagonal on. This is substitution, in fp32: a series in
// powers of `lower` would cancel. Eight lanes share two rows, and finish them from the diagonal leftwards.
template <class Real>
DEVICE void store_inverse(Saved<Real> &to, Square<Real> lower) {
    using Quad = Pack<float, 4>;
    auto &triangle = shared<SquareLds<Real>>().triangle;
    Patch at = patch<Real>();
    barrier();
    UNROLLED(m, 2)
        UNROLLED(half, 2)
            memory_store(&triangle[m][half][at.col / RUN][at.row / 2], piece<Quad>(lower.rows[m], half));
    barrier();

    unsigned run = thread_index() % RUNS;
    at = {thread_index() / RUNS * 2, run * RUN};
    auto inverse =
        Square<Real>::ones().where([](unsigned row, unsigned col) INLINE { return row == col; }, at);
#pragma unroll 1
    for (int owner = uniform((wave() + 1) * WAVE / PAIRS - 1); owner >= 0; owner--)
        UNROLLED(step, RUN) {
            int i = RUN - 1 - step, pair = owner * RUN / 2 + i / 2;
            Quad halves[2];
            UNROLLED(half, 2) halves[half] = memory_load<Quad>(&triangle[i % 2][half][run][pair]);
            UNROLLED(m, 2) {
                Run &row = inverse.rows[m];
                float finished = bit_cast<float>(shuffle(bit_cast<uint32_t>(row[i]), lane() - run + owner));
                UNROLLED(j, RUN) row[j] -= finished * halves[j / 4][j % 4];
            }
        }
    to.store(inverse, at);
}

} // namespace gpu
