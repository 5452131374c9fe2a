"""Reads a tokenizer from a Hugging Face folder, and writes it to one."""

import json
import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel

from llmhip._base.errors import UserError
from llmhip._base.hub import GPT2, NotSupplied, fetch_folder, pinned, read_json, write_json
from llmhip._formats.model import LIMITS, Config
from llmhip._formats.tokenizer import END_OF_TEXT, LONGEST_PIECE, Tokenizer, byte_tokenizer
from llmhip._tokenizers.embedder_folder import read_embedder_files, write_embedder_files
from llmhip._tokenizers.embedders import EMBEDDER
from llmhip._tokenizers.tokenizer_files import (
    GENERATION,
    ID_KEYS,
    MODEL_IDS,
    PATTERNS,
    PLAIN_MODELS,
    SETTINGS,
    VOCABULARIES,
    TokenizerFiles,
)

# Byte-level files spell each byte as a visible character: itself if it is one, else the next from U+0100 on.
_INVISIBLE = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
_TO_VISIBLE = {byte: 256 + i for i, byte in enumerate(_INVISIBLE)}
_FROM_VISIBLE = [*range(256), *_INVISIBLE]
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")

# Settings that tell how the files were saved, or that an export works out anew.
_INCIDENTAL = {
    "added_tokens_decoder", "backend", "clean_up_tokenization_spaces", "errors", "is_local",
    "local_files_only", "model_max_length", "name_or_path", "tokenizer_class", "transformers_version",
    "use_cache", "model_type", "_from_model_config",
}  # fmt: skip


def named_tokenizer(name: str) -> Tokenizer:
    """`gpt2`, `bytes`, a model folder or a hub name."""
    if name == "bytes":
        return byte_tokenizer()
    try:
        tokenizer = read_hf_tokenizer(pinned(GPT2 if name == "gpt2" else name))
    except NotSupplied as error:
        raise UserError(f"the tokenizer {error} `--tokenizer bytes` needs no download.") from error
    if tokenizer is None:
        raise UserError(
            f"{name}: holds neither vocab.json with merges.txt nor tokenizer.json. "
            "Give --tokenizer gpt2, bytes or a folder with those files."
        )
    return tokenizer


def _files_in(folder: Path) -> dict[str, bytes]:
    paths = [path for pattern in PATTERNS for path in folder.glob(pattern)]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def read_hf_tokenizer(source: str) -> Tokenizer | None:
    folder = fetch_folder(source, MODEL_IDS, *PATTERNS)
    files = _files_in(folder)
    if not files.keys() & VOCABULARIES:
        return None
    config = {}
    if (folder / MODEL_IDS).exists():
        config = _with_text_models_keys(read_json(folder / MODEL_IDS))
        keys = [*ID_KEYS, "model_type"] if config.get("model_type") in PLAIN_MODELS else ID_KEYS
        files[MODEL_IDS] = json.dumps({key: config[key] for key in keys if key in config}).encode()
    try:
        context = config.get("max_position_embeddings", config.get("n_positions"))
        return tokenizer_from_files(files | read_embedder_files(source, files, context))
    except UserError:
        raise
    except Exception as error:  # the tokenizers library raises no narrower kind
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{source}: its tokenizer cannot be used: {reason}. Repair it, or save it again."
        ) from error


def _with_text_models_keys(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model may state these only there."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    keys = ("eos_token_id", "max_position_embeddings")
    return config | {key: text[key] for key in keys if key in text and config.get(key) is None}


def tokenizer_from_files(files: dict[str, bytes]) -> Tokenizer:
    read = TokenizerFiles(files)
    added = {id_: token.special for id_, token in sorted(read.backend.get_added_tokens_decoder().items())}
    for name in (GENERATION, MODEL_IDS):
        read.json(name)  # a fault is better found now than at the export
    pieces = [piece[:LONGEST_PIECE] for piece in pieces_of(read.backend)]
    return Tokenizer(
        pieces, read.end_of_text, files, added, not _is_like_gpt2(read), start_token=read.start_token
    )


def pieces_of(backend: tokenizers.Tokenizer) -> list[bytes]:
    """The bytes that each id adds to a text. An id that is not used adds none."""
    words = {id_: word for word, id_ in backend.get_vocab().items()}
    if max(words) >= LIMITS["vocab"]:
        raise ValueError(f"its ids go past the {LIMITS['vocab']:,} that a model can have")
    added, decoder = backend.get_added_tokens_decoder(), backend.decoder
    is_byte_level = "ByteLevel" in repr((backend.pre_tokenizer, decoder))

    def piece(id_: int, word: str) -> bytes:
        # A special token is shown by its name. Other added ones may need decoding, as Gemma's ▁▁ does.
        if id_ in added and (added[id_].special or is_byte_level or not decoder):
            return word.encode()
        if is_byte_level:
            return word.translate(_FROM_VISIBLE).encode("latin-1", "ignore")
        if _BYTE_TOKEN.fullmatch(word):
            return bytes.fromhex(word[3:5])
        # After another word, as a decoder drops the space before the first.
        return str(decoder.decode(["a", word])[1:] if decoder else f" {word}").encode()

    return [piece(id_, words[id_]) if id_ in words else b"" for id_ in range(max(words) + 1)]


def _is_like_gpt2(read: TokenizerFiles) -> bool:
    """Whether its table and its added tokens are enough to tokenize with, by GPT-2's rules."""
    backend, splitter = read.backend, read.backend.pre_tokenizer
    if backend.normalizer is not None or read.opening or not isinstance(splitter, ByteLevel):
        return False
    if not isinstance(backend.model, BPE) or not splitter.use_regex or splitter.add_prefix_space:
        return False
    whole = json.loads(backend.to_str())  # which is slow, so it comes last
    model, added = whole["model"], whole["added_tokens"]
    made = [model["vocab"][left + right] for left, right in model["merges"]]
    longer = {id_ for word, id_ in model["vocab"].items() if len(word) > 1}
    return (
        not read.spells_markers
        and all(earlier < later for earlier, later in pairwise(made))
        and longer <= {*made, *(token["id"] for token in added)}
        and not any(token["single_word"] or token["lstrip"] or token["rstrip"] for token in added)
    )


def without_idle_files(tokenizer: Tokenizer) -> Tokenizer:
    """GPT-2's own, or `bytes`, with no setting of its own, is all in its table, as in llm.c's file."""
    read, end = TokenizerFiles(tokenizer.files), tokenizer.end_of_text

    def is_idle(key: str, value: object) -> bool:
        is_the_end = not key.startswith("pad_") and value in (END_OF_TEXT, end)
        return value is None or value is False or value in ([], {}) or is_the_end or key in _INCIDENTAL

    settings = [*read.settings.items(), *read.json(GENERATION).items(), *read.json(MODEL_IDS).items()]
    is_plain = (
        (tokenizer.has_gpt2s_tokens or tokenizer.pieces == byte_tokenizer().pieces)
        and tokenizer.added == {end: True}
        and not tokenizer.is_unlike_gpt2
        and not any("chat_template" in name or name == EMBEDDER for name in tokenizer.files)
        and all(is_idle(*setting) for setting in settings)
    )
    return Tokenizer(tokenizer.pieces, end) if is_plain else tokenizer


def with_files(tokenizer: Tokenizer) -> Tokenizer:
    """For a bare table, those that give the same tokens."""
    if tokenizer.files:
        return tokenizer
    special = tokenizer.unmerged
    named = _named_ends(tokenizer) | {"additional_special_tokens": list(filter(None, special.values()))}
    files = _table_as_files(tokenizer) | {"special_tokens_map.json": json.dumps(named).encode()}
    return replace(tokenizer, files=files, added={id_: True for id_, text in special.items() if text})


def token_ids_for_config(tokenizer: Tokenizer) -> dict[str, Any]:
    """The model's own if it had any, and otherwise the tokenizer's."""
    ids: dict[str, Any] = dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer.end_of_text)
    read = TokenizerFiles(tokenizer.files)
    for key in ID_KEYS if tokenizer.files else ():
        if read.listed_ids(MODEL_IDS, key):
            ids[key] = read.json(MODEL_IDS)[key]
        elif (id_ := read.named_id(key.removesuffix("_id"))) is not None:
            ids[key] = id_
    return ids


def write_hf_tokenizer(folder: Path, tokenizer: Tokenizer, config: Config) -> None:
    (_write_own_files if tokenizer.files else _write_from_table)(folder, tokenizer, config.context)
    whole = folder / "tokenizer.json"
    # Transformers takes vocab.json alone only for some families.
    if not config.is_gpt2 and not whole.exists():
        TokenizerFiles(_files_in(folder)).backend.save(str(whole))
    write_embedder_files(folder, tokenizer, config)


def _write_own_files(folder: Path, tokenizer: Tokenizer, context: int) -> None:
    for name, content in tokenizer.files.items():
        if any(re.fullmatch(re.escape(pattern).replace(r"\*", r"[^/\0]+"), name) for pattern in PATTERNS):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
    read = TokenizerFiles(tokenizer.files)
    if SETTINGS not in tokenizer.files:  # Transformers would take it for GPT-2's
        kind = "PreTrainedTokenizerFast" if tokenizer.is_unlike_gpt2 else "GPT2Tokenizer"
        write_json(folder / SETTINGS, _usual_settings(tokenizer, context, kind) | read.settings)
    if GENERATION in tokenizer.files and read.listed_ids(GENERATION, "eos_token_id") != read.stop_ids:
        write_json(folder / GENERATION, read.json(GENERATION) | {"eos_token_id": read.stop_ids})


def _usual_settings(tokenizer: Tokenizer, context: int, kind: str) -> dict[str, Any]:
    return {"tokenizer_class": kind, "model_max_length": context, **_named_ends(tokenizer)}


def _named_ends(tokenizer: Tokenizer) -> dict[str, Any]:
    end = tokenizer.pieces[tokenizer.end_of_text].decode(errors="replace")
    return dict.fromkeys(["bos_token", "eos_token", "unk_token"], end)


def _spell(piece: bytes) -> str:
    return piece.decode("latin-1").translate(_TO_VISIBLE)


def _table_as_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    special = tokenizer.unmerged
    words = (special.get(id_) or _spell(piece) for id_, piece in enumerate(tokenizer.pieces))
    vocab = json.dumps({word: id_ for id_, word in enumerate(words)}, indent=2) + "\n"
    merges = "".join(f"{_spell(left)} {_spell(right)}\n" for left, right in tokenizer.merges)
    return {"vocab.json": vocab.encode(), "merges.txt": f"#version: 0.2\n{merges}".encode()}


def _write_from_table(folder: Path, tokenizer: Tokenizer, context: int) -> None:
    for name, content in _table_as_files(tokenizer).items():
        (folder / name).write_bytes(content)
    added = {id_: {"content": text, "special": True} for id_, text in tokenizer.unmerged.items()}
    settings = _usual_settings(tokenizer, context, "GPT2Tokenizer") | {"added_tokens_decoder": added}
    write_json(folder / SETTINGS, settings)
