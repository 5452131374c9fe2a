// Chooses each GEMM's tile on the user's own card.
//
// Every tile gives the same bits, so nothing runs twice: the first few real calls of a GEMM take turns
// with the tiles, under a timer. The fastest is kept, and remembered on disk for this device and build.
#pragma once

#include "../machine/gemm_cut.h"

namespace gpu {

GemmTile largest_tile(int rows); // that this family has for a GEMM

// Calls compete only if all of this is equal. Otherwise the tile that met the lighter calls would win.
struct GemmWork {
    const char *name;
    GemmShape shape;
    bool in_nf4;
    int rank;          // of an adapter's term
    unsigned epilogue; // a bit for each optional tensor that it reads or writes
};

template <class... Tensors>
unsigned which_exist(Tensors... tensors) {
    unsigned bits = 0;
    ((bits = 2 * bits + bool(tensors)), ...);
    return bits;
}

// Lives for the length of one launch.
class TileChoice {
public:
    TileChoice(GemmWork work, GemmCut cut);
    ~TileChoice();
    GemmTile tile = TILE_128X128;

private:
    void *timer = nullptr;
};

} // namespace gpu
