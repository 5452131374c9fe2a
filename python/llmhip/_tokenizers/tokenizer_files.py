"""What Transformers makes of a tokenizer's files."""

import json
import re
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from llmhip._formats.tokenizer import END_OF_TEXT

SETTINGS, GENERATION, TEMPLATE = "tokenizer_config.json", "generation_config.json", "chat_template.jinja"
MODEL_IDS = "config.json"  # cut down to ID_KEYS, and a model_type of PLAIN_MODELS
ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Transformers ignores their tokenizer_class.
PLAIN_MODELS = ("mistral", "mistral3", "ministral3", "phi3", "granite", "granitemoehybrid")
VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt")  # a tokenizer has at least one
# The files that are carried through runs and exports.
PATTERNS = (
    "tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "vocab.txt", "added_tokens.json",
    "special_tokens_map.json", TEMPLATE, "chat_template.json",
    "additional_chat_templates/*.jinja", SETTINGS, GENERATION,
    "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json",
)  # fmt: skip

_OF_BACKEND = {
    "tokenizer.json", "vocab.json", "merges.txt", "vocab.txt", "added_tokens.json", "special_tokens_map.json",
    SETTINGS, MODEL_IDS,
}  # fmt: skip
_USUAL_ENDS = (END_OF_TEXT, "</s>", "<eos>", "<|end_of_text|>", "[EOS]", "[SEP]")
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_GPT2_CLASSES = ("GPT2Tokenizer", "GPT2TokenizerFast")
_LLAMA_CLASSES = ("LlamaTokenizer", "LlamaTokenizerFast")
_BERT_CLASSES = ("BertTokenizer", "BertTokenizerFast")
_NAMED = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_EXTRA_TEMPLATE = re.compile(r"additional_chat_templates/(.*)\.jinja")
_WRITES_BOS = re.compile(r"\{\{-?\s*bos_token\b")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class TokenizerFiles:
    """Raises ValueError, or whatever the tokenizers library does, for files that make no tokenizer."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self._files = files

    def json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self._files.get(name, b"{}")))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{name} does not hold a JSON object ({error})") from error

    @cached_property
    def settings(self) -> dict[str, Any]:
        settings, older = self.json(SETTINGS), self.json("special_tokens_map.json")
        return older | settings if "added_tokens_decoder" in settings else settings | older

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        """Shared, as a large one takes a second to make. To change it, take a `new_backend`."""
        return _shared_backend(
            frozenset((name, self._files[name]) for name in _OF_BACKEND & self._files.keys())
        )

    def new_backend(self) -> tokenizers.Tokenizer:
        if "tokenizer.json" in self._files:
            backend = tokenizers.Tokenizer.from_buffer(self._files["tokenizer.json"])
        else:
            backend = self._gpt2_pipeline() if "vocab.json" in self._files else self._bert_pipeline()
        backend.no_truncation()  # these three are left over from how it was last used
        backend.no_padding()
        if isinstance(backend.model, models.BPE):
            backend.model.dropout = None
        self._follow_class(backend)
        self._add_tokens(backend)
        return backend

    @property
    def spells_markers(self) -> bool:
        return bool(self.settings.get("split_special_tokens"))

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        """By name. Files of their own win over the settings."""
        names = {file: _EXTRA_TEMPLATE.fullmatch(file) for file in self._files}
        files = {name[1]: file for file, name in names.items() if name}
        files |= {"default": TEMPLATE} if TEMPLATE in self._files else {}
        if files:  # read as text, so with plain line ends
            return {name: self._files[file].decode().replace("\r\n", "\n") for name, file in files.items()}
        listed = self.settings.get("chat_template") or self.json("chat_template.json").get("chat_template")
        if isinstance(listed, list):
            return {each["name"]: each["template"] for each in listed}
        return {"default": listed} if isinstance(listed, str) else dict(listed or {})

    @property
    def is_of_gpt2s_class(self) -> bool:
        """Which names the end-of-text token wherever the settings name none."""
        return str(self.settings.get("tokenizer_class", "GPT2")).startswith("GPT2")

    @property
    def named_tokens(self) -> dict[str, str]:
        """What a template knows as bos_token, eos_token and so on."""
        named = {f"{name}_token": self.settings.get(f"{name}_token") for name in _NAMED}
        return {name: _content(token) for name, token in named.items() if token}

    def named_id(self, name: str) -> int | None:
        """Of a token such as pad_token."""
        token = self.settings.get(name)
        return self.backend.token_to_id(_content(token)) if token else None

    def listed_ids(self, file: str, key: str) -> list[int]:
        """But for those past the vocabulary, which a small model inherits from GPT-2's defaults."""
        value = self.json(file).get(key)
        ids = value if isinstance(value, list) else [value]
        return [id_ for id_ in ids if isinstance(id_, int) and 0 <= id_ < self.backend.get_vocab_size()]

    @cached_property
    def end_of_text(self) -> int:
        candidates = [
            self.named_id("eos_token"),
            self.backend.token_to_id(END_OF_TEXT),
            *self.listed_ids(MODEL_IDS, "eos_token_id"),
            *map(self.backend.token_to_id, _USUAL_ENDS),
        ]
        found = next((id_ for id_ in candidates if id_ is not None), None)
        if found is None:
            raise ValueError(f"it has no end-of-text token: name one as eos_token in {SETTINGS}")
        return found

    @cached_property
    def stop_ids(self) -> list[int]:
        listed = self.listed_ids(GENERATION, "eos_token_id") or self.listed_ids(MODEL_IDS, "eos_token_id")
        return listed if self.end_of_text in listed else [*listed, self.end_of_text]

    @cached_property
    def opening(self) -> list[int]:
        """What goes before any text. A chat model's tokenizer may leave its start token to the template."""
        if self.added_opening or not _WRITES_BOS.search(self._default_template):
            return self.added_opening
        start = self.named_id("bos_token")
        return [] if start is None or start == self.end_of_text else [start]

    @property
    def _default_template(self) -> str:
        """A template that cannot be read matters only to chats, which report it."""
        with suppress(ValueError, TypeError, KeyError):
            return str(self.chat_templates["default"])
        return ""

    @property
    def lowers_case(self) -> bool:
        normalizer = self.backend.normalizer
        return normalizer is not None and "a" in normalizer.normalize_str("A")

    @cached_property
    def added_opening(self) -> list[int]:
        """What Transformers puts before any text."""
        if "tokenizer.json" not in self._files and "vocab.json" in self._files:
            start = self.named_id("bos_token")
            return [self.end_of_text if start is None else start] * bool(self.settings.get("add_bos_token"))
        encoding = self.backend.encode("a")
        return list(encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)])

    @property
    def opening_text(self) -> str:
        return "".join(self.backend.id_to_token(id_) or "" for id_ in self.opening)

    @property
    def start_token(self) -> int | None:
        """Such as <bos>. The model has never seen a sequence that begins otherwise."""
        return next(iter(self.opening), None)

    @cached_property
    def closing(self) -> list[int]:
        """What it puts after a whole text."""
        encoding = self.backend.encode("a")
        mask = encoding.special_tokens_mask
        return list(encoding.ids[len(mask) - mask[::-1].index(0) :]) if 0 in mask else []

    @property
    def cut_side(self) -> str:
        """Where a text that is too long loses tokens."""
        return "left" if self.settings.get("truncation_side") == "left" else "right"

    def _follow_class(self, backend: tokenizers.Tokenizer) -> None:
        """A model's own class splits text by its settings, whatever tokenizer.json says."""
        kind, prefix = self.settings.get("tokenizer_class"), self.settings.get("add_prefix_space")
        if kind in _PLAIN_CLASSES or self.json(MODEL_IDS).get("model_type") in PLAIN_MODELS:
            return
        if kind in _GPT2_CLASSES and isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence):
            backend.normalizer = None  # and SmolLM2's digits are no longer split off first
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix))
        elif isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel) and prefix is not None:
            backend.pre_tokenizer.add_prefix_space = bool(prefix)
        elif kind in _LLAMA_CLASSES and getattr(backend.model, "byte_fallback", False):
            scheme = "never" if prefix is False else "always" if self.settings.get("legacy") else "first"
            backend.normalizer = None
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        elif kind in _BERT_CLASSES and isinstance(backend.model, models.WordPiece):
            backend.normalizer = self._bert_normalizer()

    def _bert_normalizer(self) -> normalizers.BertNormalizer:
        return normalizers.BertNormalizer(
            handle_chinese_chars=self.settings.get("tokenize_chinese_chars", True),
            strip_accents=self.settings.get("strip_accents"),
            lowercase=self.settings.get("do_lower_case", True),
        )

    def _bert_pipeline(self) -> tokenizers.Tokenizer:
        if (kind := self.settings.get("tokenizer_class")) not in (None, *_BERT_CLASSES):
            raise ValueError(f"it has no tokenizer.json, and its class is {repr(kind)[:60]}")
        words = self._files["vocab.txt"].decode().replace("\r\n", "\n").removesuffix("\n").split("\n")
        vocab = {word: id_ for id_, word in enumerate(words)}
        names = ("unk", "sep", "cls", "pad", "mask")
        unk, sep, cls, *others = (self.named_tokens.get(f"{x}_token", f"[{x.upper()}]") for x in names)
        backend = tokenizers.Tokenizer(models.WordPiece(vocab, unk_token=unk))
        backend.normalizer, backend.pre_tokenizer = self._bert_normalizer(), pre_tokenizers.BertPreTokenizer()
        backend.post_processor = processors.BertProcessing((sep, vocab[sep]), (cls, vocab[cls]))
        backend.decoder = decoders.WordPiece()
        backend.add_special_tokens([token for token in (unk, sep, cls, *others) if token in vocab])
        return backend

    def _gpt2_pipeline(self) -> tokenizers.Tokenizer:
        lines = self._files["merges.txt"].decode("utf-8-sig").splitlines()
        pairs = (line.split(" ") for line in lines if line and not line.startswith("#version"))
        backend = tokenizers.Tokenizer(models.BPE(self.json("vocab.json"), [(a, b) for a, b in pairs]))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        return backend

    def _add_tokens(self, backend: tokenizers.Tokenizer) -> None:
        """The other files may list tokens that tokenizer.json lacks."""
        special = [value for key, value in self.settings.items() if key.endswith("_token")]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            more = self.settings.get(key) or []
            special += more.values() if isinstance(more, dict) else more
        if not self.settings.get("eos_token"):
            special += [end for end in _USUAL_ENDS if backend.token_to_id(end) is not None][:1]
        named = {_content(token): token for token in special if token and isinstance(token, str | dict)}

        listed = {id_: {"content": text} for text, id_ in self.json("added_tokens.json").items()}
        listed |= {int(id_): token for id_, token in self.settings.get("added_tokens_decoder", {}).items()}
        present = {token.content for token in backend.get_added_tokens_decoder().values()}
        for token in [*(listed[id_] for id_ in sorted(listed)), *named.values()]:
            if (text := _content(token)) not in present:
                flags = {flag: token[flag] for flag in _FLAGS if isinstance(token, dict) and flag in token}
                flags["special"] = text in named or flags.get("special", False)
                backend.add_tokens([AddedToken(text, **{"normalized": not flags["special"]} | flags)])
                present.add(text)


@lru_cache(1)
def _shared_backend(files: frozenset[tuple[str, bytes]]) -> tokenizers.Tokenizer:
    return TokenizerFiles(dict(files)).new_backend()


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])
