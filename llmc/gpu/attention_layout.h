// How a block of attention divides its work among its waves, which the 256 registers of a lane decide.
#pragma once

#include "../ops.h"
#include "tile.h"

namespace gpu {

// The last two are for wide heads, where dK and dV do not fit one block.
enum class Pass { Forward, QueryGradient, KeyValueGradient, KeyGradient, ValueGradient };

constexpr int USUAL_ROWS = ATTENTION_PADDING; // resident in a block
constexpr int NARROW_SLAB = 128;

constexpr bool is_wide(int D) { return D > 256; }

// Whether a head's gradients take attention_backward_wide.hip, as a wide one's must in the fast form.
template <class Real>
constexpr bool takes_wide_kernels(int D, bool aligned) {
    return is_wide(D) && aligned && std::is_same_v<Real, bf16>;
}

// The channels of the output in a block, outside the fast form. There, two outputs of 128 would spill.
constexpr int narrow_width(Pass pass, int D) {
    return D < NARROW_SLAB ? D : pass == Pass::KeyValueGradient ? NARROW_SLAB / 2 : NARROW_SLAB;
}

// How many times too large a wave's usual rows are for its registers, as operands and outputs together.
constexpr int excess(Pass pass, int D) {
    if (is_wide(D)) return 4;
    if (pass == Pass::KeyValueGradient) return D <= 96 ? 1 : D <= 128 ? 2 : 4;
    return D <= 128 ? 1 : 2;
}

// The blocks that share a head's output outside the fast form. The widest kernels also serve narrow heads.
constexpr int narrow_parts(Pass pass, int D, int head_size) {
    return ceil_div(is_wide(D) ? head_size : D, narrow_width(pass, D));
}

// For every USUAL_ROWS of a head. The host does not know the core, so it launches as many as any needs.
constexpr int most_blocks(Pass pass, int D, int head_size) {
    return max(excess(pass, head_size), narrow_parts(pass, D, head_size));
}

template <Pass PASS, class Real, int D, bool ALIGNED>
struct Layout {
    using Core = CoreFor<Real>;
    static constexpr bool FMA = std::is_same_v<Core, FmaCore>;
    static constexpr bool FAST = ALIGNED && !FMA; // this form keeps the resident rows in registers
    // gfx11 wants an operand in both half-waves, which doubles its registers and its reads of LDS.
    static constexpr bool DOUBLED = FAST && sizeof(typename Core::Fragment) == 32;

    // Only the fast form has the LDS and the registers for the widest heads whole. The others score a SLAB of
    // channels at a time, and each WIDTH of the output has a block of its own.
    static constexpr int SLAB = FAST ? D : min(D, NARROW_SLAB), WIDTH = FAST ? D : narrow_width(PASS, D);
    static constexpr int parts(int head_size) { return FAST ? 1 : narrow_parts(PASS, D, head_size); }

    // A lane has M rows, and each read of LDS serves them all. gfx11, and gfx9 with no matrix core, would
    // wait for those reads, so they take twice the usual rows where those fit. CDNA has reads to spare, and
    // takes half where even the usual do not.
    static constexpr bool FORWARD = PASS == Pass::Forward, KEYS = PASS == Pass::KeyValueGradient;
    static constexpr bool GCN = WAVE == 64 && ALIGNED && std::is_same_v<MatrixCore, FmaCore>;
    // gfx12's forward pass just fits 256 channels in one wave.
    static constexpr bool SQUEEZES = FORWARD && Core::DEPTH == 16 && !DOUBLED && !is_wide(D);
    static constexpr int EXCESS = FAST && !SQUEEZES ? excess(PASS, D) : 1;
    static constexpr bool MORE = GCN ? !(KEYS && D == 96) : DOUBLED && !KEYS && D <= (FORWARD ? 96 : 64);
    static constexpr bool FEWER = WAVE == 64 && KEYS && EXCESS > 1;
    static constexpr int M = USUAL_ROWS / WAVES / Core::ROWS * (1 + MORE) / (1 + FEWER);

    // Where the rows still do not fit, SLICES waves share them, and each takes a slice of the channels.
    static constexpr int SLICES = GCN ? 1 + (MORE && !FORWARD && (KEYS || D > 96)) : EXCESS / (1 + FEWER);
    static constexpr int WAVE_ROWS = M * Core::ROWS, ROWS = WAVES / SLICES * WAVE_ROWS;
    static_assert(USUAL_ROWS * parts(D) <= ROWS * most_blocks(PASS, D, D));

    // Two ways to spend instructions for registers. Where doubled operands do not fit, each half-wave holds
    // half, and they are joined at every use. And a CROWDED wave keeps no addresses from step to step.
    static constexpr bool HALVED = DOUBLED && M * D > (FORWARD ? 128 : KEYS ? 64 : 96);
    static constexpr bool CROWDED = GCN || HALVED || (FAST && D > 64);

    // The multiplies that a step scores, and those that it mixes. A wide head's scored tiles take turns in
    // LDS.
    static constexpr int SCORED = FORWARD || PASS == Pass::ValueGradient ? 1 : 2, MIXED = KEYS ? 2 : 1;
    static constexpr int PLAIN_TILES = takes_wide_kernels<Real>(D, ALIGNED) ? 1 : SCORED;

    // A wave skips the steps that its rows do not see. In the slow form those branches would spill.
    static constexpr bool SKIPS = ALIGNED;

    // Tokens in a step. The FMA core's tiles are twice the size, so it takes as few as it can.
    static constexpr int STEP = FMA ? Core::COLS : FORWARD && D <= 64 && !MORE ? 64 : 32;
};

} // namespace gpu
