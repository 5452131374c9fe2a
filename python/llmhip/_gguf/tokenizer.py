"""A tokenizer as llama.cpp takes it. That has no pipeline, only a few ways to split text, known by name."""

import json
import re
from typing import NamedTuple

from gguf import TokenType
from tokenizers.pre_tokenizers import ByteLevel

from llmhip._base.errors import UserError
from llmhip._base.files import writing_temporary_files
from llmhip._base.scratch import temporary_folder
from llmhip._formats.model import Config
from llmhip._formats.tokenizer import Tokenizer
from llmhip._gguf import bert
from llmhip._gguf.architectures import Architecture
from llmhip._gguf.unlike import Unlike
from llmhip._tokenizers.embedders import embedder_of
from llmhip._tokenizers.hf_tokenizer import named_tokenizer, write_hf_tokenizer
from llmhip._tokenizers.pipeline import (
    DIGIT,
    GPT2,
    GPT4O,
    LLAMA3,
    QWEN2,
    QWEN35,
    TEKKEN,
    Json,
    pattern_of,
    steps_of,
)
from llmhip._tokenizers.tokenizer_files import TokenizerFiles

# By the patterns that split text in turn, and whether a word that is a token skips the merges.
SPLITTERS = {
    ((GPT2,), False): "gpt-2",
    ((DIGIT, GPT2), False): "smollm",
    ((QWEN2,), False): "qwen2",
    ((QWEN35,), False): "qwen35",
    ((LLAMA3,), True): "llama-bpe",
    ((LLAMA3,), False): "smaug-bpe",
    ((TEKKEN,), True): "tekken",
    ((GPT4O,), False): "gpt-4o",
}
# For a model with this in its name, llama.cpp drops the spaces after every added token but these.
_PHI3, KEPT_BY_PHI3 = "phi3", {"<unk>", "<s>", "<|endoftext|>"}
_SPACE = "▁"
SPACES_SPELLED = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
SPACE_FIRST = {"type": "Prepend", "prepend": _SPACE}


class Vocabulary(NamedTuple):
    settings: Json  # by their keys under tokenizer.ggml
    caveats: list[str]
    opening: str  # what llama.cpp puts before any prompt
    stops: list[str]
    model_name: str  # that llama.cpp must see, if any


class Chats(NamedTuple):
    """What the chat template writes."""

    example: str
    ends: list[int]  # of replies
    inside_replies: set[int]  # the tokens that mark reasoning and tool calls


def vocabulary_for(
    tokenizer: Tokenizer, config: Config, architecture: Architecture, origin: str, chats: Chats | None
) -> Vocabulary:
    """Where a chat and a bare prompt conflict, the chat wins."""
    if not tokenizer.fits(config.vocab):
        raise UserError(
            f"{origin}: its tokenizer has {len(tokenizer.pieces):,} tokens, and the model only "
            f"{config.vocab:,}. Check that they belong together."
        )
    read = TokenizerFiles(tokenizer.files or _files_from_table(tokenizer, config))
    pipeline, embedder = json.loads(read.backend.to_str()), embedder_of(tokenizer)
    closing = read.closing if embedder else []  # which a prompt must not have
    start, chat = read.added_opening if embedder else read.opening, chats.example if chats else None
    opening = read.opening_text if start else ""
    lacks_opening = chat is not None and not chat.startswith(opening)
    takes_own_model = architecture.has_own_chats and opening and not lacks_opening  # as it always adds that
    caveats: list[str] = []
    try:
        if not (of_encoder := bert.WRITERS.get(pipeline["model"]["type"]) if embedder else None):
            _require_plain_bpe(pipeline, read)
        if closing not in ([], [tokenizer.end_of_text]):
            raise Unlike("puts other tokens than its end-of-text token after a text")
        words, types = _tokens(pipeline, config.vocab)
        if of_encoder:
            settings = of_encoder(pipeline, words, types, closing)
        elif any(step["type"] == "ByteLevel" for step in steps_of(pipeline["pre_tokenizer"])):
            settings, caveats = _byte_level(pipeline)
        elif takes_own_model and _merges_by_line(pipeline, read):
            settings, caveats = {"model": architecture.name, "merges": _merges(pipeline)}, []
        else:
            settings, caveats = _sentencepiece(pipeline, read, words, types, chat)
        model_name, unstripped = _stripping(pipeline["added_tokens"], words, chat)
        caveats += unstripped
    except Unlike as unlike:
        raise UserError(
            f"{origin}: llama.cpp would tokenize text differently from its tokenizer, which {unlike}. "
            "Convert it to a Hugging Face folder."
        ) from None

    if lacks_opening:
        caveats.append(f"Its chats do not start with {opening}, so a bare prompt must be given one.")
        opening = ""
    starts = [*start, read.named_id("bos_token"), tokenizer.end_of_text]
    stops = dict.fromkeys([tokenizer.end_of_text, *(chats.ends if chats else ()), *read.stop_ids])
    stop_ids = [id_ for id_ in stops if id_ < config.vocab]
    if unheeded := [words[id_] for id_ in stop_ids[3:]]:
        caveats.append(f"llama.cpp takes three stop tokens, so it may run past {', '.join(unheeded)}.")
    if chats and architecture.has_own_chats:  # whose parser reads a reply's text, which has no control tokens
        shown = chats.inside_replies - {*stops}
        types = [TokenType.USER_DEFINED if id_ in shown else type_ for id_, type_ in enumerate(types)]
    usual = {
        **({"token_type_count": config.token_types} if config.token_types else {}),
        **{"tokens": words, "token_type": [int(type_) for type_ in types]},
        "bos_token_id": next(id_ for id_ in starts if id_ is not None and id_ < config.vocab),
        "eot_token_id": tokenizer.end_of_text,  # without one, llama.cpp picks a token by its name
        **dict(zip(["eos_token_id", "eot_token_id", "eom_token_id"], stop_ids, strict=False)),
        **{"add_bos_token": bool(opening), "add_eos_token": bool(closing)},
    }
    return Vocabulary(usual | settings, caveats, opening, [words[id_] for id_ in stop_ids], model_name)


def _files_from_table(tokenizer: Tokenizer, config: Config) -> dict[str, bytes]:
    with temporary_folder() as folder, writing_temporary_files():
        write_hf_tokenizer(folder, tokenizer, config)
        return named_tokenizer(str(folder)).files


def _require_plain_bpe(pipeline: Json, read: TokenizerFiles) -> None:
    model = pipeline["model"]
    if model["type"] != "BPE":
        raise Unlike(f"is {model['type']}, not BPE")
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model[key]:
            raise Unlike(f"sets {key}")
    if len(read.opening) > 1:
        raise Unlike(f"puts {len(read.opening)} tokens before a text")
    is_prefixed = SPACE_FIRST in steps_of(pipeline["normalizer"])  # and so is a normalized token
    for token in pipeline["added_tokens"]:
        for flag in ("single_word", *["normalized"] * is_prefixed):
            if token[flag]:
                raise Unlike(f"sets {flag} for {token['content']!r}")


def _stripping(added: list[Json], words: list[str], chat: str | None) -> tuple[str, list[str]]:
    """For tokens that swallow the spaces beside them: the name that the model needs, and caveats."""
    before, after = ([token["content"] for token in added if token[flag]] for flag in ("lstrip", "rstrip"))
    is_phi3 = set(after) == {token["content"] for token in added} - KEPT_BY_PHI3
    is_phi3 = is_phi3 and {"</s>", *KEPT_BY_PHI3} <= set(words)
    unheeded = {rf"\s{re.escape(word)}": ("lstrip", word) for word in before}
    unheeded |= {} if is_phi3 else {rf"{re.escape(word)}\s": ("rstrip", word) for word in after}
    for pattern, (flag, word) in unheeded.items():
        if chat and re.search(pattern, chat):
            raise Unlike(f"sets {flag} for {word!r}, and so drops spaces from its chat template")
    caveats = [
        f"llama.cpp keeps the spaces beside special tokens such as {word}, which the tokenizer drops. "
        "Trim each message."
        for _, word in list(unheeded.values())[-1:]
    ]
    return _PHI3 if is_phi3 else "", caveats


def _tokens(pipeline: Json, rows: int) -> tuple[list[str], list[TokenType]]:
    """One for each row of the model, and no two alike."""
    has_bytes = pipeline["model"].get("byte_fallback")
    vocab = pipeline["model"]["vocab"]  # Unigram's is a list, with scores
    ids = vocab.items() if isinstance(vocab, dict) else ((word, id_) for id_, (word, _) in enumerate(vocab))
    known = {id_: (word, TokenType.NORMAL) for word, id_ in ids}
    for token in pipeline["added_tokens"]:
        word = token["content"]
        # Gemma lists its runs of spaces here too. Merges make them, and they must decode as spaces.
        if token["special"] or word.strip(_SPACE) or token["id"] not in known:
            known[token["id"]] = word, TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    for id_, (word, _) in known.items():
        if has_bytes and re.fullmatch("<0x[0-9A-F]{2}>", word):
            known[id_] = word, TokenType.BYTE
    tokens = [known.get(id_) or (f"[unused row {id_}]", TokenType.UNUSED) for id_ in range(rows)]
    return [word for word, _ in tokens], [type_ for _, type_ in tokens]


def _byte_level(pipeline: Json) -> tuple[Json, list[str]]:
    model, caveats = pipeline["model"], []
    for step in steps_of(pipeline["normalizer"]):
        if step["type"] != "NFC":
            raise Unlike(f"has the normalizer {step['type']}")
        caveats.append("llama.cpp does not join a letter and a separate accent (NFC), as the tokenizer does.")
    if model["unk_token"] and not model["vocab"].keys() >= set(ByteLevel.alphabet()):
        raise Unlike(f"turns some bytes into {model['unk_token']!r}")
    patterns = tuple(filter(None, map(_pattern_of, steps_of(pipeline["pre_tokenizer"]))))
    name = SPLITTERS.get((patterns, model["ignore_merges"]))
    if name is None:
        splits = " and then ".join(patterns) or "nothing"
        raise Unlike(f"splits at {splits}, with ignore_merges {str(model['ignore_merges']).lower()}")
    if name in ("tekken", "gpt-4o"):
        caveats.append("llama.cpp recognises only ASCII capitals, so it may split other words differently.")
    return {"model": "gpt2", "pre": name, "merges": _merges(pipeline)}, caveats


def _merges(pipeline: Json) -> list[str]:
    # The list may not be empty. This pair can never meet, as nothing makes its halves.
    return [f"{left} {right}" for left, right in pipeline["model"]["merges"]] or ["no merges"]


def _pattern_of(step: Json) -> str:
    if (pattern := pattern_of(step)) is not None:
        return pattern
    is_prefixed = step["type"] == "ByteLevel"
    raise Unlike("sets add_prefix_space" if is_prefixed else f"has the pre-tokenizer {json.dumps(step)}")


def _merges_by_line(pipeline: Json, read: TokenizerFiles) -> bool:
    """Whether it gives the same tokens if each line, and each run of line ends, is merged alone.

    llama.cpp's model for Gemma 4 does that, but takes a run whole if that is a token.
    """
    model = pipeline["model"]
    if _prefix_scheme(pipeline) != "never" or model["ignore_merges"] or not _has_every_byte(model):
        return False
    with_line_ends = (word for word in model["vocab"] if "\n" in word)
    return all(
        not word.strip("\n") and len(read.backend.model.tokenize(word)) == 1 for word in with_line_ends
    )


def _has_every_byte(model: Json) -> bool:
    spelled = ({f"<0x{byte:02X}>", chr(byte) * (byte < 128)} & model["vocab"].keys() for byte in range(256))
    return bool(model["byte_fallback"]) and all(spelled)


def _sentencepiece(
    pipeline: Json, read: TokenizerFiles, words: list[str], types: list[TokenType], chat: str | None
) -> tuple[Json, list[str]]:
    """llama.cpp joins any neighbours that make a token, the one with the highest score first."""
    model, scheme = pipeline["model"], _prefix_scheme(pipeline)
    if not _has_every_byte(model):
        raise Unlike("is not byte-level and has no byte_fallback for every byte")
    if model["ignore_merges"]:
        raise Unlike("sets ignore_merges")
    tokenize = read.backend.model.tokenize
    for word in (word for word, type_ in zip(words, types, strict=True) if type_ == TokenType.NORMAL):
        if len(parts := [part.value for part in tokenize(word)]) == 2 and "".join(parts) == word:
            raise Unlike(f"has the token {word!r} but no merge of {parts[0]!r} and {parts[1]!r}")
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
    scores = [-float(ranks.get(word, len(model["merges"]))) for word in words]

    # llama.cpp puts a space at the start and after every special token, or nowhere.
    has_prefix, caveats = scheme != "never", []
    if scheme == "first" and chat and chat.startswith(tuple(t["content"] for t in pipeline["added_tokens"])):
        has_prefix = False
        caveats.append("So that chats get the tokenizer's own tokens, a bare prompt must start with a space.")
    elif scheme in ("first", "always"):
        where = "before a leading space" + " and after a special token" * (scheme == "first")
        caveats.append(f"Unlike the tokenizer, llama.cpp adds a space {where}.")
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": has_prefix}, caveats


def _prefix_scheme(pipeline: Json) -> str:
    """Where a space is put before text: as Metaspace names it, or `everywhere`."""
    normalizers, splitters = steps_of(pipeline["normalizer"]), steps_of(pipeline["pre_tokenizer"])
    match splitters:
        case [{"type": "Metaspace", "replacement": "▁", "split": False} as step] if not normalizers:
            return str(step["prepend_scheme"])
        case [] | [{"type": "Split", "pattern": {"String": " "}, "invert": False}]:  # no space is left
            if normalizers == [SPACES_SPELLED]:
                return "never"
            if normalizers == [SPACE_FIRST, SPACES_SPELLED]:
                return "everywhere"
    raise Unlike(f"has the steps {json.dumps([*normalizers, *splitters], ensure_ascii=False)[:300]}")
