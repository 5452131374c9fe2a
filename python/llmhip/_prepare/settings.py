"""What the user chooses about reading and splitting."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from llmhip._base.errors import UserError
from llmhip._models.encoder import Markers

Task = Literal["text", "chat"]


@dataclass(frozen=True)
class Settings:
    val_fraction: float | None = None
    tokenizer: str = "gpt2"
    encoding: str = "utf-8"
    column: str | None = None
    template: str | None = None
    format: str | None = None
    subset: str | None = None
    split: str = "train"
    markers: Markers = "token"
    task: Task | None = None  # told from the data
    date: str | None = None  # that a chat template takes for today's
    val_data: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.column is not None and self.template is not None:
            raise UserError("--column and --template both choose the text. Give one of them.")
        if self.task == "chat" and self.names_columns:
            raise UserError("--column and --template make plain text, not chats. Leave them or --task out.")
        if self.val_data and self.val_fraction is not None:
            raise UserError(
                "--val-data and --val-fraction both choose the validation data. Give one of them."
            )

    @property
    def names_columns(self) -> bool:
        return self.column is not None or self.template is not None
