// Chooses the GEMM's tile for each product on the user's own card.
//
// Every tile gives the same bits, so nothing runs twice: the first few real calls of a product take turns
// with the tiles, under a timer. The fastest is kept, and remembered on disk for this device and build.
#pragma once

#include "../machine/gemm_cut.h"

namespace gpu {

GemmTile largest_tile(int rows); // that this family has for a product

// Lives for the length of one launch.
class TileChoice {
public:
    TileChoice(const char *product, bool in_nf4, GemmShape shape, GemmCut cut);
    ~TileChoice();
    GemmTile tile = TILE_128X128;

private:
    void *timer = nullptr;
};

} // namespace gpu
