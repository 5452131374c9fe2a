"""A GGUF file's vocabulary and chat template, as the files that Transformers would have for them."""

import json
import re

from gguf import TokenType

from llmhip._base.errors import UserError
from llmhip._formats.tokenizer import Tokenizer
from llmhip._gguf import bert
from llmhip._gguf.container import USE_THE_ORIGINAL, Container
from llmhip._gguf.embedder import read_embedder
from llmhip._gguf.tokenizer import KEPT_BY_PHI3, SPACE_FIRST, SPACES_SPELLED, SPLITTERS
from llmhip._tokenizers.embedders import marked
from llmhip._tokenizers.hf_tokenizer import tokenizer_from_files
from llmhip._tokenizers.pipeline import GPT2, Json, steps_of
from llmhip._tokenizers.tokenizer_files import GENERATION, SETTINGS, TEMPLATE

# Other names under which llama.cpp splits text in one of the ways that we export.
_SYNONYMS = {
    "gpt-2": "phi-2 mpt olmo jais",
    "smollm": "refact starcoder command-r codeshell exaone minerva-7b",
    "qwen2": "deepseek-r1-qwen stablelm2 megrez",
    "llama-bpe": "llama3 llama-v3 falcon3",
    "smaug-bpe": "dbrx",
    "gpt-4o": "llama4",
}
_SPLITTERS = {
    name: (usual, *splitter)
    for splitter, usual in SPLITTERS.items()
    for name in (usual, *_SYNONYMS.get(usual, "").split())
}
_ADDS_START_TOKEN = ("llama-bpe", "tekken")  # unless the file says otherwise
_NFC = {"type": "NFC"}
_IN_NFC = ("qwen2", "qwen35")  # as the models were trained, though llama.cpp leaves that out
# llama.cpp stops at these by their names, so a file need not list them.
_TURN_ENDS = (
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>", "<|tool_response>",
)  # fmt: skip
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_GEMMA4S_VISIBLE = re.compile(r'<\|[\w"]+\|?>|<\w+\|>')  # special tokens that llama.cpp must not hide
# The keys under tokenizer.ggml that are read here, or that do not change how a text is split.
_KNOWN = re.compile(
    r"model|pre|tokens|token_type(_count)?|scores|merges|\w+_token_id|add_(bos|eos|sep)_token|add_space_prefix"
    r"|remove_extra_whitespaces|precompiled_charsmap|clean_spaces|normalizer\.(nfc|lowercase|strip_accents)"
)
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def read_tokenizer(container: Container) -> Tokenizer | None:
    stated = container.under("tokenizer.ggml.")
    if stated.get("model", "none") in ("none", "no_vocab"):
        return None
    try:
        tokenizer = tokenizer_from_files(_files_of(container, stated))
    except UserError:
        raise
    except Exception as error:  # the tokenizers library raises no narrower kind
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise UserError(
            f"{container.path}: its tokenizer cannot be used: {reason}. {USE_THE_ORIGINAL}"
        ) from error
    return marked(tokenizer, read_embedder(container))


def unused_by_tokenizer(container: Container) -> list[str]:
    stated = container.under("tokenizer.ggml.")
    if stated.get("metaspace.prepend_scheme") != "first":  # add_space_prefix tells the others
        stated.pop("metaspace.prepend_scheme", None)
    return [f"tokenizer.ggml.{key}" for key, x in stated.items() if x and not _KNOWN.fullmatch(key)]


def _files_of(container: Container, stated: Json) -> dict[str, bytes]:
    words: list[str] = stated["tokens"]
    types = stated.get("token_type") or [TokenType.NORMAL] * len(words)
    used = max(id_ for id_, type_ in enumerate(types) if type_ != TokenType.UNUSED) + 1
    vocab = {word: id_ for id_, word in enumerate(words[:used])}
    if stated["model"] not in _MODELS:
        raise UserError(
            f"{container.path}: its tokenizer is of the kind {stated['model'][:40]!r}, which llmhip cannot "
            f"read from a GGUF file. {USE_THE_ORIGINAL}"
        )
    pipeline, stated = _MODELS[stated["model"]](container, stated, vocab)
    if stated.get("normalizer.nfc"):
        steps = [_NFC, *steps_of(pipeline["normalizer"])]
        pipeline["normalizer"] = {"type": "Sequence", "normalizers": steps} if steps[1:] else _NFC
    ids = {
        name: id_
        for name in (*_NAMED, "eot", "eom")
        if (id_ := stated.get(f"{name}_token_id")) is not None and 0 <= id_ < used
    }
    before, after = [[ids[name]] if stated.get(f"add_{name}_token") else [] for name in ("bos", "eos")]
    pipeline["added_tokens"] = _added_tokens(container, vocab, types)
    pipeline["post_processor"] = _between(before, after, words)

    templates = _templates(container)
    stops = [ids[name] for name in ("eos", "eot", "eom") if name in ids]
    stops += [vocab[x] for x in _TURN_ENDS if x in vocab and x.encode() in templates.get(TEMPLATE, b"")]
    named = {key: words[ids[name]] for name, key in _NAMED.items() if name in ids}
    files = {
        "tokenizer.json": {"version": "1.0", **pipeline},
        SETTINGS: {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            **named,
        },
        GENERATION: {"bos_token_id": ids.get("bos"), "eos_token_id": list(dict.fromkeys(stops))},
    }
    return {name: json.dumps(x, ensure_ascii=False).encode() for name, x in files.items()} | templates


def _templates(container: Container) -> dict[str, bytes]:
    others = container.under("tokenizer.chat_template.")
    files = {f"additional_chat_templates/{x}.jinja": others[x] for x in others if re.fullmatch(r"\w+", x)}
    files[TEMPLATE] = container.settings.get("tokenizer.chat_template")
    return {name: source.encode() for name, source in files.items() if source}


def _added_tokens(container: Container, vocab: dict[str, int], types: list[int]) -> list[Json]:
    """Those that are looked for in a text before it is split."""
    is_phi3 = re.search("phi-?3", str(container.settings.get("general.name")), re.IGNORECASE)
    is_gemma4 = container.settings["general.architecture"] == "gemma4"
    return [
        {
            **{"id": id_, "content": word, "single_word": False, "lstrip": False, "normalized": False},
            "rstrip": bool(is_phi3) and word not in KEPT_BY_PHI3,
            "special": types[id_] in _SPECIAL or bool(is_gemma4 and _GEMMA4S_VISIBLE.fullmatch(word)),
        }
        for word, id_ in vocab.items()
        if word and types[id_] in (*_SPECIAL, TokenType.USER_DEFINED)
    ]


def _between(before: list[int], after: list[int], words: list[str]) -> Json | None:
    """The step that puts those tokens around a text."""

    def around(text: str) -> list[Json]:
        ends = ([{"SpecialToken": {"id": words[x], "type_id": 0}} for x in ids] for ids in (before, after))
        return [*next(ends), {"Sequence": {"id": text, "type_id": 0}}, *next(ends)]

    tokens = {words[x]: {"id": words[x], "ids": [x], "tokens": [words[x]]} for x in before + after}
    step = {"single": around("A"), "pair": around("A") + around("B"), "special_tokens": tokens}
    return {"type": "TemplateProcessing", **step} if tokens else None


# ---- Each kind gives its steps of tokenizer.json, and the file's settings as llama.cpp takes them.


def _byte_level(container: Container, stated: Json, vocab: dict[str, int]) -> tuple[Json, Json]:
    if stated.get("pre") not in _SPLITTERS:
        how = (
            f"as {stated['pre'][:40]!r}, which llmhip does not know"
            if stated.get("pre")
            else "in a way that it does not name"
        )
        raise UserError(f"{container.path}: splits text {how} (tokenizer.ggml.pre). {USE_THE_ORIGINAL}")
    usual, patterns, skips_merges = _SPLITTERS[stated["pre"]]
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in patterns
        if pattern != GPT2  # which is ByteLevel's own
    ]
    last = _BYTE_LEVEL | {"use_regex": GPT2 in patterns}
    return {
        "model": {
            "type": "BPE",
            "vocab": vocab,
            "merges": _merges(stated, vocab),
            "ignore_merges": skips_merges,
        },
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, last]} if splits else last,
        "decoder": _BYTE_LEVEL,
    }, {"add_bos_token": usual in _ADDS_START_TOKEN, "normalizer.nfc": usual in _IN_NFC} | stated


def _merges(stated: Json, vocab: dict[str, int]) -> list[tuple[str, str]]:
    """But for those that could make no token."""
    pairs = ((merge[:cut], merge[cut + 1 :]) for merge in stated["merges"] if (cut := merge.find(" ", 1)) > 0)
    return [
        (left, right) for left, right in pairs if left in vocab and right in vocab and left + right in vocab
    ]


def _with_byte_fallback(vocab: dict[str, int], merges: list[tuple[str, str]], has_prefix: bool) -> Json:
    spaces = {"type": "Replace", "pattern": {"String": SPACES_SPELLED["content"]}, "content": " "}
    decoders = [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if has_prefix else []
    prefixed = {"type": "Sequence", "normalizers": [SPACE_FIRST, SPACES_SPELLED]}
    return {
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True},
        "normalizer": prefixed if has_prefix else SPACES_SPELLED,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _sentencepiece(_: Container, stated: Json, vocab: dict[str, int]) -> tuple[Json, Json]:
    """Any neighbours that make a token are merged, the one with the highest score first."""
    scores, types = stated["scores"], stated["token_type"]
    made = sorted((x for x in vocab if types[vocab[x]] == TokenType.NORMAL), key=lambda x: -scores[vocab[x]])
    merges = [(x[:i], x[i:]) for x in made for i in range(1, len(x)) if x[:i] in vocab and x[i:] in vocab]
    defaults = {"add_bos_token": True, "bos_token_id": 1, "eos_token_id": 2}
    return _with_byte_fallback(vocab, merges, stated.get("add_space_prefix", True)), defaults | stated


def _gemma4(_: Container, stated: Json, vocab: dict[str, int]) -> tuple[Json, Json]:
    """It always gets its start token, though early files say that it does not."""
    pipeline = _with_byte_fallback(vocab, _merges(stated, vocab), has_prefix=False)
    return pipeline, stated | {"add_bos_token": True}


_MODELS = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4, **bert.READERS}
