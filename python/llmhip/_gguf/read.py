"""A GGUF file as a model to run, train or convert."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gguf import GGML_QUANT_SIZES

from llmhip._formats.model import Model, Precision
from llmhip._formats.tokenizer import Tokenizer
from llmhip._gguf.container import Container, read_container
from llmhip._gguf.read_config import read_config
from llmhip._gguf.read_tokenizer import read_tokenizer, unused_by_tokenizer
from llmhip._gguf.read_weights import precision_of, read_weights
from llmhip._tokenizers.hf_tokenizer import token_ids_for_config


@dataclass(frozen=True)
class _Decoded(Model):
    """It knows its precision without decoding every tensor."""

    decoded_to: Precision = "fp32"

    @property
    def precision_of_matrices(self) -> Precision:
        return self.decoded_to


class Read(NamedTuple):
    model: Model
    tokenizer: Tokenizer | None
    unused: str  # a caveat for any command
    rounding: str  # one for those that train or convert the model


def read_gguf(path: Path) -> Read:
    return read_contents(read_container(path))


def read_contents(container: Container) -> Read:
    """A weight that is not finite is refused when its tensor is read."""
    architecture, config, origin, unused = read_config(container)
    weights, tokenizer = read_weights(container, config, architecture), read_tokenizer(container)
    if origin and tokenizer:
        ids = token_ids_for_config(tokenizer)
        origin |= {key: ids[key] for key in ("bos_token_id", "eos_token_id")}
    unused += unused_by_tokenizer(container)
    return Read(
        _Decoded(config, weights, origin, decoded_to=precision_of(container)),
        tokenizer,
        f"These settings of {container.path} are not used: {', '.join(unused)[:300]!r}." if unused else "",
        _rounding_of(container),
    )


def _rounding_of(container: Container) -> str:
    types = sorted({x.type.name for x in container.tensors.values() if GGML_QUANT_SIZES[x.type][0] > 1})
    if not types:
        return ""
    return (
        f"{container.path} is quantized ({', '.join(types)}), so the weights carry that rounding. "
        "For the best results, start from the original model."
    )
