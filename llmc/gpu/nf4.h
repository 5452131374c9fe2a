// Weights in NF4. They are loaded as codes, wait so in registers, and are decoded on the way into LDS.
//
// Lane l holds level l % 16, so a look-up is one shuffle, and takes no LDS, which the largest tile fills.
#pragma once

#include "../ops.h"
#include "tile.h"

namespace gpu {

DEVICE uint32_t level_of_lane() {
    constexpr float LEVELS[] = NF4_LEVELS;
    float level = 0;
    UNROLLED(code, 16) level = lane() % 16 == code ? LEVELS[code] : level;
    return anchored(bit_cast<uint32_t>(level));
}

// N consecutive weights of one block.
template <class Real, int N>
struct Codes {
    uint32_t bits, own_level;
    float scale;

    // Every lane of the wave must take part.
    DEVICE float operator[](int i) const {
        return bit_cast<float>(shuffle(own_level, bits >> (i ^ 1) * 4 & 15)) * scale;
    }
};

template <class Real, int N>
DEVICE Pack<Real, N> decoded(Codes<Real, N> codes) {
    Run run = {};
    UNROLLED(i, N) run[i] = codes[i];
    return piece<Pack<Real, N>>(pack<Real>(run), 0);
}

// As a Window. In ALIGNED rows, no Run straddles two blocks.
template <class Real>
struct CodedWindow {
    template <int N>
    using Loaded = Codes<Real, N>;

    const uint8_t *codes;
    const float *scales;
    int stride, rows, cols;
    size_t first = 0; // the corner's place among all the weights
    uint32_t own_level = level_of_lane();

    DEVICE void advance(size_t elements) { first += elements; }

    // As many codes as Bits holds, and their scale, from the byte that holds a weight.
    template <class Bits, int N>
    DEVICE Codes<Real, N> around(uint32_t element) const {
        size_t block = first / NF4_BLOCK;
        element += first % NF4_BLOCK;
        return {memory_load<Bits>(displaced(codes + block * (NF4_BLOCK / 2), element / 2)), own_level,
                memory_load<float>(displaced(scales + block, element / NF4_BLOCK))};
    }

    template <Edge EDGE, int N>
    DEVICE Codes<Real, N> load(int row, int col) const {
        using Bits = std::conditional_t<N == 8, uint32_t, uint16_t>;
        static_assert(2 * sizeof(Bits) == N);
        auto loaded = around<Bits, N>(element_at(min(row, rows - 1), min(col, cols - N), stride));
        if constexpr (EDGE == Edge::Zero)
            loaded.scale =
                bit_cast<float>(bit_cast<uint32_t>(loaded.scale) & mask_if(row < rows && col < cols));
        return loaded;
    }

    DEVICE Real at(int row, int col) const {
        uint32_t element = row * stride + col;
        Run run = {{around<uint8_t, 2>(element)[(first + element) % 2]}};
        return piece<Real>(pack<Real>(run), 0);
    }
};

} // namespace gpu
