"""Whether the inputs are texts, chats or preferences. The first with anything in it decides.

The rest must agree, but a preference also serves as a chat. They are pairs only if the user says so.
"""

from collections.abc import Iterable
from typing import Any

from llmhip._base.errors import UserError
from llmhip._base.tasks import PREFERENCE_TASKS, TaskName
from llmhip._records.chat_shapes import chat_columns, extra_columns, is_surely_chat, shape_in
from llmhip._records.messages import record_in
from llmhip._records.pair_columns import NoPairs, PairColumns
from llmhip._records.preferences import NamedColumns, has_rejected_column, is_preference
from llmhip._records.records import MissingColumn, matching
from llmhip._records.settings import Settings

_AS_CHATS = (
    "rename two columns to 'prompt' and 'completion'. "
    "If one column holds lists of messages, name it with --task chat --column NAME."
)
_AS_PREFERENCES = (
    "Give it 'prompt', 'chosen' and 'rejected', or name those with --prompt-column, --chosen-column and "
    "--rejected-column."
)


class OtherTask(UserError):
    """An input that is not what the others are."""


class TaskChoice:
    """A table with both a text column and chats is what the model suits: chats if it has a template."""

    def __init__(
        self, settings: Settings, has_template: bool = False, pairs: PairColumns | None = None
    ) -> None:
        is_whole_chats = settings.chat_template and settings.task not in PREFERENCE_TASKS
        self.task = "chat" if is_whole_chats else settings.task
        self.named = NamedColumns(settings)
        self._messages = settings.column if self.task == "chat" else None  # the column that holds them
        if settings.names_columns and not self.task:
            self.task = "text"
        self._is_given, self._names_columns = bool(self.task), settings.names_columns
        self.pairs = pairs
        self._has_template = has_template
        self._decided_by = ""
        self._note = ""
        self._has_told = False

    def chat_columns(self, source: str, names: Iterable[str]) -> list[str]:
        """None if the table is to be read as text."""
        if self._messages:
            found = matching(self._messages, names := list(names))[:1]
            return found and found + extra_columns(names)
        if self.task in PREFERENCE_TASKS:
            return self.named.to_read(names)
        if self._names_columns or not shape_in(names := list(names)):
            return []
        if not matching("text", names):
            return chat_columns(names)
        as_chats = self.task == "chat" if self.task else self._has_template and is_surely_chat(names)
        if not (self._is_given or self._note):
            taken, other = ("chats", "text") if as_chats else ("text", "chat")
            self._note = (
                f"{source}: has chats and a text column. "
                f"Took the {taken}; for the other, give --task {other}."
            )
        return chat_columns(names) if as_chats else []

    @property
    def may_find_chats(self) -> bool:
        """Among a table's texts, which may turn out to be messages."""
        return self.task in (None, "chat") and not self._names_columns

    def messages_column(self, record: dict[str, Any]) -> str | None:
        """The one that holds them under another name: the user's --column, or `text`."""
        if self._messages:
            return next(iter(matching(self._messages, record)), None)
        if self.may_find_chats and not shape_in(record):
            return next((name for name in matching("text", record) if record_in(record[name])), None)
        return None

    def take_notes(self) -> list[str]:
        notes = [self._note] if self._note and not self._has_told else []
        self._has_told |= bool(notes)
        return notes

    def fields_to_read(self, chat: dict[str, Any]) -> dict[str, Any]:
        """Training reads all of a chat's record."""
        return chat

    def admit_chat(self, fields: dict[str, Any], where: str) -> None:
        if not self.task and is_preference(fields):
            self.admit("dpo", where)
        elif self.task not in PREFERENCE_TASKS:
            self.admit("chat", where)
        elif not has_rejected_column(fields):
            raise OtherTask(
                f"{where} is a chat with no 'rejected' reply, which --task {self.task} needs. "
                f"{_AS_PREFERENCES} To learn chats, give --task chat."
            )

    def admit(self, task: TaskName, where: str) -> None:
        if not self.task:
            self.task, self._decided_by = task, where
            if task == "dpo":
                self._note = (
                    f"{where} has a rejected reply, so the task is dpo. "
                    "To learn only the chosen replies, give --task chat."
                )
        elif self.pairs:
            raise NoPairs(f"{where} is plain text, not pairs. If it holds a table, name its --format.")
        elif self.task in PREFERENCE_TASKS:
            raise OtherTask(
                f"{where} is plain text, but --task {self.task} needs two replies. {_AS_PREFERENCES}"
            )
        elif task != self.task:
            what = "a chat" if task == "chat" else "plain text"
            if self._is_given:
                raise OtherTask(f"{where} is {what}, but --task is {self.task}. Leave one of them out.")
            raise OtherTask(
                f"{where} is {what}, but {self._decided_by} is not, and a run learns either texts or chats. "
                "Name only one kind, or choose among a folder's files with --task."
            )

    def reworded(self, error: UserError) -> UserError:
        if isinstance(error, MissingColumn) and self.pairs:
            return self.pairs.lack(error.where, error.names) or error
        if isinstance(error, MissingColumn) and self.task in PREFERENCE_TASKS:
            return OtherTask(
                f"{error.where} is not a preference pair: it has {error.listed}. {_AS_PREFERENCES}"
            )
        if isinstance(error, MissingColumn) and not self.task:
            pairs = "For pairs of texts, give --task pair-score or --task pair."
            error.args = (f"{error} For chats, {_AS_CHATS} {pairs}",)
        elif isinstance(error, MissingColumn) and self.task == "chat" and not self._messages:
            return OtherTask(
                f"{error.where} is not a chat: it has {error.listed}. To make it one, {_AS_CHATS}"
            )
        return error
