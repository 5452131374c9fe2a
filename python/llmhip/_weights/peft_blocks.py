"""Where the modules that PEFT adapts lie in our adapters."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from llmhip._formats.adapters import Pair, ranks_at
from llmhip._weights.names import Names, Part


class Block(NamedTuple):
    """Where one of PEFT's modules lies in a pair of ours."""

    part: Part  # of the module's weight
    rows: slice
    ranks: slice
    target: str  # the trainer's name for it


def blocks_of(names: Names, pair: Pair, rank: int) -> Iterator[Block]:
    shares = names.shares_of(pair.matrix)
    for place, target in pair.blocks.items():
        yield Block(shares[place].part, shares[place].rows, ranks_at(place, rank), target)


def module_of(part: Part) -> str:
    return part.key.removesuffix(".weight")


def is_of_experts(part: Part) -> bool:
    """PEFT adapts them as a parameter. Its A runs expert by expert, and its B rank by rank."""
    return module_of(part) == part.key


def in_wrappers(parameter: str, targeted: Collection[str]) -> str:
    """PEFT wraps the experts once for each parameter that it targets, and names only the wrappers.

    The outer one is down_proj's, unless gate_up_proj is the layer's only target.
    """
    experts, _, name = parameter.rpartition(".")
    only_gate_up = f"{experts}.gate_up_proj" in targeted and f"{experts}.down_proj" not in targeted
    return experts if name == ("gate_up_proj" if only_gate_up else "down_proj") else f"{experts}.base_layer"
