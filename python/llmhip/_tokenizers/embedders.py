"""What makes a model an embedder: how it reads a text, and how its vectors are compared.

It travels among the tokenizer's files, which every run, model file and export already carries.
"""

import json
from dataclasses import replace
from typing import NamedTuple

from llmhip._base.errors import UserError
from llmhip._base.tasks import TaskName
from llmhip._formats.tokenizer import Tokenizer

EMBEDDER = "embedder.json"  # holds an Embedder
ORIGINALS = "sentence-transformers/"  # a folder for the files of an unsupported one, which exports get back
LONGEST_TEXT = 8192  # by default, as a context of 131,072 is common

_DOCUMENT_NAMES = ("document", "passage", "corpus")
_ONCE_UNSUPPORTED = ("cls pooling", "cls_token pooling", "lasttoken pooling")
_FIRST_FIELDS = ("max_length", "task", "spells_markers", "normalizes", "unsupported")


class Embedder(NamedTuple):
    max_length: int = 0  # tokens of a text. 0 is the model's context.
    task: TaskName | None = None  # that llmhip trained it on
    spells_markers: bool = False  # --markers text: special tokens stay plain text. Files store this name.
    normalizes: bool = False
    unsupported: str = ""  # what it has that llmhip cannot compute
    prompts: dict[str, str] | None = None  # by name. One goes before each text.
    default_prompt_name: str | None = None
    skips_prompt: bool = False  # its pooling leaves the prompt's tokens out
    similarity: str = "cosine"
    pooling: str = "mean"  # or the first or the last token

    def longest(self, context: int) -> int:
        return self.max_length or min(context, LONGEST_TEXT)

    @property
    def used_prompts(self) -> dict[str, str]:
        return {name: text for name, text in (self.prompts or {}).items() if text}

    def prompt(self, name: str | None = None) -> str:
        """With no name, the one that sentence-transformers' encode() takes."""
        names = dict.fromkeys(["query", "document", *(self.prompts or ())])  # it always knows the first two
        if name is not None and name not in names:
            raise UserError(f"--prompt-name {name}: the model has only {', '.join(names)}. Choose one.", 2)
        text = self.used_prompts.get(name or self.default_prompt_name or "", "")
        if text and self.skips_prompt:
            raise UserError(
                f"The model's pooling sets include_prompt to false, but llmhip's pooling would include "
                f"the prompt {text[:60]!r}. Use it in sentence-transformers, or set include_prompt to true."
            )
        return text

    @property
    def _document_name(self) -> str:
        return next((name for name in _DOCUMENT_NAMES if name in self.used_prompts), "document")

    def pair_prompts(self) -> tuple[str, str]:
        """For a pair's first text, and for its others. Scored pairs are alike on both sides."""
        if self.task == "pair" and self.used_prompts.keys() & {"query", self._document_name}:
            return self.prompt("query"), self.prompt(self._document_name)
        return self.prompt(), self.prompt()

    def require_cosine(self) -> None:
        """Or a function that ranks as it does. The losses and the scores use no other."""
        if self.similarity == "manhattan" or (self.similarity != "cosine" and not self.normalizes):
            raise UserError(
                f"The model sets similarity_fn_name to {self.similarity}, but llmhip compares vectors by "
                "their cosine. Use it in sentence-transformers, or set similarity_fn_name to cosine."
            )

    def trained(self, task: TaskName | None, max_length: int, spells_markers: bool) -> "Embedder":
        """What training on pairs makes of it."""
        trained = self._replace(
            max_length=max_length,
            task=task,
            spells_markers=spells_markers,
            normalizes=self.normalizes or self.similarity != "cosine",  # so that a dot product is the cosine
            unsupported="",  # `train` has refused any, but `prepare` needs only the tokenizer
        )
        trained.require_cosine()
        _, document = trained.pair_prompts()
        if task == "pair" and self._document_name != "document":  # the only name that encode_document() takes
            return trained._replace(prompts={**(self.prompts or {}), "document": document})
        return trained

    def require_supported(self, name: str) -> None:
        if self.unsupported in _ONCE_UNSUPPORTED:
            raise UserError(
                f"{name}: was converted by an earlier version, which lacked {self.unsupported}. "
                "Convert it to a folder with `llmhip convert`, and use that."
            )
        if self.unsupported:
            raise UserError(
                f"{name}: embeds with {self.unsupported}, which llmhip cannot compute. Use it in "
                "sentence-transformers. To do without that part, save the model there with only a "
                "Transformer, a Pooling by mean, cls or lasttoken, and perhaps a Normalize module."
            )

    def changes_in_training(self) -> list[str]:
        """For the user: how `trained` differs."""
        if self.similarity == "cosine" or self.normalizes:
            return []
        return [f"Its vectors will be normalized, so that {self.similarity} ranks them as the cosine does."]

    @property
    def stored(self) -> bytes:
        """A run resumes only with the same bytes, so a later field is written only where it is set."""
        fields = {
            name: value
            for name, value in self._asdict().items()
            if name in _FIRST_FIELDS or value != self._field_defaults[name]
        }
        return json.dumps(fields).encode()


def embedder_of(tokenizer: Tokenizer | None) -> Embedder | None:
    stored = tokenizer and tokenizer.files.get(EMBEDDER)
    return Embedder(**json.loads(stored)) if stored else None


def pooling_flags(tokenizer: Tokenizer) -> list[str]:
    """For the trainer."""
    return ["--pooling", embedder.pooling] if (embedder := embedder_of(tokenizer)) else []


def marked(tokenizer: Tokenizer, embedder: Embedder | None) -> Tokenizer:
    """With None, it is a language model's again. An embedder's must have its files."""
    files = {
        name: content
        for name, content in tokenizer.files.items()
        if not name.startswith((EMBEDDER, ORIGINALS))
    }
    return replace(tokenizer, files=files | ({EMBEDDER: embedder.stored} if embedder else {}))
