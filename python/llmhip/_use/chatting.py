"""`llmhip chat`: a conversation with one trainer, which keeps the keys and values of what has been said."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from llmhip._base.errors import UserError
from llmhip._base.terminal import print_note
from llmhip._chat.template import BadChat, Chat, Message
from llmhip._records.chat_records import ChatRecord, read_chat
from llmhip._tokenizers.encoder import Markers
from llmhip._trainer import Dialogue
from llmhip._use.inference import Computing, open_runner
from llmhip._use.replying import Replier, read_tools
from llmhip._use.sampling import drawing_flags

_USUAL_WINDOW = 4096  # memory grows with it, and a context of 131,072 is common


class Conversation:
    """Close it, or use it in a `with` block. `messages` are those that the model still remembers."""

    def __init__(
        self,
        model: str,
        *,
        system: str | None = None,
        tools: Path | Sequence[dict[str, Any]] = (),
        chat_template_kwargs: dict[str, Any] | None = None,
        date: str | None = None,
        tokens: int = 1024,
        temperature: float = 0.7,
        seq_len: int | None = None,
        past_end: bool = False,
        markers: Markers = "text",
        on_note: Callable[[str], None] | None = None,
        is_one_reply: bool = False,
        **settings: Any,
    ) -> None:
        computing = Computing.taken_from(settings)
        self.messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self._tokens, self._window, self._is_one_reply = tokens, seq_len, is_one_reply
        self._tools, self._variables = read_tools(tools), chat_template_kwargs
        self._drawing = drawing_flags(temperature, **settings)
        self._note = on_note or print_note
        self._trainer: Dialogue | None = None
        self._is_replying = False
        with ExitStack() as stack:
            self._runner = runner = stack.enter_context(open_runner(model, computing, note=self._note))
            runner.require_context(seq_len)
            self._replier = Replier(runner, date, markers, past_end, self._note)
            self._stack, self.is_open = stack.pop_all(), True
        if not self._replier.has_template:
            self._note(
                f"{model} has no chat template, so it may never have learned to reply. Using a plain one."
            )

    def __enter__(self) -> "Conversation":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.is_open = False
        self._stack.close()

    def reply(self, prompt: str | Sequence[Message]) -> Iterator[str]:
        """Yields the reply to a message, or to a list of them, as it is generated."""
        if not self.is_open:
            raise UserError("the conversation is closed. Start another.")
        if not isinstance(prompt, Iterable):
            raise UserError(f"the message is {prompt!r:.40}. Give a string, or a list of messages.")
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        try:
            chat = read_chat(ChatRecord("", {"messages": self.messages + asked}, is_columnar=False))
            self.messages, ids = self._fitted(chat.messages)
        except BadChat as error:
            raise UserError(f"the conversation {error}") from error
        self.messages.append(reply := {"role": "assistant", "content": ""})
        for text in self._replier.decode(self._draw(ids)):
            reply["content"] += text
            yield text

    def clear(self) -> None:
        """Forgets all but the system message."""
        self.messages = _system_in(self.messages)

    def _encode(self, messages: list[Message]) -> list[int]:
        return self._replier.encode(Chat(messages, self._tools, self._variables))

    def _fitted(self, messages: list[Message]) -> tuple[list[Message], list[int]]:
        """Forgetting costs the whole cache, so it frees half of the window at once."""
        ids, context = self._encode(messages), self._runner.config.context
        needed = len(ids) + self._tokens
        usual = (
            needed if self._is_one_reply else max(_USUAL_WINDOW, len(ids) + min(self._tokens, _USUAL_WINDOW))
        )
        window, forgotten = self._window or min(usual, context), 0
        if len(ids) + min(self._tokens, window // 4) > window:
            while len(ids) > window // 2 and (shorter := _without_first_exchange(messages)):
                forgotten += len(messages) - len(shorter)
                messages, ids = shorter, self._encode(shorter)
        if not 0 < len(ids) < window:
            way_out = "Shorten it, or raise --seq-len." if window < context else "Shorten it."
            raise UserError(
                f"the message takes {len(ids):,} tokens, but the context window holds {window:,}. {way_out}"
            )
        self._runner.require_in_vocabulary(max(ids), "the conversation")
        if forgotten:
            self._note(
                f"The context window of {window:,} tokens is full, so the oldest "
                f"{forgotten} messages are forgotten."
            )
        self._window = window
        return messages, ids

    def _draw(self, ids: list[int]) -> Iterator[int]:
        try:
            with self._runner.naming_the_origin():
                trainer = self._trainer = self._trainer or self._start()
                if self._is_replying:  # the caller left the last reply unread
                    next((event for event in trainer.events if event["event"] == "reply"), None)
                trainer.send(",".join(map(str, ids)))
                self._is_replying = True
                for event in trainer.events:
                    if event["event"] == "reply":
                        break
                    if event["event"] == "token":
                        yield event["token"]
                else:
                    raise UserError("the trainer ended in the middle of a reply. Start another conversation.")
        except (UserError, KeyboardInterrupt):
            self.close()
            raise
        self._is_replying = False
        if not event["stopped"]:
            limit = "--tokens" if event["tokens"] >= self._tokens else "--seq-len"
            self._note(f"The reply was cut off after {event['tokens']:,} tokens, at the limit of {limit}.")

    def _start(self) -> Dialogue:
        flags = self._replier.flags(self._window or 0, self._tokens) | self._drawing
        command = self._runner.command(flags, "--converse")
        return self._stack.enter_context(closing(Dialogue(command, self._runner.scratch)))


def one_reply(model: str, prompt: str | Sequence[Message], **settings: Any) -> Iterator[str]:
    with Conversation(model, is_one_reply=True, **settings) as conversation:
        yield from conversation.reply(prompt)


def _system_in(messages: list[Message]) -> list[Message]:
    return [message for message in messages[:1] if message["role"] == "system"]


def _without_first_exchange(messages: list[Message]) -> list[Message]:
    """The system message stays. Empty if there is only one exchange."""
    asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
    return _system_in(messages) + messages[asked[1] :] if asked[1:] else []
