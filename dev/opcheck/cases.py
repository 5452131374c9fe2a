"""The one list of cases, for every back end. The default ones are small enough for the emulator."""

# ruff: noqa: C408 (keyword arguments read like the structs that they fill)
import math
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from . import problems as op


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[torch.dtype], op.Problem]
    misaligned: bool  # every tensor starts one element into its allocation

    @property
    def operation(self) -> str:
        return self.name.split()[0]


def case(problem: Callable[..., op.Problem], misaligned: bool = False, **options: float) -> Case:
    words = [key if value is True else f"{key}={value}" for key, value in options.items()]
    name = " ".join([problem.__name__, *words, *["misaligned"] * misaligned])

    def build(dtype: torch.dtype) -> op.Problem:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(zlib.crc32(name.encode()))
            return problem(dtype, **options)

    return Case(name, build, misaligned)


ATTENTION_SHAPES: list[dict[str, Any]] = [
    dict(B=3, T=7, C=18, NH=3),
    dict(B=1, T=2, C=64, NH=1),
    dict(B=1, T=9, C=1600, NH=25),
    dict(B=2, T=128, C=64, NH=2),
    dict(B=1, T=300, C=64, NH=1),
    dict(B=1, T=200, C=80, NH=1),
    dict(B=1, T=70, C=192, NH=2),
    dict(B=1, T=200, C=128, NH=1),
    dict(B=1, T=131, C=37, NH=1),
    dict(B=1, T=385, C=8, NH=1),
    dict(B=1, T=70, C=128, NH=2, misaligned=True),
]

DEFAULT = [
    case(op.embedding_forward, B=3, T=7, C=18, V=65),
    case(op.embedding_forward, B=1, T=1, C=1600, V=5),
    case(op.embedding_forward, B=2, T=33, C=768, V=300, misaligned=True),
    case(op.embedding_backward, B=3, T=7, C=18, V=65),
    case(op.embedding_backward, B=1, T=1, C=1600, V=5),
    case(op.embedding_backward, B=5, T=200, C=72, V=3, accumulate=True),
    case(op.embedding_backward, B=2, T=33, C=768, V=300, accumulate=True, misaligned=True),
    case(op.layernorm_forward, N=21, C=18),
    case(op.layernorm_forward, N=1, C=768),
    case(op.layernorm_forward, N=70, C=768, mean=100),
    case(op.layernorm_forward, N=9, C=128, mean=0.002, std=0.003),  # epsilon matters
    case(op.layernorm_forward, N=9, C=1600, misaligned=True),
    case(op.layernorm_forward, N=5, C=5000),
    case(op.layernorm_forward, N=3, C=16384),
    case(op.layernorm_backward, N=21, C=18),
    case(op.layernorm_backward, N=1, C=768, residual=True),
    case(op.layernorm_backward, N=70, C=768, mean=100, residual=True, in_place=True, accumulate=True),
    case(op.layernorm_backward, N=2100, C=40, residual=True, in_place=True),
    case(op.layernorm_backward, N=9, C=1600, residual=True, accumulate=True, misaligned=True),
    case(op.layernorm_backward, N=5, C=5000),
    case(op.layernorm_backward, N=3, C=16384, residual=True),
    # Sizes such as 264, 136 and 72 end in a partial tile on every back end; 261, 131 and 67 also rule
    # out wide loads.
    case(op.linear_forward, N=21, C=18, OC=65),
    case(op.linear_forward, N=21, C=18, OC=72, bias=True, gelu=True),
    case(op.linear_forward, N=1, C=776, OC=131, bias=True, residual=True),
    case(op.linear_forward, N=3, C=67, OC=264, bias=True, gelu=True, misaligned=True),
    case(op.linear_forward, N=256, C=128, OC=256, bias=True),
    case(op.linear_forward, N=264, C=72, OC=136, bias=True, residual=True, gelu=True),
    case(op.linear_forward, N=261, C=67, OC=131, bias=True, residual=True, gelu=True),
    case(op.linear_forward, N=136, C=72, OC=264, bias=True, residual=True, gelu=True, misaligned=True),
    case(op.linear_forward, N=40, C=1600, OC=72, residual=True),
    case(op.linear_forward, N=1100, C=16, OC=1100),
    case(op.linear_backward_input, N=21, C=18, OC=65),
    case(op.linear_backward_input, N=1, C=72, OC=18, pre_gelu=True),
    case(op.linear_backward_input, N=256, C=256, OC=128),
    case(op.linear_backward_input, N=264, C=136, OC=72, pre_gelu=True, gelu=True),
    case(op.linear_backward_input, N=261, C=131, OC=67, pre_gelu=True, gelu=True),
    case(op.linear_backward_input, N=136, C=264, OC=72, pre_gelu=True, gelu=True, misaligned=True),
    case(op.linear_backward_input, N=24, C=72, OC=4104),  # a long sum into few tiles: split-K
    case(op.linear_backward_input, N=21, C=18, OC=2051, pre_gelu=True, gelu=True),
    case(op.linear_backward_weight, N=21, C=18, OC=65),
    case(op.linear_backward_weight, N=1, C=72, OC=18, bias=True),
    case(op.linear_backward_weight, N=128, C=256, OC=256, bias=True),
    case(op.linear_backward_weight, N=72, C=136, OC=264, bias=True, accumulate=True),
    case(op.linear_backward_weight, N=67, C=131, OC=261, bias=True, accumulate=True),
    case(op.linear_backward_weight, N=72, C=264, OC=136, bias=True, misaligned=True),
    case(op.linear_backward_weight, N=4104, C=24, OC=72, bias=True),  # split-K
    case(op.linear_backward_weight, N=2051, C=18, OC=21, bias=True, accumulate=True),
    case(op.linear_backward_weight, N=9, C=8, OC=6400, bias=True),
    *(case(op.attention_forward, **shape) for shape in ATTENTION_SHAPES),
    case(op.attention_forward, B=1, T=1, C=64, NH=1),
    case(op.attention_forward, B=1, T=200, C=32, NH=1, std=6),  # exp overflows unless the maximum is removed
    case(op.attention_forward, B=3, T=7, C=18, NH=3, first=4),
    case(op.attention_forward, B=1, T=300, C=64, NH=1, first=130),
    case(op.attention_forward, B=2, T=200, C=128, NH=2, first=199),
    case(op.attention_forward, B=1, T=129, C=80, NH=1, first=128, misaligned=True),
    *(case(op.attention_backward, **shape) for shape in ATTENTION_SHAPES),
    case(op.attention_backward, B=1, T=140, C=32, NH=1, std=2),
    case(op.cross_entropy, N=21, V=65, Vp=128),
    case(op.cross_entropy, N=21, V=65, Vp=65, accumulate=True),
    case(op.cross_entropy, N=1, V=3, Vp=8),
    case(op.cross_entropy, N=5, V=1000, Vp=1024, dloss=0),
    case(op.cross_entropy, N=5, V=1000, Vp=1024, accumulate=True, misaligned=True),
    case(op.cross_entropy, N=3, V=50257, Vp=50304, mean=-110),  # where GPT-2's own logits lie
    case(op.cross_entropy, N=2, V=50257, Vp=50257, mean=110),
    case(op.cross_entropy, N=2, V=50257, Vp=50304, peak=16.75),
    case(op.cross_entropy, N=2, V=70001, Vp=70016),
    case(op.cross_entropy, N=4, V=9001, Vp=9088, unscored=True),
    case(op.cross_entropy, N=5, V=65, Vp=65, unscored=True, accumulate=True),
    case(op.cross_entropy, N=5, V=65, Vp=128, unscored=True, dloss=0),
    case(op.linear_forward, N=21, C=1031, OC=18, bias=True, gelu=True),  # these three are split
    case(op.linear_forward, N=5, C=1032, OC=24, bias=True, gelu=True),
    case(op.linear_backward_input, N=5, C=24, OC=1032, pre_gelu=True, gelu=True),
    case(op.global_norm, count=1),
    case(op.global_norm, count=4104),
    case(op.global_norm, count=4099, misaligned=True),
    case(op.global_norm, count=1_100_003),
    case(op.adamw, count=1),
    case(op.adamw, count=4104, weight_decay=0.5),
    case(op.adamw, count=4099, weight_decay=0.5, step=1, misaligned=True),
    case(op.adamw, count=100_003, norm=7.5, weight_decay=0.5),
    case(op.adamw, count=1000, norm=math.inf, weight_decay=0.5),
    case(op.adamw, count=1000, norm=math.nan, weight_decay=0.5),
    case(op.momentum, count=10_008, norm=7.5),
    case(op.momentum, count=4099, misaligned=True),
    case(op.momentum, count=1000, norm=math.nan),
    case(op.rescale, rows=72, cols=72, diagonal=-1.7),
    case(op.rescale, rows=5, cols=5, fp32=True, diagonal=0.6),
    case(op.rescale, rows=54, cols=18, fp32=True, divisor=3.0),
    case(op.rescale, rows=16, cols=64, fp32=True, divisor=0.0),
    case(op.descend, count=10_008),
    case(op.descend, count=4099, misaligned=True),
    case(op.descend, count=1000, norm=math.inf),
]

# The shapes of GPT-2 124M.
LARGE = [
    case(op.embedding_forward, B=4, T=1024, C=768, V=50257),
    case(op.embedding_backward, B=4, T=1024, C=768, V=50257, accumulate=True),
    case(op.layernorm_forward, N=4096, C=768),
    case(op.layernorm_backward, N=4096, C=768, residual=True, in_place=True, accumulate=True),
    case(op.linear_forward, N=1024, C=768, OC=2304, bias=True),
    case(op.linear_forward, N=1024, C=768, OC=3072, bias=True, gelu=True),
    case(op.linear_forward, N=1024, C=3072, OC=768, bias=True, residual=True),
    case(op.linear_forward, N=128, C=768, OC=50304),
    case(op.linear_forward, N=1, C=768, OC=50304),
    case(op.linear_backward_input, N=1024, C=768, OC=2304),
    case(op.linear_backward_input, N=1024, C=3072, OC=768, pre_gelu=True, gelu=True),
    case(op.linear_backward_input, N=128, C=768, OC=50304),
    case(op.linear_backward_weight, N=4096, C=768, OC=768, bias=True),
    case(op.linear_backward_weight, N=1024, C=3072, OC=768, bias=True, accumulate=True),
    case(op.linear_backward_weight, N=128, C=768, OC=50304, accumulate=True),
    case(op.attention_forward, B=2, T=1024, C=768, NH=12),
    case(op.attention_forward, B=1, T=1024, C=768, NH=12, first=1023),
    case(op.attention_backward, B=2, T=1024, C=768, NH=12),
    case(op.cross_entropy, N=256, V=50257, Vp=50304, mean=-110),
    case(op.global_norm, count=124_475_904),
    case(op.adamw, count=12 * 768 * 768, norm=7.5, weight_decay=0.1),
]


def select(pattern: str = "", large: bool = False) -> list[Case]:
    """The cases whose names hold a match for the regular expression."""
    return [case for case in DEFAULT + LARGE * large if re.search(pattern, case.name)]
