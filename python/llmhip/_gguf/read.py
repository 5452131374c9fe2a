"""A GGUF file as a model to run, train or convert."""

from dataclasses import dataclass
from pathlib import Path

from gguf import GGML_QUANT_SIZES

from llmhip._formats.model import Model, Precision
from llmhip._formats.tokenizer import Tokenizer
from llmhip._gguf.container import Container, read_container
from llmhip._gguf.read_config import read_config
from llmhip._gguf.read_tokenizer import read_tokenizer
from llmhip._gguf.read_weights import precision_of, read_weights
from llmhip._tokenizers.hf_tokenizer import token_ids_for_config


@dataclass(frozen=True)
class _Decoded(Model):
    """It knows its precision without decoding every tensor."""

    decoded_to: Precision = "fp32"

    @property
    def precision_of_matrices(self) -> Precision:
        return self.decoded_to


def read_gguf(path: Path) -> tuple[Model, Tokenizer | None, str]:
    """With caveats for the user. A weight that is not finite is refused when its tensor is read."""
    container = read_container(path)
    architecture, config, origin, unused = read_config(container)
    weights, tokenizer = read_weights(container, config, architecture), read_tokenizer(container)
    if origin and tokenizer:
        ids = token_ids_for_config(tokenizer)
        origin |= {key: ids[key] for key in ("bos_token_id", "eos_token_id")}
    caveats = [f"These settings of {path} are not used: {', '.join(unused)[:300]!r}."] if unused else []
    if quantized := _quantized_types(container):
        caveats.append(
            f"{path} is quantized ({', '.join(quantized)}), so the weights carry that rounding. "
            "For the best results, start from the original model."
        )
    return (
        _Decoded(config, weights, origin, decoded_to=precision_of(container)),
        tokenizer,
        "\n".join(caveats),
    )


def _quantized_types(container: Container) -> list[str]:
    return sorted({x.type.name for x in container.tensors.values() if GGML_QUANT_SIZES[x.type][0] > 1})
