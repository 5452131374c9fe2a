"""Records with a chosen and a rejected reply: which columns those are, and the ones that are plain text."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from llmhip._chat.template import BadChat
from llmhip._records import chat_shapes as columns
from llmhip._records.cells import is_blank
from llmhip._records.chat_records import ChatRecord
from llmhip._records.messages import messages_in
from llmhip._records.records import Template, matching
from llmhip._records.settings import Settings
from llmhip._records.verdicts import verdict, verdict_columns

_PROMPTS = (*columns.PROMPTS, "input")
# What a column that the user names takes the place of.
_USUAL = {
    "prompt": (*columns.PROMPTS, *columns.ASIDES, *columns.CONVERSATIONS),
    "chosen": (*columns.CHOSEN, *columns.REPLIES),
    "rejected": columns.REJECTED,
}


def has_rejected_column(names: Iterable[str]) -> bool:
    return not columns.spellings(names).keys().isdisjoint(columns.REJECTED)


def has_rejected_reply(fields: dict[str, Any]) -> bool:
    """With no 'chosen' beside it, a true or false in 'rejected' is a mark on the only reply."""
    if (name := _first(fields, columns.REJECTED)) is None:
        return False
    may_be_mark = columns.standard_name(name) in verdict_columns(columns.spellings(fields))
    return not may_be_mark or verdict("rejected", fields[name]) is None


def is_preference(fields: dict[str, Any]) -> bool:
    """The two columns are enough, so that a blank in the first record does not decide the task."""
    has_chosen = not columns.spellings(fields).keys().isdisjoint(columns.CHOSEN)
    return (has_chosen and has_rejected_column(fields)) or has_rejected_reply(fields)


def _first(fields: dict[str, Any], among: Iterable[str]) -> str | None:
    """The record's name for the first of those columns that holds anything."""
    spelled = columns.spellings(fields)
    return next(
        (spelled[each] for each in among if each in spelled and not is_blank(fields[spelled[each]])), None
    )


class NamedColumns:
    """Those of --prompt-column, --chosen-column and --rejected-column, which are given the usual names."""

    def __init__(self, settings: Settings) -> None:
        named = {role: getattr(settings, f"{role}_column") for role in _USUAL}
        self._named: dict[str, str] = {role: column for role, column in named.items() if column}
        self._replaced = {column for role in self._named for column in _USUAL[role]}

    def to_read(self, names: Iterable[str]) -> list[str]:
        """Empty if these are not the columns of a chat."""
        own = {name: name for name in names}
        if not all(matching(column, own) for column in self._named.values()):
            return []
        renamed, _ = self.renamed(own)
        return [renamed[name] for name in columns.chat_columns(renamed)] if columns.shape_in(renamed) else []

    def renamed(self, fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """And apart from those, the columns whose place was taken."""
        if not self._named:
            return fields, {}
        found = {role: matching(column, fields)[0] for role, column in self._named.items()}
        rest = {name: cell for name, cell in fields.items() if name not in found.values()}
        replaced = {
            name: rest.pop(name) for name in list(rest) if columns.standard_name(name) in self._replaced
        }
        return rest | {role: fields[name] for role, name in found.items()}, replaced


class Texts(NamedTuple):
    prompt: str
    chosen: str  # which goes on from the prompt
    rejected: str


def is_plain_text(fields: dict[str, Any]) -> bool:
    """Two texts that begin with their prompt, which cannot be told apart into messages."""
    has_prompt = not columns.spellings(fields).keys().isdisjoint((*_PROMPTS, *columns.CONVERSATIONS))
    name = _first(fields, columns.CHOSEN)
    return not has_prompt and name is not None and not messages_in(fields[name])


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Of their common prefix."""
    differences = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def read_texts(record: ChatRecord, template: Template) -> Texts:
    """As TRL reads strings. With no prompt, that is what the two have in common, but for a last space."""
    fields = record.fields
    prompts, replies = (*_PROMPTS, *columns.CONVERSATIONS), (*columns.CHOSEN, *columns.REPLIES)
    names = [_first(fields, among) for among in (prompts, replies, columns.REJECTED)]
    for name in filter(None, names):
        if messages_in(fields[name]):
            raise BadChat(
                f"has messages in {name!r}, which need a chat template. Give all three as text, or all as "
                "messages and without --chat-template none."
            )
    if record.unused:
        record.unused.add_rest(record.where, fields, list(filter(None, names)))
    prompt, chosen, rejected = (
        template.text(record.where, name, fields[name]) if name else "" for name in names
    )
    if prompt:
        return Texts(prompt, chosen, rejected)
    # One may go on where the other ends, and that still needs a reply.
    prompt = chosen[: shared_length(chosen[:-1], rejected[:-1])].removesuffix(" ")
    return Texts(prompt, chosen.removeprefix(prompt), rejected.removeprefix(prompt))
