"""What llama.cpp's `bert` has of its own: where its norms lie, and WordPiece and Unigram vocabularies."""

import base64
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gguf import TokenType

from llmhip._formats.model import LazyWeights, Model, Tensor
from llmhip._gguf.unlike import Unlike
from llmhip._tokenizers.pipeline import Json, steps_of

MODULES = {
    "wtt": ("token_types.weight",),
    "ln2w": ("attn_output_norm.weight",),
    "ln2b": ("attn_output_norm.bias",),
}
_SPACE, _GOES_ON = "▁", "##"
_UNCASED = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "lowercase": True}
_METASPACE = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "always", "split": True}
# Steps that leave one space between words, and none at the end.
_COLLAPSING = (
    {"type": "WhitespaceSplit"},
    *({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": space} for space in (" ", _SPACE)),
)


def name_of_norm(tensor: Tensor, layers: int) -> str | None:
    """Unless it lies in its own layer. The norm that starts one of ours ends the one before it there."""
    if not tensor.kind.startswith(("ln1", "lnf")):
        return None
    layer, field = layers if tensor.layer is None else tensor.layer, tensor.kind[-1]
    module = f"blk.{layer - 1}.layer_output_norm" if layer else "token_embd_norm"
    return f"{module}.{'bias' if field == 'b' else 'weight'}"


def from_position_zero(model: Model) -> Model:
    """Without the rows of RoBERTa's table that no token takes."""
    first = model.config.first_position
    readers = {name: partial(model.weights.__getitem__, name) for name in model.weights}
    weights = LazyWeights({**readers, "wpe": lambda: model.weights["wpe"][first:]})
    return replace(model, config=model.config.changed(first_position=None), weights=weights)


# ---- Writing. Each gives the file's settings, which win over the usual ones.


def word_pieces(pipeline: Json, words: list[str], types: list[TokenType], closing: list[int]) -> Json:
    """llama.cpp marks the piece that starts a word, where BERT marks the others.

    It also keeps only the first letter of a Korean syllable, and splits a word of over 100 characters that
    BERT reads as [UNK]. No metadata can change that.
    """
    model, normalizer = pipeline["model"], pipeline["normalizer"] or {}
    if not normalizer.items() >= _UNCASED.items() or normalizer["strip_accents"] is False:
        raise Unlike("does not lower the case and strip accents as BERT's uncased one does")
    if pipeline["pre_tokenizer"] != {"type": "BertPreTokenizer"}:
        raise Unlike("does not split words as BERT's does")
    if not closing:
        raise Unlike("puts no separator after a text")
    prefix = model["continuing_subword_prefix"]
    spelled = [
        word
        if type_ != TokenType.NORMAL
        else word.removeprefix(prefix)
        if word.startswith(prefix)
        else _SPACE + word
        for word, type_ in zip(words, types, strict=True)
    ]
    unknown = model["vocab"][model["unk_token"]]
    return {
        "model": "bert",
        "mask_token_id": model["vocab"].get("[MASK]", unknown),  # or it assumes 103
        "tokens": spelled,
        "unknown_token_id": unknown,
        "seperator_token_id": closing[0],
    }


def unigram(pipeline: Json, words: list[str], *_: object) -> Json:
    model, steps = pipeline["model"], steps_of(pipeline["normalizer"]) + steps_of(pipeline["pre_tokenizer"])
    tables = [step["precompiled_charsmap"] for step in steps[:1] if step["type"] == "Precompiled"]
    others = [step for step in steps[len(tables) :] if step not in _COLLAPSING and step["type"] != "Strip"]
    if others != [_METASPACE] or model["byte_fallback"] or model["unk_id"] is None:
        raise Unlike("is Unigram, but not as SentencePiece has it for XLM-RoBERTa")
    scores = [float(score) for _, score in model["vocab"]]
    return {
        "model": "t5",
        "scores": (scores + [min(scores)] * len(words))[: len(words)],
        "unknown_token_id": model["unk_id"],
        "add_space_prefix": True,
        "remove_extra_whitespaces": any(step in _COLLAPSING for step in steps),
        **({"precompiled_charsmap": base64.b64decode(tables[0])} if any(tables) else {}),
    }


WRITERS: dict[str, Callable[[Json, list[str], list[TokenType], list[int]], Json]] = {
    "WordPiece": word_pieces,
    "Unigram": unigram,
}


# ---- Reading. Each gives its steps of tokenizer.json, and the file's settings as llama.cpp takes them.


def read_word_pieces(_: object, stated: Json, vocab: dict[str, int]) -> tuple[Json, Json]:
    types, unknown = stated["token_type"], stated.get("unknown_token_id", 100)
    spelled = {
        word
        if types[id_] != TokenType.NORMAL
        else word[1:]
        if word.startswith(_SPACE)
        else _GOES_ON + word: id_
        for word, id_ in vocab.items()
    }
    model = {"vocab": spelled, "unk_token": stated["tokens"][unknown], "max_input_chars_per_word": 100}
    case = {
        key: stated.get(f"normalizer.{key}", x) for key, x in (("lowercase", True), ("strip_accents", None))
    }
    pipeline = {
        "model": {"type": "WordPiece", "continuing_subword_prefix": _GOES_ON, **model},
        "normalizer": _UNCASED | case,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": _GOES_ON, "cleanup": True},
    }
    # It puts these around every text, whatever else the file says.
    return pipeline, stated | {
        "bos_token_id": stated.get("bos_token_id", stated.get("cls_token_id", 101)),
        "eos_token_id": stated.get("seperator_token_id", 102),
        "add_bos_token": True,
        "add_eos_token": True,
    }


def read_unigram(_: object, stated: Json, vocab: dict[str, int]) -> tuple[Json, Json]:
    pieces = [[word, stated["scores"][id_]] for word, id_ in vocab.items()]
    table = base64.b64encode(bytes(x % 256 for x in stated.get("precompiled_charsmap", ()))).decode()
    spaces = _METASPACE | {"prepend_scheme": "always" if stated.get("add_space_prefix") else "never"}
    splitters = [*_COLLAPSING[: bool(stated.get("remove_extra_whitespaces"))], spaces]
    pipeline = {
        "model": {"type": "Unigram", "vocab": pieces, "unk_id": stated.get("unknown_token_id", 2)},
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": table} if table else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "decoder": spaces,
    }
    return pipeline, {"eos_token_id": 1, "add_eos_token": True} | stated


READERS = {"bert": read_word_pieces, "t5": read_unigram}
