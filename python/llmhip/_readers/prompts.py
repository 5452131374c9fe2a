"""Reads the prompts that `llmhip generate` answers: lines of text, or records that may also hold a reply."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from llmhip._base.errors import UserError
from llmhip._base.terminal import counted
from llmhip._chat.template import BadChat, Chat, Message
from llmhip._readers.corpus import Corpus, lines_of
from llmhip._readers.inputs import find_sources
from llmhip._records import chat_shapes as columns
from llmhip._records.cells import is_blank
from llmhip._records.chat_records import ChatRecord, read_chat
from llmhip._records.records import MissingColumn
from llmhip._records.settings import Settings
from llmhip._records.tasks import TaskChoice

_QUESTIONS = (*columns.CONVERSATIONS, *columns.PROMPTS, "input")
_ANSWERS = (*columns.CHOSEN, *columns.REPLIES)
_NO_REPLY = "(the reply)"  # lets a prompt alone be read as the chat that it would be in training


class Prompt(NamedTuple):
    where: str
    chat: Chat  # up to the reply
    expected: Message | None = None  # the reply that its record holds


def read_prompts(inputs: Sequence[str], settings: Settings, note: Callable[[str], None]) -> list[Prompt]:
    """Empty lines and rows are no prompts."""
    corpus = Corpus(find_sources(inputs), settings, _AnyShape(settings))
    found = list(_prompts_in(corpus))
    prompts, empty = (
        [each for each in found if each.chat.messages],
        [each for each in found if not each.chat.messages],
    )
    if corpus.unread_tables and not prompts:
        raise corpus.unread_tables[0]
    if not prompts:
        raise UserError(f"{', '.join(inputs)}: holds no prompt. Give a line of text, or a record, for each.")
    for text in corpus.notes(skips_empty=False) + [
        f"Skipped {counted(len(empty), 'record')} with no prompt, such as {each.where}." for each in empty[:1]
    ]:
        note(text)
    return prompts


def prompt_of_text(where: str, text: str) -> Prompt:
    return Prompt(where, Chat([{"role": "user", "content": text}] if text.strip() else []))


def prompt_of_record(record: ChatRecord) -> Prompt:
    """It has no messages if nothing is asked."""
    names, fields = columns.spellings(record.fields), record.fields
    given = {column for column, name in names.items() if not is_blank(fields[name])}
    if given.isdisjoint((*columns.CONVERSATIONS, *_ANSWERS)):
        fields = fields | {names.get("output", "output"): _NO_REPLY}
    try:
        chat = read_chat(record._replace(fields=fields))
    except BadChat as error:
        raise UserError(f"{record.where} {error}") from error
    asked, reply = chat.messages, None
    if asked and asked[-1]["role"] == "assistant":
        *asked, reply = asked
    has_question = any(message["role"] != "system" for message in asked)
    expected = reply if reply and reply.get("content") != _NO_REPLY else None
    return Prompt(record.where, chat._replace(messages=asked if has_question else []), expected)


class _AnyShape(TaskChoice):
    """Texts and chats may be mixed, and a chat needs no reply."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._is_text = settings.names_columns

    def chat_columns(self, source: str, names: Iterable[str]) -> list[str]:
        spelled = {} if self._is_text else columns.spellings(names)
        telling = [each for each in _QUESTIONS if each in spelled][:1] or columns.shape_in(spelled)
        return [spelled[each] for each in dict.fromkeys([*telling, *spelled])] if telling else []

    def fields_to_read(self, chat: dict[str, Any]) -> dict[str, Any]:
        """A record that training would leave out as bad is answered like any other."""
        verdicts = (*columns.LABELS, *columns.WEIGHTS)
        return {key: cell for key, cell in chat.items() if columns.standard_name(key) not in verdicts}

    def admit(self, task: str, where: str) -> None:
        pass

    def reworded(self, error: UserError) -> UserError:
        if isinstance(error, MissingColumn) and not self._is_text:
            return UserError(
                f"{error.where} has no column 'prompt', 'question', 'instruction', 'messages' or 'text'; it "
                f"has {error.listed}. Choose with --column or --template."
            )
        return error


def _prompts_in(corpus: Corpus) -> Iterator[Prompt]:
    for place, item in corpus.located():
        if isinstance(item, ChatRecord):
            yield prompt_of_record(item)
        elif isinstance(item, str):
            yield prompt_of_text(place, item)
        else:
            lines = lines_of(place, item)
            yield from (prompt_of_text(where, line.rstrip()) for where, line in lines if line.strip())
