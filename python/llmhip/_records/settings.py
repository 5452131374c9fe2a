"""What the user chooses about reading and splitting: the settings whose use is READS, for typed code."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llmhip._base.errors import UserError
from llmhip._base.tasks import TaskName
from llmhip._settings import DEFAULTS
from llmhip._tokenizers.encoder import Markers


@dataclass(frozen=True)
class Settings:
    val_fraction: float | None = None
    tokenizer: str = DEFAULTS["tokenizer"]
    encoding: str = DEFAULTS["encoding"]
    column: str | None = None
    template: str | None = None
    format: str | None = None
    subset: str | None = None
    split: str = DEFAULTS["split"]
    val_split: str = DEFAULTS["val_split"]
    markers: Markers = DEFAULTS["markers"]
    task: TaskName | None = None  # texts and chats are told from the data
    chat_template: str | None = None  # by its name
    date: str | None = None  # that a chat template takes for today's
    first_column: str | None = None
    second_column: str | None = None
    score_column: str | None = None
    negative_column: str | None = None  # "" is none
    prompt_column: str | None = None
    chosen_column: str | None = None
    rejected_column: str | None = None
    val_data: Sequence[str] = ()
    frozen_model: Path | None = None  # under LoRA, the base model

    def __post_init__(self) -> None:
        if self.column is not None and self.template is not None:
            raise UserError("--column and --template both choose the text. Give one of them.")
        if self.chat_template and self.template is not None:
            raise UserError(
                "--chat-template is only for chats. Leave it out, or leave out --task and --template."
            )
        if self.val_data and self.val_fraction is not None:
            raise UserError(
                "--val-data and --val-fraction both choose the validation data. Give one of them."
            )

    @property
    def names_columns(self) -> bool:
        return self.column is not None or self.template is not None
