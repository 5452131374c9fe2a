"""The one list of cases, for every back end. The default ones are small enough for the emulator."""

# ruff: noqa: C408 (keyword arguments read like the structs that they fill)
import math
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from . import experts, hybrid, scan
from .attention import (
    attention_backward,
    attention_decode,
    attention_forward,
    rotary_backward,
    rotary_forward,
)
from .elementwise import activate, copy_columns
from .linear import (
    adapter_backward,
    adapter_forward,
    linear_backward_input,
    linear_backward_weight,
    linear_forward,
)
from .norms import layernorm_backward, layernorm_forward
from .optimizers import adamw, adamw8, descend, global_norm, momentum, rescale
from .problems import Problem
from .vocabulary import cross_entropy, embedding_backward, embedding_forward


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[torch.dtype], Problem]
    misaligned: bool  # every tensor starts one element into its allocation

    @property
    def operation(self) -> str:
        return self.name.split()[0]


def case(problem: Callable[..., Problem], misaligned: bool = False, **options: float | str) -> Case:
    words = [key if value is True else f"{key}={value}" for key, value in options.items()]
    name = " ".join([problem.__name__, *words, *["misaligned"] * misaligned])

    def build(dtype: torch.dtype) -> Problem:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(zlib.crc32(name.encode()))
            return problem(dtype, **options)

    return Case(name, build, misaligned)


ATTENTION_SHAPES: list[dict[str, Any]] = [
    dict(B=3, T=7, NH=3, D=6),
    dict(B=1, T=2, NH=1, D=64),
    dict(B=1, T=9, NH=25, D=64),
    dict(B=2, T=128, NH=2, D=32),
    dict(B=1, T=300, NH=1, D=64),
    dict(B=1, T=200, NH=1, D=80),
    dict(B=1, T=70, NH=2, D=96),
    dict(B=1, T=200, NH=1, D=128),
    dict(B=1, T=131, NH=1, D=37),
    dict(B=1, T=385, NH=1, D=8),
    dict(B=1, T=70, NH=2, D=64, misaligned=True),
    dict(B=2, T=40, NH=6, D=64, group=3, sharpness=0.7),
    dict(B=2, T=40, NH=2, D=16, group=2, gap=32),
    dict(B=2, T=9, NH=2, D=16, gap=3),  # whole Runs in a head, but not in a row
    dict(B=1, T=450, NH=1, D=32, window=150),  # a step that no edge crosses, and whole tiles skipped
    dict(B=2, T=290, NH=2, D=16, group=2, document=90),
    dict(B=1, T=140, NH=1, D=8, document=2),
    dict(B=1, T=150, NH=2, D=64, group=2, window=33, document=70, soft_cap=2),
    dict(B=1, T=40, NH=2, D=96, group=2, window=9, soft_cap=50),
    dict(B=1, T=40, NH=2, D=128, group=2, document=15, soft_cap=1),
    dict(B=1, T=33, NH=1, D=24, soft_cap=1e5),  # a tanh made of exp alone would cancel
    dict(B=1, T=135, NH=2, D=256, group=2, window=40, soft_cap=3),
    dict(B=1, T=35, NH=1, D=168),
    dict(B=1, T=100, NH=1, D=200, document=20),  # waves that share their rows skip steps together
    dict(B=2, T=21, NH=4, D=6, group=2, window=5, document=8, soft_cap=2),
    dict(B=1, T=35, NH=2, D=251, group=2, window=20, soft_cap=2),
    dict(B=1, T=135, NH=2, D=512, group=2, document=60),
    dict(B=2, T=37, NH=2, D=264, window=20, soft_cap=2, gap=8),
    dict(B=1, T=35, NH=2, D=509, group=2),
    dict(B=1, T=401, NH=1, D=32, bidirectional=True),
    dict(B=2, T=290, NH=2, D=16, group=2, document=40, bidirectional=True),
    dict(B=1, T=450, NH=1, D=8, window=101, document=300, soft_cap=2, bidirectional=True),
    dict(B=1, T=135, NH=2, D=256, group=2, window=40, bidirectional=True),
    dict(B=1, T=70, NH=2, D=512, group=2, document=30, bidirectional=True),
    dict(B=1, T=131, NH=1, D=37, window=9, document=50, bidirectional=True),
]

# For the last query alone. A GPU splits the keys in steps of 64, as far as the workspace has room.
DECODING_SHAPES: list[dict[str, Any]] = [
    dict(B=1, T=1, NH=1, D=64),
    dict(B=2, T=200, NH=2, D=64),
    dict(B=1, T=129, NH=1, D=80, misaligned=True),
    dict(B=1, T=300, NH=2, D=64, group=2, window=50, soft_cap=2),
    dict(B=1, T=300, NH=14, D=96, group=7, window=129, gap=8, sharpness=0.7),
    dict(B=1, T=70, NH=1, D=32, window=1),
    dict(B=1, T=4200, NH=1, D=8),  # more splits than a merging block has threads
    dict(B=4, T=260, NH=2, D=16, group=2, document=100),  # some sequences leave splits unused
    dict(B=1, T=170, NH=16, D=512, group=16),
    dict(B=1, T=70, NH=38, D=24, group=19),  # more heads than a block has
    dict(B=1, T=70, NH=3, D=264, group=3, soft_cap=50),
    dict(B=2, T=70, NH=2, D=251, group=2, gap=3),
    dict(B=1, T=700, NH=5, D=72, group=5, std=6, channels=1),  # room for two splits; exp overflows
    dict(B=1, T=140, NH=5, D=256, group=5, channels=1),  # room for none
]

ROTARY_SHAPES: list[dict[str, Any]] = [
    dict(N=37, NH=9, NKV=3, D=64),
    dict(N=21, NH=2, NKV=1, D=6),
    dict(N=1, NH=1, NKV=1, D=2),
    dict(N=70, NH=4, NKV=2, D=128, normed=True),
    dict(N=9, NH=33, NKV=11, D=96, normed=True, turned=False),
    dict(N=33, NH=4, NKV=1, D=256, normed=True, offset=1),
    dict(N=21, NH=3, NKV=1, D=24, normed=True),  # whole Runs in a head, but not in its halves
    dict(N=5, NH=2, NKV=2, D=250, normed=True, offset=1),
    dict(N=9, NH=2, NKV=1, D=64, normed=True, misaligned=True),
    dict(N=9, NH=2, NKV=1, D=32, normed=True, gap=24),
    dict(N=9, NH=2, NKV=1, D=32, gap=3),
    dict(N=11, NH=4, NKV=2, D=512, normed=True, norms_values=True),
    dict(N=5, NH=2, NKV=1, D=510, normed=True, norms_values=True, offset=1),
    dict(N=21, NH=3, NKV=3, D=32, normed=True, norms_values=True, offset=1, gap=8),
    dict(N=21, NH=3, NKV=0, D=64, normed=True, gap=128),
    dict(N=5, NH=2, NKV=0, D=6, normed=True, norms_values=True, gap=3),
]

OUTPUT_GATE_SHAPES: list[dict[str, Any]] = [
    dict(N=3, C=2056, gap=16),
    dict(N=5, C=18, gap=7),
    dict(N=5, C=24, gap=3, std=60),  # exp overflows
    dict(N=1, C=72, misaligned=True),
]

# Documents of growing lengths start at every distance from the ends of strips, which have 64 or 128 rows.
CONV_SHAPES: list[dict[str, Any]] = [
    dict(N=1, X=8),
    dict(N=7, X=520, gap=24, bias=True),
    dict(N=130, X=16, bias=True),
    dict(N=1100, X=8, gap=8, document=6),
    dict(N=1100, X=3, bias=True, document=6),
    dict(N=9, X=531, gap=5, bias=True, document=3),
    dict(N=66, X=24, gap=3),
    dict(N=5, X=24, bias=True, misaligned=True),
]

# On a GPU, a team of 1 to 32 lanes or of up to 512 threads holds a group, and a wider group is not held.
GROUP_NORM_SHAPES: list[dict[str, Any]] = [
    dict(N=43, groups=3, group=128, gate="last", weight="shared", gate_gap=40),
    dict(N=23, groups=5, group=8, inp_gap=16, epsilon=0.3),
    dict(N=1, groups=3, group=328, gate="first", weight="own", inp_gap=8, gate_gap=16),
    dict(N=21, groups=2, group=520, gate="first", weight="own"),
    dict(N=3, groups=1, group=8192, gate="first", weight="own", gate_gap=8),
    dict(N=2, groups=1, group=8200, gate="last", weight="own"),
    dict(N=43, groups=3, group=6, gate="first", weight="shared", inp_gap=1, gate_gap=2),
    dict(N=5, groups=2, group=531, gate="last"),
    dict(N=5, groups=2, group=16, weight="own", inp_gap=3),
    dict(N=5, groups=2, group=16, gate="first", gate_gap=3),
    dict(N=5, groups=2, group=64, gate="last", weight="shared", misaligned=True),
]

# Each is for Mamba-2 and for DeltaNet. With only a few dozen gates, PyTorch's largest error in bf16 would be
# too much a matter of luck to set a limit.
SCAN_SHAPES: list[dict[str, Any]] = [
    dict(B=1, T=70, H=2, G=1, K=128, V=64, document=40),
    dict(B=1, T=66, H=1, G=1, K=128, V=128),
    dict(B=1, T=35, H=1, G=1, K=72, V=80, gap=0),
    dict(B=1, T=40, H=6, G=2, K=16, V=32, document=9),
    dict(B=2, T=128, H=4, G=2, K=8, V=8, document=100),  # whole chunks
    dict(B=2, T=67, H=1, G=1, K=37, V=5, gap=3, document=30),
    dict(B=1, T=60, H=2, G=1, K=16, V=8, misaligned=True),
    dict(B=1, T=300, H=1, G=1, K=16, V=16, rate=0.002),  # the first token still counts at the end
    dict(B=1, T=300, H=1, G=1, K=16, V=16, rate=30),  # the gradient of the decay is far below the others
]
SCANS = [dict(shape, **kind) for shape in SCAN_SHAPES for kind in ({}, {"delta": True})]

# For both products by a layer's weights. A block of NF4 straddles rows, and with odd widths so does a byte.
ADAPTED_SHAPES: list[dict[str, Any]] = [
    dict(N=136, C=136, OC=136, nf4=True),
    dict(N=21, C=128, OC=64, nf4=True, R=48),
    dict(N=9, C=72, OC=136, nf4=True, R=8, unpacks=True),
    dict(N=21, C=67, OC=69, nf4=True, R=8),
    dict(N=3, C=75, OC=37, nf4=True, R=16),
    dict(N=9, C=72, OC=40, nf4=True, R=8, misaligned=True),
    dict(N=136, C=40, OC=136, R=16),
    dict(N=2, C=24, OC=16, R=1032),
]

# Experts with no rows, with one, and with more than a tile; then few rows, as in decoding.
GROUPED_SHAPES: list[dict[str, Any]] = [
    dict(rows="0+130+1+0+7+0", C=40, OC=24),
    dict(rows="66+0+5", C=19, OC=21),
    dict(rows="1+0+0+1+1", C=64, OC=24),
]
ROUTINGS: list[dict[str, Any]] = [
    dict(N=1, E=8, k=2),
    dict(N=19, E=5, k=5, shared="added", renormalizes=False),
    dict(N=21, E=37, k=4, renormalizes=False, ties=True, balance=30),
    dict(N=9, E=16, k=2, skew=30, renormalizes=False, misaligned=True),
    dict(N=21, E=8, k=3, scaled=True),
    dict(N=21, E=5, k=2, scaled=True, shared="added", renormalizes=False, balance=30),
]
EXPERTS = [
    *(
        each
        for shape in GROUPED_SHAPES
        for each in [
            case(experts.grouped(linear_forward), **shape, activation="silu", gated=True, R=8),
            case(experts.grouped(linear_backward_input), **shape, addend=True, in_place=True, R=8),
            case(experts.grouped(linear_backward_weight), **shape, accumulate=shape["C"] == 64),
        ]
    ),
    case(experts.grouped(linear_forward), rows="3+0+17", C=72, OC=16, nf4=True),
    case(experts.grouped(linear_forward), rows="1+0+1", C=96, OC=16, nf4=True, R=16),
    case(experts.grouped(linear_backward_input), rows="3+0+17", C=72, OC=16, nf4=True, R=8),
    case(experts.grouped(linear_backward_weight), rows="0+41", C=8, OC=136),
    case(experts.grouped(adapter_forward), rows="0+70+3", C=40, R=8, scale=2),
    case(experts.grouped(adapter_forward), rows="1+0+1", C=40, R=8),
    case(experts.grouped(adapter_backward), rows="70+0+3", OC=24, rank=3, scale=2),
    case(experts.grouped(adapter_backward), rows="5+0+3", OC=21, rank=8, accumulate=True),
    *(case(experts.route_forward, **routing) for routing in ROUTINGS),
    case(experts.route_forward, N=270, E=3, k=2, shared="gated", balance=1, accumulate=True),
    case(experts.route_forward, N=1, E=512, k=16, shared="gated"),
    *(case(experts.route_backward, F=24, **routing) for routing in ROUTINGS[1:]),
    case(experts.route_backward, N=9, E=8, k=3, F=1032, shared="gated", shared_F=16, balance=50),
    case(experts.route_backward, N=3, E=512, k=16, F=5, shared="gated", shared_F=3),
    case(experts.route_backward, N=70, E=4, k=2, F=37, scaled=True, skew=5, accumulate=True),
    case(experts.route_backward, N=5, E=8, k=3, F=16, scaled=True, frozen=True),
    case(experts.dispatch, N=5, K=3, C=1032, weighted=True),
    case(experts.dispatch, N=5, K=9, C=19),
    case(experts.combine, N=5, K=9, C=1032, weighted=True, residual=True),
    case(experts.combine, N=5, K=2, C=19),
]

DEFAULT = [
    *EXPERTS,
    case(embedding_forward, N=21, C=18, V=65, T=7),
    case(embedding_forward, N=1, C=1600, V=5, T=1),
    case(embedding_forward, N=66, C=768, V=300, T=33, misaligned=True),
    case(embedding_forward, N=21, C=72, V=65, scale=8.5),
    case(embedding_forward, N=5, C=18, V=65, T=3, scale=4.25),
    case(embedding_backward, N=21, C=18, V=65),
    case(embedding_backward, N=1, C=1600, V=5),
    case(embedding_backward, N=1000, C=72, V=3),
    case(embedding_backward, N=66, C=768, V=300, misaligned=True),
    case(embedding_backward, N=50, C=72, V=4, scale=8.5, frozen_id=0),
    case(embedding_backward, N=50, C=18, V=4, scale=4.25, frozen_id=1),
    case(layernorm_forward, N=21, C=18),
    case(layernorm_forward, N=1, C=768),
    case(layernorm_forward, N=70, C=768, mean=100),
    case(layernorm_forward, N=9, C=128, mean=0.002, std=0.003),  # epsilon matters
    case(layernorm_forward, N=9, C=1600, misaligned=True),
    case(layernorm_forward, N=5, C=5000),
    case(layernorm_forward, N=3, C=16384),
    case(layernorm_forward, N=9, C=72, bias=False, residual=True),
    case(layernorm_forward, N=35, C=576, rms=True, bias=False, std=0.003, mean=0.002, epsilon=1e-6),
    case(layernorm_forward, N=21, C=18, rms=True, residual=True, offset=1),
    case(layernorm_forward, N=5, C=1152, rms=True, bias=False, residual=True, offset=1),
    case(layernorm_forward, N=3, C=5376, rms=True, bias=False, residual=True, offset=1),
    case(layernorm_backward, N=21, C=18),
    case(layernorm_backward, N=1, C=768, residual=True),
    case(layernorm_backward, N=70, C=768, mean=100, residual=True, in_place=True, accumulate=True),
    case(layernorm_backward, N=2100, C=40, residual=True, in_place=True),
    case(layernorm_backward, N=9, C=1600, residual=True, accumulate=True, misaligned=True),
    case(layernorm_backward, N=5, C=5000),
    case(layernorm_backward, N=3, C=16384, residual=True),
    case(layernorm_backward, N=9, C=72, bias=False),
    case(layernorm_backward, N=85, C=576, rms=True, bias=False, residual=True, in_place=True),
    case(layernorm_backward, N=21, C=18, rms=True, offset=1, accumulate=True),
    case(layernorm_backward, N=5, C=1152, rms=True, bias=False, offset=1),
    case(layernorm_backward, N=3, C=5376, rms=True, bias=False, offset=1, accumulate=True),
    case(layernorm_backward, N=45, C=72, residual=True, in_place=True, frozen=True),
    case(layernorm_backward, N=5, C=18, rms=True, frozen=True),
    case(layernorm_backward, N=3, C=4104, rms=True, frozen=True),
    # Sizes such as 264, 136 and 72 end in a partial tile on every back end; 261, 131 and 67 also rule
    # out wide loads.
    case(linear_forward, N=21, C=18, OC=65),
    case(linear_forward, N=21, C=18, OC=72, bias=True, activation="gelu"),
    case(linear_forward, N=1, C=776, OC=131, bias=True, residual=True),
    case(linear_forward, N=3, C=67, OC=264, bias=True, activation="gelu", misaligned=True),
    case(linear_forward, N=256, C=128, OC=256, bias=True),
    case(linear_forward, N=264, C=72, OC=136, bias=True, residual=True, activation="gelu"),
    case(linear_forward, N=261, C=67, OC=131, bias=True, residual=True, activation="gelu"),
    case(linear_forward, N=136, C=72, OC=264, bias=True, residual=True, activation="gelu", misaligned=True),
    case(linear_forward, N=40, C=1600, OC=72, residual=True),
    case(linear_forward, N=1100, C=16, OC=1100),
    case(linear_forward, N=21, C=24, OC=72, activation="silu"),
    case(linear_forward, N=21, C=24, OC=72, bias=True, activation="exact_gelu"),
    case(linear_forward, N=136, C=40, OC=136, activation="silu", gated=True),
    case(linear_forward, N=3, C=18, OC=67, bias=True, activation="gelu", gated=True),
    case(linear_forward, N=5, C=1032, OC=24, activation="silu", gated=True),
    # One aligned row takes a GPU's matrix-vector kernel. In NF4 that needs a multiple of 32 channels.
    case(linear_forward, N=1, C=8, OC=8),
    case(linear_forward, N=1, C=2056, OC=24, bias=True, residual=True, activation="gelu", R=1032),
    case(linear_forward, N=1, C=96, OC=24, nf4=True, R=48, activation="silu", gated=True),
    case(linear_forward, N=1, C=8224, OC=8, nf4=True, residual=True),
    case(linear_forward, N=1, C=72, OC=16, nf4=True),
    case(linear_forward, N=2, C=203, OC=9, nf4=True),
    case(linear_backward_input, N=21, C=18, OC=65),
    case(linear_backward_input, N=1, C=72, OC=18, activation="gelu"),
    case(linear_backward_input, N=256, C=256, OC=128),
    case(linear_backward_input, N=264, C=136, OC=72, activation="gelu", restore=True),
    case(linear_backward_input, N=261, C=131, OC=67, activation="gelu", restore=True),
    case(linear_backward_input, N=136, C=264, OC=72, activation="gelu", restore=True, misaligned=True),
    case(linear_backward_input, N=24, C=72, OC=4104),  # a long sum into few tiles: split-K
    case(linear_backward_input, N=21, C=18, OC=2051, activation="gelu", restore=True),
    case(linear_backward_input, N=21, C=72, OC=24, activation="silu"),
    case(linear_backward_input, N=21, C=72, OC=24, activation="exact_gelu", restore=True),
    case(linear_backward_input, N=5, C=37, OC=24, activation="exact_gelu", gated=True),
    case(linear_backward_input, N=136, C=136, OC=40, activation="silu", gated=True, restore=True),
    case(linear_backward_input, N=21, C=67, OC=18, activation="gelu", gated=True),
    case(linear_backward_input, N=5, C=24, OC=1032, activation="gelu", gated=True, restore=True),
    case(linear_backward_input, N=136, C=72, OC=40, addend=True, in_place=True),
    case(linear_backward_input, N=21, C=18, OC=65, addend=True),
    case(linear_backward_input, N=9, C=24, OC=1032, addend=True, in_place=True),
    case(
        linear_backward_input,
        N=45,
        C=72,
        OC=24,
        activation="silu",
        gated=True,
        in_place=True,
        restore=True,
    ),
    case(linear_backward_input, N=21, C=67, OC=18, activation="gelu", gated=True, in_place=True, R=8),
    # Rows from 256 on start part of the way along the depth, and wrap round.
    case(linear_forward, N=520, C=448, OC=8, R=8),
    case(linear_forward, N=264, C=256, OC=8, nf4=True),
    case(linear_backward_input, N=520, C=8, OC=384),
    case(linear_backward_input, N=264, C=8, OC=1024, nf4=True, R=8),  # within each slice
    *(case(linear_forward, bias=True, **shape) for shape in ADAPTED_SHAPES),
    *(case(linear_backward_input, **shape) for shape in ADAPTED_SHAPES),
    # These four are split, and must add the adapter's term once.
    case(linear_forward, N=5, C=776, OC=24, nf4=True, R=16, residual=True, activation="silu", gated=True),
    case(linear_forward, N=5, C=771, OC=21, nf4=True, R=16),
    case(
        linear_backward_input,
        N=5,
        C=24,
        OC=776,
        nf4=True,
        R=16,
        activation="silu",
        gated=True,
        in_place=True,
    ),
    case(linear_backward_input, N=5, C=21, OC=771, R=16, addend=True, in_place=True),
    case(linear_backward_weight, N=21, C=18, OC=65),
    case(linear_backward_weight, N=1, C=72, OC=18, bias=True),
    case(linear_backward_weight, N=128, C=256, OC=256, bias=True),
    case(linear_backward_weight, N=72, C=136, OC=264, bias=True, accumulate=True),
    case(linear_backward_weight, N=67, C=131, OC=261, bias=True, accumulate=True),
    case(linear_backward_weight, N=72, C=264, OC=136, bias=True, misaligned=True),
    case(linear_backward_weight, N=4104, C=24, OC=72, bias=True),  # split-K
    case(linear_backward_weight, N=2051, C=18, OC=21, bias=True, accumulate=True),
    case(linear_backward_weight, N=9, C=8, OC=6400, bias=True),
    case(linear_backward_weight, N=72, C=136, OC=48, accumulate=True),  # a thin one
    case(linear_backward_weight, N=776, C=72, OC=16),
    case(adapter_forward, N=136, C=136, R=16, scale=2),
    case(adapter_forward, N=264, C=512, R=8),
    case(adapter_forward, N=1, C=72, R=136),
    case(adapter_forward, N=1, C=2056, R=16, scale=0.3),
    case(adapter_forward, N=67, C=37, R=48, scale=0.3),
    case(adapter_forward, N=9, C=776, R=8, scale=0.3),
    case(adapter_forward, N=3, C=776, R=8, scale=2, misaligned=True),
    case(adapter_backward, N=72, OC=136, rank=16, scale=2),
    case(adapter_backward, N=40, OC=136, rank=24, keys=32, accumulate=True),
    case(adapter_backward, N=67, OC=69, rank=3, keys=14, scale=0.3),
    case(adapter_backward, N=1, OC=24, rank=5, misaligned=True),
    case(adapter_backward, N=776, OC=24, rank=4, keys=8, accumulate=True),
    case(adapter_backward, N=771, OC=21, rank=4, keys=6),
    case(adapter_backward, N=9, OC=776, rank=8, scale=0.3),
    case(adapter_backward, N=9, OC=771, rank=8, scale=0.3),
    *(case(rotary_forward, **shape) for shape in ROTARY_SHAPES),
    *(case(rotary_backward, **shape) for shape in ROTARY_SHAPES),
    case(rotary_backward, N=1100, NH=1, NKV=1, D=256, normed=True, accumulate=True),  # fills the workspace
    case(rotary_backward, N=21, NH=2, NKV=1, D=64, normed=True, frozen=True),
    case(rotary_backward, N=5, NH=2, NKV=1, D=6, normed=True, offset=1, frozen=True),
    *(case(attention_forward, **shape) for shape in ATTENTION_SHAPES),
    case(attention_forward, B=1, T=1, NH=1, D=64),
    case(attention_forward, B=1, T=200, NH=1, D=32, std=6),  # exp overflows unless the maximum is removed
    case(attention_forward, B=3, T=7, NH=3, D=6, first=4),
    case(attention_forward, B=1, T=300, NH=1, D=64, first=130),
    case(attention_forward, B=2, T=200, NH=2, D=64, first=198),
    case(attention_forward, B=1, T=130, NH=1, D=80, first=128, misaligned=True),
    case(attention_forward, B=1, T=70, NH=1, D=32, window=1),
    case(attention_forward, B=1, T=40, NH=1, D=32, std=12, soft_cap=1),  # the tanh's exp overflows
    case(attention_forward, B=1, T=300, NH=2, D=64, group=2, window=50, soft_cap=2, first=298),
    case(attention_forward, B=2, T=300, NH=2, D=16, group=2, document=60, first=250),
    case(attention_forward, B=1, T=170, NH=2, D=512, group=2, first=168),
    case(attention_forward, B=1, T=130, NH=2, D=64, first=129),
    *(case(attention_decode, **shape) for shape in DECODING_SHAPES),
    *(case(attention_backward, **shape) for shape in ATTENTION_SHAPES),
    case(attention_backward, B=1, T=140, NH=1, D=32, std=2),
    *(case(hybrid.output_gate_forward, **shape) for shape in OUTPUT_GATE_SHAPES),
    *(case(hybrid.output_gate_backward, **shape) for shape in OUTPUT_GATE_SHAPES),
    case(hybrid.output_gate_backward, N=5, C=72, gap=8, in_place=True),
    case(activate, N=9, C=264, activation="gelu"),
    case(activate, N=9, C=264, activation="exact_gelu"),
    case(activate, N=5, C=37, activation="exact_gelu", std=1e5),  # its polynomial overflows
    case(activate, N=5, C=37, activation="silu", std=60),  # exp overflows
    case(activate, N=1, C=72, activation="gelu", misaligned=True),
    case(copy_columns, N=37, C=72, out_gap=8, inp_gap=24),
    case(copy_columns, N=3, C=2056, inp_gap=16, accumulate=True),
    case(copy_columns, N=5, C=24, out_gap=3, accumulate=True),
    case(copy_columns, N=5, C=24, inp_gap=3),
    case(copy_columns, N=70, C=37, out_gap=3, inp_gap=11),
    case(copy_columns, N=1, C=72, misaligned=True),
    case(copy_columns, N=9, C=72, inp_gap=8, scatters=True),
    case(copy_columns, N=9, C=37, out_gap=3, scatters=True, accumulate=True),
    *(case(hybrid.conv_forward, **shape) for shape in CONV_SHAPES),
    *(case(hybrid.conv_forward, N=1, X=24, gap=8, bias=True, past=past) for past in (0, 1, 2, 3, 90)),
    case(hybrid.conv_forward, N=2, X=275, gap=2, past=2),
    case(hybrid.conv_forward, N=130, X=16, past=7),
    case(hybrid.conv_forward, N=5, X=16, document=3, past=7, misaligned=True),
    *(case(hybrid.conv_backward, **shape) for shape in CONV_SHAPES),
    case(hybrid.conv_backward, N=700, X=8, bias=True, document=6, frozen=True),
    case(hybrid.conv_backward, N=67, X=5, frozen=True),
    case(hybrid.conv_backward, N=131, X=24, bias=True, accumulate=True),
    case(hybrid.conv_backward, N=26_500, X=1, bias=True, accumulate=True),  # fills a GPU's workspace
    *(case(hybrid.group_norm_forward, **shape) for shape in GROUP_NORM_SHAPES),
    *(case(hybrid.group_norm_backward, **shape) for shape in GROUP_NORM_SHAPES),
    case(hybrid.group_norm_backward, N=21, groups=2, group=48, gate="first", weight="own", frozen=True),
    case(hybrid.group_norm_backward, N=9, groups=2, group=21, weight="shared", frozen=True, in_place=True),
    case(hybrid.group_norm_backward, N=21, groups=2, group=48, weight="shared", accumulate=True),
    case(hybrid.group_norm_backward, N=21, groups=2, group=24, gate="last", weight="own", in_place=True),
    case(hybrid.group_norm_backward, N=20_500, groups=1, group=2, weight="own", epsilon=0.3, accumulate=True),
    *(case(scan.scan_forward, **shape) for shape in SCANS),
    case(scan.scan_forward, B=2, T=1, H=2, G=2, K=8, V=32),  # one token, but no state
    case(scan.scan_forward, B=1, T=80, H=2, G=1, K=40, V=24, rate=0.02, calls="67+1+1+11"),
    case(scan.scan_forward, B=1, T=80, H=2, G=1, K=40, V=24, rate=0.02, calls="67+1+1+11", delta=True),
    case(scan.scan_forward, B=1, T=4, H=4, G=2, K=128, V=128, calls="1+2+1", delta=True),
    case(scan.scan_forward, B=1, T=24, H=2, G=2, K=13, V=7, gap=1, document=6, calls="1+9+1+1+1+11"),
    *(case(scan.scan_backward, **shape) for shape in SCANS),
    case(scan.scan_backward, B=1, T=40, H=2, G=1, K=8, V=16, accumulate=True),
    case(scan.scan_backward, B=1, T=40, H=2, G=1, K=8, V=16, delta=True, frozen=True),
    case(cross_entropy, N=21, V=65, Vp=128),
    case(cross_entropy, N=21, V=65, Vp=65, accumulate=True),
    case(cross_entropy, N=1, V=3, Vp=8),
    case(cross_entropy, N=5, V=1000, Vp=1024, dloss=0),
    case(cross_entropy, N=5, V=1000, Vp=1024, accumulate=True, misaligned=True),
    case(cross_entropy, N=3, V=50257, Vp=50304, mean=-110),  # where GPT-2's own logits lie
    case(cross_entropy, N=2, V=50257, Vp=50257, mean=110),
    case(cross_entropy, N=2, V=50257, Vp=50304, peak=16.75),
    case(cross_entropy, N=2, V=70001, Vp=70016),
    case(cross_entropy, N=4, V=9001, Vp=9088, unscored=True),
    case(cross_entropy, N=5, V=65, Vp=65, unscored=True, accumulate=True),
    case(cross_entropy, N=5, V=65, Vp=128, unscored=True, dloss=0),
    case(cross_entropy, N=5, V=1000, Vp=1024, soft_cap=3, unscored=True),
    case(cross_entropy, N=21, V=65, Vp=67, soft_cap=30, mean=20, accumulate=True),
    case(cross_entropy, N=5, V=65, Vp=128, soft_cap=2, dloss=0),
    case(cross_entropy, N=5, V=65, Vp=128, soft_cap=1e5),
    case(cross_entropy, N=2, V=262_144, Vp=262_144, soft_cap=30),
    case(linear_forward, N=21, C=1031, OC=18, bias=True, activation="gelu"),  # these three are split
    case(linear_forward, N=5, C=1032, OC=24, bias=True, activation="gelu"),
    case(linear_backward_input, N=5, C=24, OC=1032, activation="gelu", restore=True),
    case(global_norm, count=1),
    case(global_norm, count=4104),
    case(global_norm, count=4099, misaligned=True),
    case(global_norm, count=1_100_003),
    case(adamw, count=1),
    case(adamw, count=4104, weight_decay=0.5),
    case(adamw, count=4099, weight_decay=0.5, step=1, misaligned=True),
    case(adamw, count=100_003, norm=7.5, weight_decay=0.5),
    case(adamw, count=1000, norm=math.inf, weight_decay=0.5),
    case(adamw, count=1000, norm=math.nan, weight_decay=0.5),
    case(adamw8, count=1),
    case(adamw8, count=4104, norm=7.5, weight_decay=0.5, dice=2**32 - 1000),
    case(adamw8, count=771, step=1, dice=2**40, misaligned=True),
    case(adamw8, count=8192, decades=25),  # down to where the scales become 0
    case(adamw8, count=1000, norm=math.nan, weight_decay=0.5),
    case(momentum, count=10_008, norm=7.5),
    case(momentum, count=4099, misaligned=True),
    case(momentum, count=1000, norm=math.nan),
    case(rescale, rows=72, cols=72, diagonal=-1.7),
    case(rescale, rows=5, cols=5, fp32=True, diagonal=0.6),
    case(rescale, rows=54, cols=18, fp32=True, divisor=3.0),
    case(rescale, rows=16, cols=64, fp32=True, divisor=0.0),
    case(rescale, rows=9, cols=72, addend=True, in_place=True),
    case(rescale, rows=9, cols=18, addend=True),
    case(rescale, rows=9, cols=72, scalar=-0.375, in_place=True),
    case(rescale, rows=9, cols=18, scalar=2.5, addend=True),
    case(descend, count=10_008),
    case(descend, count=4099, misaligned=True),
    case(descend, count=1000, norm=math.inf),
]

# The shapes of GPT-2 124M, then of Gemma 3 1B, of Llama 3.1 8B with adapters, and of
# Mamba-Codestral 7B and Qwen3.5 9B.
LARGE = [
    case(embedding_forward, N=4096, C=768, V=50257, T=1024),
    case(embedding_backward, N=4096, C=768, V=50257),
    case(layernorm_forward, N=4096, C=768),
    case(layernorm_backward, N=4096, C=768, residual=True, in_place=True, accumulate=True),
    case(linear_forward, N=1024, C=768, OC=2304, bias=True),
    case(linear_forward, N=1024, C=768, OC=3072, bias=True, activation="gelu"),
    case(linear_forward, N=1024, C=3072, OC=768, bias=True, residual=True),
    case(linear_forward, N=128, C=768, OC=50304),
    case(linear_forward, N=1, C=768, OC=50304),
    case(linear_backward_input, N=1024, C=768, OC=2304),
    case(linear_backward_input, N=1024, C=3072, OC=768, activation="gelu", restore=True),
    case(linear_backward_input, N=128, C=768, OC=50304),
    case(linear_backward_weight, N=4096, C=768, OC=768, bias=True),
    case(linear_backward_weight, N=1024, C=3072, OC=768, bias=True, accumulate=True),
    case(linear_backward_weight, N=128, C=768, OC=50304, accumulate=True),
    case(attention_forward, B=2, T=1024, NH=12, D=64),
    case(attention_decode, B=16, T=1024, NH=12, D=64),
    case(attention_decode, B=1, T=8192, NH=8, D=128, group=8),
    case(attention_backward, B=2, T=1024, NH=12, D=64),
    case(cross_entropy, N=256, V=50257, Vp=50304, mean=-110),
    case(global_norm, count=124_475_904),
    case(adamw, count=12 * 768 * 768, norm=7.5, weight_decay=0.1),
    case(linear_forward, N=256, C=1152, OC=6912, activation="gelu", gated=True),
    case(linear_backward_input, N=256, C=64, OC=262_144),
    case(linear_backward_weight, N=64, C=64, OC=262_144),
    case(rotary_backward, N=2048, NH=4, NKV=1, D=256, normed=True, offset=1),
    case(attention_backward, B=1, T=2048, NH=4, D=256, group=4, window=512, document=900),
    case(attention_backward, B=1, T=2048, NH=8, D=512, group=8, document=900),
    case(cross_entropy, N=64, V=262_144, Vp=262_144),
    case(linear_forward, N=512, C=4096, OC=6144, nf4=True, R=48),
    case(linear_forward, N=1, C=4096, OC=6144, nf4=True, R=48),
    case(linear_backward_input, N=512, C=4096, OC=6144, nf4=True, R=48),
    case(adapter_forward, N=2048, C=14_336, R=16, scale=2),
    case(adapter_backward, N=2048, OC=6144, rank=16, keys=1024, scale=2),
    case(adamw8, count=1_000_000),
    case(hybrid.conv_backward, N=1024, X=10_240, gap=8320, bias=True),
    case(
        hybrid.group_norm_backward, N=1024, groups=8, group=1024, gate="first", weight="own", gate_gap=10_368
    ),
    case(
        hybrid.group_norm_backward, N=1024, groups=32, group=128, gate="last", weight="shared", gate_gap=8192
    ),
    *(
        case(problem, B=1, T=2048, H=2, G=1, K=128, V=V, rate=rate, delta=V == 128)
        for problem in (scan.scan_forward, scan.scan_backward)
        for V in (64, 128)
        for rate in (0.001, 30)
    ),
]


def select(pattern: str = "", large: bool = False) -> list[Case]:
    """The cases whose names hold a match for the regular expression."""
    return [case for case in DEFAULT + LARGE * large if re.search(pattern, case.name)]
