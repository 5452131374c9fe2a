"""A model's features, its tensors, and their values."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from llmhip._base.errors import UserError
from llmhip._base.tasks import PAIR_TASKS
from llmhip._formats.tensor_table import Impossible, Table, keys_of, table_of
from llmhip._formats.tensor_table import Tensor as Tensor

Precision = Literal["fp32", "bf16"]
Array = NDArray[Any]

SHAPE = ("layers", "channels", "heads", "vocab", "context")
LIMITS = {
    "layers": 1024,
    "channels": 2**14,
    "head_size": 512,
    "mlp": 2**16,
    "vocab": 2**20,
    "context": 2**20,
    "scan_head_size": 128,
    "scan_state": 128,
    "experts": 512,
    "active_experts": 16,
}
ATTENTION, MAMBA2, DELTANET = "amd"  # the letters of `mixers`
DENSE, EXPERTS, BOTH = "1eb"  # and of `mlps`
BY_TOKEN = ("wte", "headw", "inputtable")  # the tensors with a row for each token
_PATTERNS = ("rotated", "windowed", "mixers", "mlps")
_PIECE = 2**22  # values that are held at a time, so that a model need not fit in memory


class Config:
    """A descriptor's keys. The trainer is asked, when first needed, for those that were left out or None."""

    layers: int
    channels: int
    heads: int
    vocab: int
    context: int
    kv_heads: int
    head_size: int
    mlp: int
    norm: str
    norm_eps: float
    norm_offset: int
    post_norms: int
    qk_norm: int
    activation: str
    gated: int
    qkv_bias: int
    out_bias: int
    mlp_bias: int
    rope: float
    rope_factor: float
    rope_context: int
    rope_low: float
    rope_high: float
    rotated: str
    window: int
    windowed: str
    window_rope: float
    window_rope_factor: float
    score_divisor: float
    attention_cap: float
    logit_cap: float
    tied: int
    scale_embedding: int
    pad_token: int
    mixers: str
    mlps: str
    scan_heads: int
    scan_head_size: int
    scan_groups: int
    scan_state: int
    scan_norm_groups: int
    scan_bias: int
    conv_bias: int
    output_gate: int
    rope_channels: int  # or 0 for all
    rope_divisors: tuple[float, ...]
    rope_gain: float
    embedding_scale: float
    branch_scale: float
    logit_divisor: float
    fused_qkv: int
    fused_mlp: int
    experts: int
    active_experts: int
    expert_mlp: int
    renormalize: int
    shared_expert: str
    window_head_size: int  # or 0
    window_kv_heads: int  # or 0
    rope_pairs: int  # or 0 for all
    value_norm: int
    keys_are_values: int
    shared_kv_layers: int
    shared_kv_mlp: int  # or 0
    layer_input: int
    layer_scales: int
    bidirectional: int
    normed_residual: int
    token_types: int  # or 0
    first_position: int

    def __init__(self, layers: int, channels: int, heads: int, vocab: int, context: int, **features: Any):
        self.layers, self.channels, self.heads = layers, channels, heads
        self.vocab, self.context = vocab, context
        self._given = {name: value for name, value in features.items() if value is not None}

    @classmethod
    def from_descriptor(cls, descriptor: str) -> "Config":
        """For one that gives the whole shape. Raises ValueError."""
        given: dict[str, Any] = keys_of(descriptor)
        if lacking := [name for name in SHAPE if name not in given]:
            raise ValueError(f"its descriptor lacks {lacking[0]}")
        if unknown := [name for name in given if name not in cls.__annotations__]:
            raise ValueError(f"its descriptor has the unknown key {unknown[0][:40]!r}")
        return cls(**given | {name: int(given[name]) for name in SHAPE})

    def changed(self, **features: Any) -> "Config":
        return Config(**self.described | features)

    if not TYPE_CHECKING:  # which would then accept any name

        def __getattr__(self, name: str) -> Any:
            if name not in Config.__annotations__:
                raise AttributeError(name)
            return self.values[name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self.descriptor == other.descriptor

    def __hash__(self) -> int:
        return hash(self.descriptor)

    def __repr__(self) -> str:
        """As it was given, so that it serves for an impossible one too."""
        shape = [f"{name}={getattr(self, name)!r}" for name in SHAPE]
        return ",".join([*shape, *(f"{name}={_spelled(value)}" for name, value in self._settled.items())])

    @cached_property
    def values(self) -> dict[str, Any]:
        """Of every key."""
        return {name: _parsed(Config.__annotations__[name], x) for name, x in self._table.features.items()}

    @property
    def described(self) -> dict[str, Any]:
        """The shape, and whatever differs from GPT-2 of that shape."""
        return {name: _spelled(self.values[name]) for name in self._table.unusual}

    @property
    def features(self) -> dict[str, Any]:
        return {name: value for name, value in self.described.items() if name not in SHAPE}

    @cached_property
    def descriptor(self) -> str:
        """As the trainer's -e takes it. Equal models have the same one."""
        return ",".join(f"{name}={value}" for name, value in self.described.items())

    @property
    def is_gpt2(self) -> bool:
        return len(self._table.unusual) == len(SHAPE)

    @property
    def padded_vocab(self) -> int:
        return self._table.padded_vocab

    @property
    def fault(self) -> str:
        """Why no such model is possible, or nothing."""
        try:
            self.tensors()
        except Impossible as error:
            return str(error).removeprefix(f"{self}: ")
        return ""

    @property
    def is_held_to_context(self) -> bool:
        """Learned positions end there. Past it, Transformers may change a RoPE that has divisors."""
        return not self.rope or bool(self.rope_divisors)

    @property
    def channels_that_turn(self) -> int:
        """Of a head, under RoPE."""
        return self.rope_channels or self.head_size

    def is_too_long(self, seq_len: int) -> bool:
        return seq_len > self.context and self.is_held_to_context

    def require_context(self, seq_len: int | None, name: str) -> None:
        if seq_len and self.is_too_long(seq_len):
            raise UserError(f"--seq-len {seq_len}: {name} takes at most {self.context}. Lower it.")

    def require_task(self, task: str | None, name: str) -> None:
        if self.bidirectional and task not in PAIR_TASKS:
            raise UserError(
                f"{name}: is an encoder, so it learns from pairs of texts and cannot predict the next token. "
                "Give --task pair or pair-score."
            )

    def has(self, name: str, value: Any) -> bool:
        """Whether that key's value means the same as this one."""
        return bool(self.values[name] == (self._shortest(value) if name in _PATTERNS else value))

    def mixer_of(self, layer: int) -> str:
        return self.mixers[layer % len(self.mixers)]

    def mlp_of(self, layer: int) -> str:
        return self.mlps[layer % len(self.mlps)]

    def window_of(self, layer: int) -> int:
        return self.window if self.windowed[layer % len(self.windowed)] == "1" else 0

    def head_size_of(self, layer: int) -> int:
        return (self.window_of(layer) and self.window_head_size) or self.head_size

    def kv_heads_of(self, layer: int) -> int:
        return (self.window_of(layer) and self.window_kv_heads) or self.kv_heads

    def projections_of(self, layer: int) -> str:
        """Which of q, k and v a layer's attention has a matrix for."""
        if layer >= self.layers - self.shared_kv_layers:
            return "q"
        return "qk" if self.keys_are_values and not self.window_of(layer) else "qkv"

    def is_rotated(self, layer: int) -> bool:
        return bool(self.rope) and self.rotated[layer % len(self.rotated)] == "1"

    def tensors(self, vocab_rows: int | None = None) -> list[Tensor]:
        """In the order of the trainer's files. It pads the vocabulary to `vocab_rows`."""
        return [
            each._replace(shape=(vocab_rows or self.vocab, each.shape[1])) if each.kind in BY_TOKEN else each
            for each in self._table.tensors.values()
        ]

    def padded_tensors(self) -> list[Tensor]:
        """As they lie in the trainer's memory."""
        rows = self._table.padded_rows
        return [each._replace(shape=(rows[each.name], *each.shape[1:])) for each in self.tensors()]

    @cached_property
    def _table(self) -> Table:
        # It may come from any file, and is about to be an argument and to be quoted.
        text, plain = repr(self), r"[\w.:+-]{1,8000}"
        words = [*map(repr, (getattr(self, name) for name in SHAPE)), *map(_spelled, self._given.values())]
        if not all(re.fullmatch(plain, str(word), re.ASCII) for word in words):
            raise Impossible("it has a value that is neither a number nor a word.")
        return table_of(text)

    @property
    def _settled(self) -> dict[str, Any]:
        """Spells each model in only one way, so that equal ones compare equal."""
        given = {name: self._shortest(x) if name in _PATTERNS else x for name, x in self._given.items()}
        if "window" not in given or given.get("windowed") == "0":
            return {name: value for name, value in given.items() if name not in ("window", "windowed")}
        return given

    def _shortest(self, pattern: str) -> str:
        if not pattern or type(self.layers) is not int or not 0 < self.layers <= LIMITS["layers"]:
            return pattern
        whole = (pattern * self.layers)[: self.layers]
        return next(whole[:n] for n in range(1, len(whole) + 1) if whole[n:] == whole[: len(whole) - n])


def _spelled(value: object) -> object:
    return ":".join(map(str, value)) if isinstance(value, tuple) else value


def _parsed(kind: Any, text: str) -> Any:
    if kind in (int, str):
        return kind(text)
    numbers = tuple(float(str(np.float32(each))) for each in text.split(":") if each)  # as short as in fp32
    return numbers[0] if kind is float else numbers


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
    # A checkpoint's other tensors, such as a vision tower's, under their own keys. They go to its exports.
    passthrough: Mapping[str, Array] = field(default_factory=dict)

    @property
    def parameters(self) -> int:
        """A layer's scale is stored, but is no parameter: nothing trains it."""
        return sum(math.prod(each.shape) for each in self.config.tensors() if each.kind != "layerscale")

    @property
    def precision(self) -> Precision:
        return exact_precision(self.weights.values())

    @property
    def precision_of_matrices(self) -> Precision:
        """A checkpoint in bf16 may keep a few vectors in fp32."""
        return exact_precision(self.weights[each.name] for each in self.config.tensors() if each.shape[1:])


def exact_precision(arrays: Iterable[Array]) -> Precision:
    """The narrowest that holds them all."""
    return "bf16" if all(values.dtype.name == "bfloat16" for values in arrays) else "fp32"


def storage_type(precision: Precision) -> np.dtype[Any]:
    if precision == "fp32":
        return np.dtype(np.float32)
    import ml_dtypes  # here, so that fp32 files need only numpy

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def pad_rows(values: Array, rows: int) -> Array:
    return np.pad(values, [(0, rows - len(values))] + [(0, 0)] * (values.ndim - 1))


def in_pieces(values: Array) -> Iterator[Array]:
    rows = max(_PIECE * len(values) // max(values.size, 1), 1)
    return (values[first : first + rows] for first in range(0, len(values), rows))


def as_bytes(values: Array, dtype: np.dtype[Any]) -> Iterator[bytes]:
    return (piece.astype(dtype, copy=False).tobytes() for piece in in_pieces(values))


def _is_finite(values: Array) -> bool:
    if values.itemsize != 2:
        return bool(np.isfinite(values).all())
    # That is slow in 16 bits. Without its sign, a number's bits are below those of infinity and NaN.
    infinity = np.array(np.inf, values.dtype).view(np.uint16)
    return bool((values.view(np.uint16) & 0x7FFF).max(initial=0) < infinity)


def require_finite(weights: Mapping[str, Array], origin: str) -> None:
    for name in weights:
        for piece in in_pieces(weights[name]):
            if not _is_finite(piece):
                raise UserError(
                    f"{origin}: the weight {name} holds {piece[~np.isfinite(piece)][0]}. "
                    "Use an earlier model, or convert it again."
                )
