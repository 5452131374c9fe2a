"""How the products of real models share out real cards. The cuts are the launcher's own; the fill is counted here."""

import ctypes
import subprocess
from math import ceil

import pytest

from tests.conftest import ROOT

TILES = {1: (128, 128), 2: (256, 128), 3: (256, 256)}  # by GemmTile
GOOD_FILL = 0.85
HEAD_CHUNK = 4096
# Channels, the (inputs, outputs) of each layer, and the padded vocabulary.
MODELS = {
    "GPT-2 124M": (768, [(768, 2304), (768, 768), (768, 3072), (3072, 768)], 50_304),
    "Llama 3.1 8B": (4096, [(4096, 6144), (4096, 4096), (4096, 14_336), (14_336, 4096)], 128_256),
}
CARDS = {"7900 XTX in pairs": (48, 2), "7900 XTX": (96, 2), "MI300X": (304, 3)}  # units, and the largest tile


def integers(*names):
    return [(name, ctypes.c_int) for name in names]


class Shape(ctypes.Structure):
    _fields_ = integers("rows", "cols", "depth")


class Tile(ctypes.Structure):
    _fields_ = integers("rows", "cols")


class Piece(ctypes.Structure):
    _fields_ = integers("first_row", "rows", "slices", "slice")


class Cut(ctypes.Structure):
    _fields_ = (*integers("count"), ("pieces", Piece * 4))


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """A product's pieces, the tiles that the tuner tries, and the floats of workspace."""
    path = tmp_path_factory.mktemp("cut") / "cut.so"
    sources = ["-Dstatic=", "-Dinline=", "-include", "llmc/gpu/workspace.h", "llmc/machine/gemm_cut.c"]
    subprocess.run(["cc", "-shared", "-fPIC", *sources, "-o", path], cwd=ROOT, check=True)
    library = ctypes.CDLL(path)
    library.gemm_cut.restype, library.gpu_workspace_bytes.restype = Cut, ctypes.c_size_t

    def plan(shape, channels, units, largest):
        room = library.gpu_workspace_bytes(channels) // 4
        cut = library.gemm_cut(Shape(*shape), Tile(*TILES[largest]), units, ctypes.c_size_t(room))
        last = library.gemm_last_candidate(Shape(*shape), cut, largest, units)
        return cut.pieces[: cut.count], [TILES[tile] for tile in range(1, last + 1)], room

    return plan


def products(model, tokens):
    """As (rows, columns, depth): forward, and the two gradients."""
    channels, layers, vocabulary = MODELS[model]
    for N, C, OC in [*((tokens, *layer) for layer in layers), (HEAD_CHUNK, channels, vocabulary)]:
        yield from [(N, OC, C), (N, C, OC), (OC, C, N)]


def count_tiles(rows, cols, tile):
    return ceil(rows / tile[0]) * ceil(cols / tile[1])


def fill(shape, pieces, tile, units):
    """The blocks' work, over what the units could do in as many whole waves."""
    rows, cols, depth = shape
    span = sum(ceil(count_tiles(each.rows, cols, tile) * each.slices / units) * each.slice for each in pieces)
    return count_tiles(rows, cols, tile) * depth / (units * span)
