"""An embedder's settings in a GGUF file. llama.cpp reads only the pooling; a program can look up the rest."""

from typing import Any

from llmhip._base.errors import UserError
from llmhip._gguf.container import Container
from llmhip._tokenizers.embedders import Embedder

_POOLINGS = {"mean": 1, "first": 2, "last": 3}
_PREFIX = "sentence_transformers."
_KEYS = {
    "default_prompt_name": "default_prompt_name",
    "similarity": "similarity_fn_name",
    "max_length": "max_seq_length",
    "normalizes": "normalize",
    "task": "llmhip_task",
    "spells_markers": "split_special_tokens",
}


def embedder_settings(embedder: Embedder, architecture: str) -> dict[str, Any]:
    named: dict[str, Any] = {f"prompts.{name}": embedder.prompt(name) for name in embedder.used_prompts}
    named |= {key: value for field, key in _KEYS.items() if (value := getattr(embedder, field))}
    return {f"{architecture}.pooling_type": _POOLINGS[embedder.pooling]} | {
        _PREFIX + key: x for key, x in named.items()
    }


def read_embedder(container: Container) -> Embedder | None:
    key = f"{container.settings['general.architecture']}.pooling_type"
    if not (pooling := container.settings.get(key)):
        return None
    if not (names := [name for name, number in _POOLINGS.items() if number == pooling]):
        raise UserError(
            f"{container.path}: sets {key} to {repr(pooling)[:20]}, as a reranker does, but llmhip "
            "pools only by the mean, the first token or the last. Run it in llama.cpp."
        )
    stated = container.under(_PREFIX)
    fields = {field: stated[key] for field, key in _KEYS.items() if key in stated}
    # Of another's file, as llama.cpp normalizes by default.
    fields.setdefault("normalizes", not stated)
    return Embedder(**fields, pooling=names[0], prompts=container.under(f"{_PREFIX}prompts.") or None)
