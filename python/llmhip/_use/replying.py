"""What `chat` and `generate` share: a chat becomes token ids, and the ids of its reply become text."""

import datetime
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from llmhip._base.errors import UserError
from llmhip._chat.encoder import ChatEncoder
from llmhip._chat.template import EXCHANGE, BadChat, Chat, Tools
from llmhip._records.chat_records import ChatRecord, read_chat
from llmhip._tokenizers.encoder import Encoder, Markers
from llmhip._use.inference import Runner
from llmhip._use.sampling import as_text


class Replier:
    def __init__(
        self, runner: Runner, date: str | None, markers: Markers, past_end: bool, note: Callable[[str], None]
    ) -> None:
        today = datetime.date.fromisoformat(date) if date else None
        self._encoder, self._note = ChatEncoder(runner.tokenizer, today, markers), note
        self._pieces = Encoder(runner.tokenizer).whole_pieces()
        self._remarked: set[str] = set()
        self._stop_ids = [id_ for id_ in self._encoder.stop_ids if id_ < runner.config.vocab and not past_end]
        # Where the template puts a space before a reply, the model generates it too.
        self._space = " " * (f" {EXCHANGE[1]['content']}" in self._encoder.template.render(EXCHANGE))
        self.has_template = not self._encoder.had_no_template

    def encode(self, chat: Chat) -> list[int]:
        """Up to where the reply starts."""
        ids, remarks = self._encoder.encode_prompt(chat)
        for remark in sorted({*remarks} - self._remarked):
            self._note(f"{remark}.")
        self._remarked.update(remarks)
        return ids

    def flags(self, window: int, tokens: int) -> dict[str, object]:
        """For the trainer's --converse."""
        stops = ",".join(map(str, self._stop_ids)) or None
        return {"-b": 1, "-t": window, "-g": tokens + 1, "--stop-tokens": stops}

    def decode(self, ids: Iterable[int], follows_template: bool = True) -> Iterator[str]:
        """As they come, in whole characters."""
        for index, text in enumerate(
            as_text((id_ for id_ in ids if id_ not in self._stop_ids), self._pieces)
        ):
            if text := text.removeprefix(self._space) if follows_template and not index else text:
                yield text


def read_tools(tools: Path | Sequence[dict[str, Any]] | None) -> Tools:
    """As a record's are."""
    listed = tools.read_text("utf-8-sig", "replace") if isinstance(tools, Path) else list(tools or ())
    try:
        return read_chat(ChatRecord("", {"messages": EXCHANGE, "tools": listed}, is_columnar=False)).tools
    except BadChat as error:
        raise UserError(
            f"{tools if isinstance(tools, Path) else 'tools'}: must be a JSON list of objects."
        ) from error
