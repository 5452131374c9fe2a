"""A model's features, its tensors, and their values."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmhip._base.errors import UserError

Precision = Literal["fp32", "bf16"]
Array = NDArray[Any]

SHAPE = ("layers", "channels", "heads", "vocab", "context")
LIMITS = {"layers": 1024, "channels": 2**14, "head_size": 256, "mlp": 2**16, "vocab": 2**20, "context": 2**20}
_PIECE = 2**22  # values that are held at a time, so that a model need not fit in memory


class Tensor(NamedTuple):
    kind: str
    layer: int | None
    shape: tuple[int, ...]  # matrices are (out, in)

    @property
    def name(self) -> str:
        return self.kind if self.layer is None else f"{self.kind}[{self.layer}]"


@dataclass(frozen=True)
class Config:
    """The keys of the trainer's descriptors, with GPT-2's values. Sizes of 0 follow from the others."""

    layers: int
    channels: int
    heads: int
    vocab: int
    context: int
    kv_heads: int = 0
    head_size: int = 0
    mlp: int = 0
    norm: str = "layer"
    norm_eps: float = 1e-5
    norm_offset: int = 0
    post_norms: int = 0
    qk_norm: int = 0
    activation: str = "gelu"
    gated: int = 0
    qkv_bias: int = 1
    out_bias: int = 1
    mlp_bias: int = 1
    rope: float = 0.0
    rope_factor: float = 1.0
    rope_context: int = 0
    rope_low: float = 0.0
    rope_high: float = 0.0
    rotated: str = "1"
    window: int = 0
    windowed: str = "1"
    window_rope: float = 0.0
    window_rope_factor: float = 1.0
    score_divisor: float = 0.0
    attention_cap: float = 0.0
    logit_cap: float = 0.0
    tied: int = 1
    scale_embedding: int = 0
    pad_token: int = -1

    def __post_init__(self) -> None:
        """Spells each model in only one way, so that equal ones compare equal."""
        if not self._has_sizes:
            return
        head_size = self.head_size or (0 if self.channels % self.heads else self.channels // self.heads)
        windowed = self._shortest(self.windowed) if self.window else "0"
        settled = {
            "kv_heads": self.kv_heads or self.heads,
            "head_size": head_size,
            "mlp": self.mlp or 4 * self.channels,
            "score_divisor": self.score_divisor or head_size,
            "rotated": self._shortest(self.rotated),
            **({"window": 0, "windowed": "1"} if windowed == "0" else {"windowed": windowed}),
        }
        for field in fields(self):
            value: Any = settled.get(field.name, getattr(self, field.name))
            is_number = field.type is float  # which the trainer holds in fp32
            object.__setattr__(self, field.name, float(str(np.float32(value))) if is_number else value)

    @classmethod
    def from_descriptor(cls, descriptor: str) -> "Config":
        """For one that gives the whole shape. Raises ValueError."""
        types: dict[str, Any] = {field.name: field.type for field in fields(cls)}
        pairs = dict(pair.split("=") for pair in descriptor.split(","))
        if not set(SHAPE) <= pairs.keys() <= types.keys():
            raise ValueError(
                f"its keys are not ours: {', '.join(pairs.keys() ^ (types.keys() & {*pairs, *SHAPE}))}"
            )
        return cls(**{name: types[name](value) for name, value in pairs.items()})

    @property
    def features(self) -> dict[str, Any]:
        """Whatever differs from GPT-2 of this shape."""
        usual = vars(Config(*(getattr(self, name) for name in SHAPE))) | {"score_divisor": self.head_size}
        return {name: value for name, value in vars(self).items() if value != usual[name] and self._has_sizes}

    @property
    def described(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SHAPE} | self.features

    @property
    def descriptor(self) -> str:
        """As the trainer's -e takes it."""
        spell = str if self._has_sizes else repr
        return ",".join(f"{name}={spell(value)}" for name, value in self.described.items())

    @property
    def is_gpt2(self) -> bool:
        return not self.features

    @property
    def padded_vocab(self) -> int:
        return -(-self.vocab // 128) * 128

    @property
    def is_valid(self) -> bool:
        if not self._has_sizes or min(self.kv_heads, self.head_size, self.mlp) < 1:
            return False
        known = self.norm in ("layer", "rms") and self.activation in ("gelu", "silu")
        return known and self.heads % self.kv_heads == 0 and self.layers <= LIMITS["layers"]

    def window_of(self, layer: int) -> int:
        return self.window if self.windowed[layer % len(self.windowed)] == "1" else 0

    def is_rotated(self, layer: int) -> bool:
        return bool(self.rope) and self.rotated[layer % len(self.rotated)] == "1"

    def tensors(self, vocab_rows: int | None = None) -> list[Tensor]:
        """In the order of the trainer's table. It pads the vocabulary to `vocab_rows`."""
        C, F, D, V = self.channels, self.mlp, self.head_size, vocab_rows or self.vocab
        W, centred = (self.heads + 2 * self.kv_heads) * D, self.norm == "layer"
        first = {"wte": (True, V, C), "wpe": (not self.rope, self.context, C)}
        block = {
            "ln1w": (True, C), "ln1b": (centred, C),
            "qkvw": (True, W, C), "qkvb": (self.qkv_bias, W),
            "qnormw": (self.qk_norm, D), "knormw": (self.qk_norm, D),
            "attprojw": (True, C, self.heads * D), "attprojb": (self.out_bias, C),
            "ln1postw": (self.post_norms, C),
            "ln2w": (True, C), "ln2b": (centred, C),
            "gatew": (self.gated, F, C), "gateb": (self.gated and self.mlp_bias, F),
            "fcw": (True, F, C), "fcb": (self.mlp_bias, F),
            "fcprojw": (True, C, F), "fcprojb": (self.mlp_bias, C),
            "ln2postw": (self.post_norms, C),
        }  # fmt: skip
        last = {"lnfw": (True, C), "lnfb": (centred, C), "headw": (not self.tied, V, C)}
        return [
            Tensor(kind, layer, tuple(shape))
            for kinds, layers in ((first, [None]), (block, range(self.layers)), (last, [None]))
            for kind, (is_there, *shape) in kinds.items()
            for layer in layers
            if is_there
        ]

    @property
    def _has_sizes(self) -> bool:
        return all(type(size := getattr(self, name)) is int and size > 0 for name in SHAPE)

    def _shortest(self, pattern: str) -> str:
        if not pattern or pattern.strip("01"):
            raise ValueError(f"{pattern[:20]!r} is not a 1 or a 0 for each layer")
        whole = (pattern * LIMITS["layers"])[: min(self.layers, LIMITS["layers"])]
        return next(whole[:n] for n in range(1, len(whole) + 1) if whole[n:] == whole[: len(whole) - n])


class LazyWeights(Mapping[str, Array]):
    """Reads a tensor each time that it is asked for, and keeps none."""

    def __init__(self, readers: dict[str, Callable[[], Array]]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> Array:
        return self._readers[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


@dataclass(frozen=True)
class Model:
    config: Config
    weights: Mapping[str, Array]  # by Tensor.name, without padding
    origin: dict[str, Any] | None = None  # the config.json that it came from, unless it is GPT-2

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.config.tensors())

    @property
    def precision(self) -> Precision:
        """The narrowest that holds it exactly."""
        return "bf16" if all(values.dtype.name == "bfloat16" for values in self.weights.values()) else "fp32"


def storage_type(precision: Precision) -> np.dtype[Any]:
    if precision == "fp32":
        return np.dtype(np.float32)
    import ml_dtypes  # here, so that fp32 files need only numpy

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def pad_rows(matrix: Array, rows: int) -> Array:
    return np.pad(matrix, ((0, rows - len(matrix)), (0, 0)))


def in_pieces(values: Array) -> Iterator[Array]:
    rows = max(_PIECE * len(values) // max(values.size, 1), 1)
    return (values[first : first + rows] for first in range(0, len(values), rows))


def as_bytes(values: Array, dtype: np.dtype[Any]) -> Iterator[bytes]:
    return (piece.astype(dtype, copy=False).tobytes() for piece in in_pieces(values))


def require_finite(weights: Mapping[str, Array], origin: str) -> None:
    for name in weights:
        for piece in in_pieces(weights[name]):
            if not (is_finite := np.isfinite(piece)).all():
                raise UserError(
                    f"{origin}: the weight {name} holds {piece[~is_finite][0]}. "
                    "Use an earlier model, or convert it again."
                )
