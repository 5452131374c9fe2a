"""LoRA adapters, the model that they make of their base, and the file that holds them."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llmhip._base.errors import UserError
from llmhip._base.files import blocks_of
from llmhip._formats.model import Array, Config, LazyWeights, Model, Tensor
from llmhip._formats.model_file import SUFFIXES, damaged, is_safetensors, read_described, read_weights
from llmhip._formats.nf4 import rounded_to_nf4
from llmhip._formats.safetensors_file import Stored, read_safetensors, write_safetensors
from llmhip._formats.tensor_table import ALL_LINEAR, Impossible, table_of

MAX_RANK = 1024
_BASES = ("base", "init/model")  # where a run keeps it


class Lora(NamedTuple):
    """Under the names of the settings. The targets go by the trainer's names, in alphabetical order."""

    lora: int
    lora_alpha: float
    base_bits: int = 16
    lora_targets: str = ALL_LINEAR


class Pair(NamedTuple):
    """A matrix gains up @ down, scaled. Those of queries, keys and values are blocks along a diagonal.

    Two matrices that are one in a checkpoint share their `down`. Each expert's `down` has as many rows
    as `up` has columns.
    """

    matrix: Tensor
    down: Tensor
    up: Tensor  # whose columns are padded with zeros
    blocks: dict[int, str]  # the target at each place along the diagonal. The other places hold zeros.

    @property
    def halves(self) -> tuple[Tensor, Tensor]:
        return self.down, self.up

    def new_halves(self, generator: np.random.Generator) -> tuple[Array, Array]:
        """As an adapter starts, at every place."""
        bound = self.down.shape[1] ** -0.5
        down = generator.uniform(-bound, bound, self.down.shape).astype(np.float32)
        return down, np.zeros(self.up.shape, np.float32)


@dataclass(frozen=True)
class Adapters:
    config: Config
    settings: Lora
    weights: Mapping[str, Array]  # by Tensor.name

    @property
    def pairs(self) -> list[Pair]:
        return pairs_of(self.config, self.settings.lora, self.settings.lora_targets)

    @property
    def parameters(self) -> int:
        return table_of(self.config.descriptor, self.settings.lora, self.settings.lora_targets).adapter_values

    @property
    def trained_targets(self) -> set[str]:
        """Those whose adapters change the model."""
        return {
            target
            for pair in self.pairs
            for place, target in pair.blocks.items()
            if self.weights[pair.up.name][:, ranks_at(place, self.settings.lora)].any()
        }

    def on(self, targets: str) -> "Adapters":
        """Without the adapters of other matrices, and with new ones where there were none."""
        settings, generator = self.settings._replace(lora_targets=targets), np.random.default_rng(0)
        rank, had = settings.lora, {pair.up: pair.blocks for pair in self.pairs}
        weights: dict[str, Array] = {}
        for pair in pairs_of(self.config, rank, targets):
            new = pair.new_halves(generator)
            down, up = map(np.zeros_like, new)
            for place in pair.blocks:
                a, b = (self.weights[x.name] for x in pair.halves) if place in had.get(pair.up, ()) else new
                ranks = ranks_at(place, rank)
                by_expert(down, pair.down)[:, ranks] = by_expert(a, pair.down)[:, ranks]
                up[:, ranks] = b[:, ranks]
            weights |= {pair.down.name: down, pair.up.name: up}
        return Adapters(self.config, settings, weights)


@dataclass(frozen=True, kw_only=True)
class Adapted(Model):
    """Its weights are the merged ones."""

    base: Model
    adapters: Adapters
    base_origin: str  # the file, folder or hub name that the base was read from
    base_name: str | None  # what Transformers would load it by, if anything
    base_is_changed: bool = False  # by the folder that `base_origin` then names, so no file holds it


def adapters_of(config: Config, settings: Lora) -> list[Tensor]:
    return list(table_of(config.descriptor, settings.lora, settings.lora_targets).tensors.values())


def pairs_of(config: Config, rank: int, targets: str = ALL_LINEAR) -> list[Pair]:
    table, matrices = table_of(config.descriptor, rank, targets), table_of(config.descriptor).tensors
    return [
        Pair(
            matrices[matrix],
            table.tensors[down],
            table.tensors[up],
            {place: name for place, name in enumerate(blocks) if is_among(name, targets)},
        )
        for up, (matrix, down, blocks) in table.adapted.items()
    ]


def is_among(target: str, targets: str) -> bool:
    return targets == ALL_LINEAR or target in targets.split(",")


def ranks_at(place: int, rank: int) -> slice:
    """The rows of a `down`, and the columns of its `up`."""
    return slice(place * rank, (place + 1) * rank)


def by_expert(values: Array, tensor: Tensor) -> Array:
    return values.reshape(tensor.experts, -1, values.shape[1])


def adapt(base: Model, adapters: Adapters, base_origin: str, base_name: str | None) -> Adapted:
    rank, alpha, base_bits, _ = adapters.settings
    pairs = {pair.matrix.name: pair for pair in adapters.pairs}
    in_nf4 = table_of(base.config.descriptor).projections if base_bits == 4 else set()

    def merged(name: str) -> Array:
        frozen = rounded_to_nf4(base.weights[name]) if name in in_nf4 else base.weights[name]
        if name not in pairs:
            return frozen
        down, up = (
            by_expert(adapters.weights[each.name], each).astype(np.float32) for each in pairs[name].halves
        )
        values: Array = ((up[..., : down.shape[1]] * np.float32(alpha / rank)) @ down).reshape(frozen.shape)
        values += frozen.astype(np.float32, copy=False)
        return values

    weights = LazyWeights({name: partial(merged, name) for name in base.weights})
    return Adapted(
        base.config, weights, base.origin, base.passthrough,
        base=base, adapters=adapters, base_origin=base_origin, base_name=base_name,
    )  # fmt: skip


# ---- The file


def holds_adapters(path: Path) -> bool:
    return is_safetensors(path) and "adapters" in read_safetensors(path).metadata


def read_adapters(path: Path) -> Adapters:
    config, settings = read_described(path)[0], _read_settings(path)[0]
    try:
        tensors = adapters_of(config, settings)
    except Impossible as error:
        raise damaged(path, "its adapters are for matrices that its model lacks") from error
    return Adapters(config, settings, read_weights(path, config, tensors))


def write_adapters(path: Path, adapters: Adapters, base: Path) -> None:
    tensors = {
        tensor.name: Stored(tensor.shape, "float32", partial(adapters.weights.__getitem__, tensor.name))
        for tensor in adapters_of(adapters.config, adapters.settings)
    }
    rank, alpha, base_bits, targets = adapters.settings
    described = f"rank={rank},alpha={alpha},base_bits={base_bits},base={_checksum(base)}"
    described += f",targets={targets}" if targets != ALL_LINEAR else ""
    write_safetensors(path, tensors, {"llmhip": adapters.config.descriptor, "adapters": described})


def base_beside(path: Path) -> Path | None:
    places = [path.parent / (stem + suffix) for stem in _BASES for suffix in reversed(SUFFIXES)]
    return next(filter(Path.exists, places), None)


def find_base(path: Path) -> Path:
    """The model file that these adapters were trained on."""
    base = base_beside(path)
    if base is None:
        raise UserError(
            f"{path}: holds only adapters, and their base model is not beside it as base.* or init/model.*. "
            "Put that back, or use the file in its run folder."
        )
    if _checksum(base) != _read_settings(path)[1]:
        raise UserError(
            f"{base}: is not the model that {path} was trained on: it has changed, or is another. Restore it."
        )
    return base


def _read_settings(path: Path) -> tuple[Lora, str]:
    """With the base's checksum."""
    pattern = r"rank=([1-9]\d{0,3}),alpha=(\d+\.?\d*(?:e[+-]\d\d)?),base_bits=(4|16),base=([0-9a-f]{8})"
    found = re.fullmatch(pattern + r"(?:,targets=([a-z_.,]+))?", read_safetensors(path).metadata["adapters"])
    if not found or int(found[1]) > MAX_RANK:
        raise damaged(path, "its adapters are of an unknown kind")
    targets = ",".join(sorted(found[5].split(","))) if found[5] else ALL_LINEAR
    return Lora(int(found[1]), float(str(np.float32(found[2]))), int(found[3]), targets), found[4]


def _checksum(path: Path) -> str:
    checksum = 0
    for block in blocks_of(path):
        checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"
