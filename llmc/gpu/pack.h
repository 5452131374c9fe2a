// The two forms that values take in registers. Reached through arch/select.h, which defines the primitives.
#pragma once

#include <stdint.h>
#include <type_traits>

namespace gpu {

struct bf16 {
    uint16_t bits;

    DEVICE explicit operator float() const;
};

// Piece number `index` of `whole`, reinterpreted.
template <class Piece, class Whole>
DEVICE Piece piece(const Whole &whole, int index) {
    Piece part;
    __builtin_memcpy(&part, reinterpret_cast<const char *>(&whole) + index * sizeof part, sizeof part);
    return part;
}

template <class To, class From>
DEVICE To bit_cast(const From &from) {
    static_assert(sizeof(To) == sizeof(From));
    return piece<To>(from, 0);
}

DEVICE bf16::operator float() const { return bit_cast<float>(uint32_t(bits) << 16); }

// N consecutive elements as they are in memory. They move in one instruction for each 16 bytes.
template <class Real, int N>
struct alignas(N * sizeof(Real) < 16 ? N * sizeof(Real) : 16) Pack {
    static constexpr int WORDS = N * sizeof(Real) / 4;
    uint32_t words[WORDS];

    DEVICE float operator[](int i) const {
        if constexpr (std::is_same_v<Real, float>)
            return bit_cast<float>(words[i]);
        else
            return bit_cast<float>(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    }
};

// Consecutive elements of one row, in fp32: the unit of work of every kernel.
constexpr int RUN = 8;
struct Run {
    float values[RUN];

    DEVICE float &operator[](int i) { return values[i]; }
    DEVICE float operator[](int i) const { return values[i]; }
};

template <class Real>
DEVICE Pack<Real, RUN> pack(Run run) {
    if constexpr (std::is_same_v<Real, float>) {
        return bit_cast<Pack<float, RUN>>(run);
    } else {
        Pack<bf16, RUN> packed;
        UNROLLED(i, RUN / 2) packed.words[i] = round_to_bf16_pair(run[2 * i], run[2 * i + 1]);
        return packed;
    }
}

template <class Real>
DEVICE Run unpack(Pack<Real, RUN> packed) {
    Run run;
    UNROLLED(i, RUN) run[i] = packed[i];
    return run;
}

// The same values as Stored, which is Real or float.
template <class Stored, class Real, int N>
DEVICE Pack<Stored, N> widen(Pack<Real, N> packed) {
    if constexpr (std::is_same_v<Stored, Real>) {
        return packed;
    } else {
        Pack<float, N> wide;
        UNROLLED(i, N) wide.words[i] = bit_cast<uint32_t>(packed[i]);
        return wide;
    }
}

} // namespace gpu
