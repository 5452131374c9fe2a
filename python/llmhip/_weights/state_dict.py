"""A model from and to its tensors under their PyTorch names."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np

from llmhip._base.errors import UserError
from llmhip._formats.model import Array, LazyWeights, Model, Tensor, in_pieces
from llmhip._formats.safetensors_file import Stored
from llmhip._weights.expert_layouts import fused, read_rows
from llmhip._weights.names import HEAD, Names, Part, unwrapped

_DERIVED = re.compile(
    r"h\.\d+\.attn\.(masked_)?bias|(.*\.)?rotary_emb\.inv_freq|embeddings\.(position|token_type)_ids"
)
_OLDER_KEYS = {  # mamba_ssm's, and the first BERTs'
    r"^embedding\.weight$": "embeddings.weight",
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
}
FLOATS = ("float16", "bfloat16", "float32", "float64")
_RowReader = Callable[[Array | slice], Array]


class Assembled(LazyWeights):
    """Each tensor is its parts, one under the other. A part is its rows of the tensor, and their reader."""

    def __init__(self, parts: dict[str, list[tuple[slice, _RowReader]]]) -> None:
        super().__init__({name: partial(_stacked, [read for _, read in own]) for name, own in parts.items()})
        self._parts = parts

    def rows(self, name: str, rows: Array) -> Array:
        """Reads no others."""
        return np.concatenate(
            [
                read(np.array([row - held.start]))
                for row in rows
                for held, read in self._parts[name]
                if held.start <= row < held.stop
            ]
        )


def assemble_model(
    source: str, names: Names, state: dict[str, Stored], *, flipped: bool, has_biases: bool = True
) -> Model:
    """Uses every tensor in `state`, or refuses the model. `flipped` blocks hold matrices as (in, out)."""
    config, stored = names.config, _of_the_text_model(names, state)
    if config.experts:
        stored = fused(source, stored, config.experts)
    if HEAD in stored and config.tied:  # a saver may keep either name of a tied pair
        stored.setdefault(_embedding_key(names), stored[HEAD])

    def reader(tensor: Tensor, part: Part) -> _RowReader:
        found, is_flipped = stored.get(part.key), flipped and tensor.layer is not None
        if found is None and part.key.endswith(".bias") and not has_biases:
            return np.zeros(part.shape, np.float32).__getitem__
        if found and found.type not in FLOATS:
            raise UserError(f"{source}: {part.key} is quantized, as {found.type}. Choose the original model.")
        if found is None or found.shape != (part.shape[::-1] if is_flipped else part.shape):
            raise UserError(
                f"{source}: {part.key} is missing, or its shape does not fit {config.descriptor}. "
                "Check that the weights and the config belong together."
            )
        if is_flipped:
            return lambda rows: found.read().T[rows]
        if part.columns:
            return lambda rows: found.read()[rows, part.columns]
        return lambda rows: read_rows(
            found, rows if part.order is None else part.order[rows], tensor.shape[1:]
        )

    parts = {
        tensor.name: [(share.rows, reader(tensor, share.part)) for share in names.shares_of(tensor)]
        for tensor in config.tensors()
    }
    for key in stored:
        if (
            key not in names.by_key
            and not _DERIVED.fullmatch(key)
            and (key != HEAD or has_own_head(names, state))
        ):
            raise UserError(
                f"{source}: has the tensor {key!r}, which {config.descriptor} does not use. "
                "Choose a plain language model, and check that the weights and the config belong together."
            )
    others = {key: tensor for key, tensor in state.items() if names.passes_through(key)}
    for key, tensor in others.items():
        if not tensor.is_readable:
            raise UserError(
                f"{source}: {key[:80]!r} is quantized, as {tensor.type}. Choose the original model."
            )
    return Model(config, Assembled(parts), None, LazyWeights({key: x.read for key, x in others.items()}))


def has_own_head(names: Names, state: dict[str, Stored]) -> bool:
    """Whether there is one that differs from the embedding."""
    stored = _of_the_text_model(names, state)
    head, embedding = stored.get(HEAD), stored.get(_embedding_key(names))
    if not head or not embedding:
        return False
    if head.shape != embedding.shape or not head.shape or not {head.type, embedding.type} <= set(FLOATS):
        return True
    return not all(map(np.array_equal, in_pieces(head.read()), in_pieces(embedding.read())))


def take_apart(model: Model, names: Names, type_: str) -> dict[str, Stored]:
    """As Transformers holds it."""

    def read(key: str, is_flipped: bool) -> Array:
        values: Array = names.theirs(key, model.weights, np.concatenate)
        return values.T if is_flipped else values

    state = {}
    for key, (share, *_) in names.by_key.items():
        is_flipped = model.config.is_gpt2 and share.tensor.layer is not None
        shape = share.part.shape[:: -1 if is_flipped else 1]
        state[names.in_file(key)] = Stored(shape, type_, partial(read, key, is_flipped))
    return state


def _of_the_text_model(names: Names, state: dict[str, Stored]) -> dict[str, Stored]:
    own = {unwrapped(key): tensor for key, tensor in state.items() if not names.passes_through(key)}
    for older, newer in _OLDER_KEYS.items():
        own = {re.sub(older, newer, key): tensor for key, tensor in own.items()}
    return own


def _embedding_key(names: Names) -> str:
    return names.shares_of(names.config.tensors()[0])[0].part.key


def _stacked(parts: list[_RowReader]) -> Array:
    whole = [read(slice(None)) for read in parts]
    return np.concatenate(whole) if whole[1:] else whole[0]
