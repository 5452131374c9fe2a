"""The shapes in which people keep chats, each read as the messages that a template takes."""

import json
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from llmhip._base.decoding import has_surrogate
from llmhip._chat.template import BadChat, Chat, Message, Tools
from llmhip._records import chat_shapes as columns
from llmhip._records.cells import UNREAD, Number, as_word, decoded, is_blank, plain
from llmhip._records.messages import (
    is_message,
    may_spell_messages,
    messages_in,
    read_message,
    refuse_media,
    role_of,
    text_of,
)
from llmhip._records.unused import Unused
from llmhip._records.verdicts import verdict, verdict_columns

_MODES = ("on", "off", "true", "false", "low", "medium", "high")  # which a 'reasoning' column may hold

Side = Literal["chosen", "rejected"]
# The columns of its reply, and those of the other one.
_SIDES = {"chosen": (columns.CHOSEN, columns.REJECTED), "rejected": (columns.REJECTED, columns.CHOSEN)}


class ChatRecord(NamedTuple):
    where: str
    fields: dict[str, Any]
    is_columnar: bool  # and so has, as nulls, all the keys that any other row has
    unused: Unused | None = None  # is told what `read_chat` leaves
    source: int = 0  # the number of its file


def read_chat(record: ChatRecord, side: Side | None = None) -> Chat:
    """It has no messages if a column that it needs is empty. With a `side`, the caller reads both in turn."""
    try:
        chat = _Reader(record, side).chat()
        is_whole = not has_surrogate(json.dumps(chat, ensure_ascii=False))
    except RecursionError as error:
        raise BadChat("is nested too deeply. Remove it.") from error
    if not is_whole:
        raise BadChat(r"holds an unpaired surrogate, like a lone \ud83d. Repair or remove it.")
    return chat


class _Reader:
    """Each step takes the columns that it reads, so that those which are left are the unused ones."""

    def __init__(self, record: ChatRecord, side: Side | None) -> None:
        self._record, self._side = record, side
        self._own, self._other = _SIDES[side or "chosen"]
        self._names = columns.spellings(record.fields)
        self._cells = {
            column: cell for column, name in self._names.items() if not is_blank(cell := record.fields[name])
        }
        self._used: set[str] = set()

    def chat(self) -> Chat:
        for column in self._present(*columns.MEDIA):
            if not is_blank(decoded(self._take(column))):
                refuse_media(repr(self._names[column]))
        is_judged = self._take_verdicts()
        if not (messages := self._turns(is_judged)):
            return Chat([])
        if system := "\n".join(map(self._text, self._present(*columns.SYSTEM))):
            own = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
            messages.insert(0, _said("system", "\n\n".join(dict.fromkeys(filter(None, [system, own])))))
        variables = self._variables()
        chat = Chat(messages, self._tools(variables.pop("tools", None)), variables or None)
        if self._side:
            self._used.update(self._names[column] for column in self._present(*self._other)[:1])
        if self._side != "rejected":
            self._left_over(
                {name: cell for name, cell in self._record.fields.items() if name not in self._used}
            )
        return chat

    # ---- Taking columns

    def _present(self, *names: str) -> list[str]:
        return [name for name in names if name in self._cells]

    def _take(self, column: str) -> Any:
        self._used.add(self._names[column])
        cell = self._cells.pop(column)
        if cell is UNREAD:  # as only media are
            refuse_media(repr(self._names[column]))
        is_spelled = type(cell) is Number  # so that a reply of 4.50 keeps its 0
        return cell if is_spelled else plain(cell, self._record.is_columnar)

    def _text(self, column: str) -> str:
        return text_of(self._take(column), repr(self._names[column]), self._left_over)

    def _list(self, column: str) -> list[Any]:
        value = decoded(self._take(column)) if column in self._cells else []
        if not isinstance(value, list):
            raise BadChat(
                f"has no list in {self._names[column]!r}, nor the JSON of one. Correct or remove it."
            )
        return list(map(decoded, value))

    def _left_over(self, keys: dict[str, Any], holder: str = "") -> None:
        if self._record.unused:
            self._record.unused.add_rest(self._record.where, keys, holder=holder)

    def _take_verdicts(self) -> bool:
        """Whether one calls the last reply good. A record that is called bad does not come this far."""
        good = [column for column in verdict_columns(self._cells) if verdict(column, self._cells[column])]
        for column in good:
            self._take(column)
        return any(column in columns.LABELS for column in good)

    # ---- The turns

    def _turns(self, is_judged: bool) -> list[Message]:
        """Where a record judges a reply, the turns before it are only its context, and may be wrong."""
        is_judged = is_judged or bool(self._present(*columns.CHOSEN, *columns.REJECTED))
        context, turns = self._context_and_turns()
        if not turns:
            return []
        given = [*context, *turns]
        if not is_judged:  # or it may be the judge's
            self._add_reasoning(turns)
        messages = [read_message(each, f"message {n}", self._left_over) for n, each in enumerate(given, 1)]
        start = len(context)
        if is_judged and not start:
            start = max((n for n, each in enumerate(messages) if each["role"] == "user"), default=0)
        history = self._history()
        for message in messages[:start] + (history if is_judged else []):
            if message["role"] == "assistant":
                message["weight"] = 0
        after_system = int(messages[0]["role"] == "system")
        messages[after_system:after_system] = history
        return messages

    def _context_and_turns(self) -> tuple[list[Any], list[Any]]:
        """The messages that are only read, and those whose replies may be scored."""
        shape = columns.shape_in(self._cells) or columns.shape_in(self._names)
        reply = next(iter(self._present(*self._own, *shape[1:])), None)
        if reply in self._own and _is_whole_chat(messages_in(self._cells[reply])):
            return self._whole_chat(reply)
        if shape[0] in columns.CONVERSATIONS:
            return self._conversation(shape[0], reply)
        if shape[0] in columns.CHOSEN and reply:
            if shape != columns.shape_in(self._names):  # it has a prompt, which is blank
                return [], []
            raise BadChat(
                f"has text in {self._names[reply]!r}, but no prompt. Give it a 'prompt', or learn the text "
                f"whole with --column {self._names[reply]}."
            )
        if not reply or not (prompt := self._prompt(self._fullest(shape[0], reply))):
            return [], []
        return prompt, self._reply(reply)

    def _conversation(self, column: str, reply: str | None) -> tuple[list[Any], list[Any]]:
        """Its last reply may stand in a column of its own."""
        messages = self._list(column)
        is_answered = bool(messages) and role_of(messages[-1]) == "assistant"
        if reply:  # the chosen one, in place of any other
            return messages[:-1] if is_answered else messages, self._reply(reply)
        if messages and not is_answered and (replies := self._present(*columns.REPLIES)):
            return messages, self._reply(replies[0])
        return [], messages

    def _whole_chat(self, column: str) -> tuple[list[Any], list[Any]]:
        """As in TRL, its prompt is what it shares with the other chat."""
        own = self._reply(column)
        other = messages_in(plain(self._cells.get(self._other[0]), self._record.is_columnar)) or []
        pairs = zip(own[:-1], other[:-1], strict=False)  # each keeps a reply, if it is the other's start
        shared = list(takewhile(lambda pair: pair[0] == pair[1], pairs))
        return own[: len(shared)], own[len(shared) :]

    def _fullest(self, lead: str, reply: str) -> str:
        """Another prompt that goes on from the `lead` holds the question, unless an aside does."""
        own, answer = self._cells.get(lead), str(self._cells[reply]).strip()
        if isinstance(own, str) and not self._present(*columns.ASIDES):
            for column in self._present(*columns.PROMPTS):
                text = str(self._cells[column]).rstrip()
                if text != own and text.startswith(own) and answer not in text.removeprefix(own):
                    return column
        return lead

    def _prompt(self, lead: str) -> list[Any]:
        if lead == "question" and (choices := self._present(*columns.CHOICES)):
            raise BadChat(
                f"has {self._names[choices[0]]!r}, which the model would not see. Put them in the question, "
                "or rename the column."
            )
        if lead in self._cells and (messages := self._messages(lead)):
            said = json.dumps(messages, ensure_ascii=False)
            rules = map(self._text, self._present("instruction", *columns.ASIDES))
            rule = "\n".join(text for text in rules if json.dumps(text, ensure_ascii=False)[1:-1] not in said)
            return [_said("system", rule), *messages] if rule else messages
        own = str(self._cells.get(lead, ""))

        def is_part(column: str) -> bool:
            """A table may have its prompt a second time, as some template wrote it out."""
            text = str(self._cells[column])
            return column == lead or not own or not (own in text or text in own)

        joined = [*filter(is_part, self._present(*columns.PROMPTS)), *self._present(*columns.ASIDES)]
        return [_said("user", "\n".join(map(self._text, joined)))] if joined else []

    def _reply(self, column: str) -> list[Any]:
        return self._messages(column) or [_said("assistant", self._take(column))]

    def _messages(self, column: str) -> list[Any] | None:
        """Takes the column only if it holds messages, and not text."""
        cell = self._cells[column]
        if messages := messages_in(cell):
            self._take(column)
            return list(plain(messages, self._record.is_columnar))
        if may_spell_messages(cell) and cell.lstrip().startswith("[") and decoded(cell) is cell:
            raise BadChat(
                f"has messages in {self._names[column]!r} that are cut short or damaged. Correct it."
            )
        return None

    def _add_reasoning(self, turns: list[Any]) -> None:
        """A column's, if there is only one reply that it can belong to."""
        for column in self._present(*columns.REASONING):
            cell, replies = self._cells[column], [each for each in turns if role_of(each) == "assistant"]
            if len(replies) == 1 and isinstance(cell, str) and as_word(cell) not in _MODES:
                reply = replies[0]
                is_told = cell.strip() in str(reply.get("content"))
                if not is_told and not reply.keys() & columns.REASONING:
                    reply["reasoning_content"] = self._take(column)

    def _history(self) -> list[Message]:
        history = self._list("history")
        if not all(map(is_message, history)):
            if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
                raise BadChat("has a 'history' that is not pairs of a question and a reply. Correct it.")
            history = [each for pair in history for each in map(_said, ("user", "assistant"), pair)]
        return [read_message(each, "its 'history'", self._left_over) for each in history]

    # ---- What else a template gets

    def _variables(self) -> dict[str, Any]:
        variables = (
            decoded(self._take("chat_template_kwargs")) if self._present("chat_template_kwargs") else {}
        )
        if not isinstance(variables, dict):
            raise BadChat("has 'chat_template_kwargs' that are not a JSON object. Correct or remove it.")
        return variables

    def _tools(self, more: Any) -> Tools:
        functions = [{"type": "function", "function": each} for each in self._list("functions")]
        tools = [
            *self._list("tools"),
            *functions,
            *(more if isinstance(more, list) else filter(None, [more])),
        ]
        if not all(isinstance(tool, dict) for tool in tools):
            raise BadChat("has 'tools' that are not JSON objects. Correct or remove it.")
        return tools or None


def _said(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _is_whole_chat(messages: list[Any] | None) -> bool:
    return messages is not None and role_of(messages[0]) in ("system", "user")
