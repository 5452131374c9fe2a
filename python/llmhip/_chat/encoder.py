"""A chat to ids: those of Transformers' apply_chat_template, except that a typed special token stays text."""

from collections.abc import Iterable
from datetime import date
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from llmhip._chat.layout import Layout, Layouter
from llmhip._chat.reasoning import ReasoningPlacer, has_reasoning
from llmhip._chat.remarks import passed_over
from llmhip._chat.replies import ReplyFinder
from llmhip._chat.special_tokens import SpecialTokens
from llmhip._chat.template import Chat, Refused
from llmhip._chat.tokenizer import for_chats
from llmhip._chat.tool_calls import ToolCalls
from llmhip._formats.record_shards import SCORED, Marked
from llmhip._formats.tokenizer import Tokenizer
from llmhip._tokenizers.encoder import Markers

TYPED_SPECIAL_TOKENS = "Special tokens typed in a message stay plain text"
_FOLDED = "The model's chat template takes no system message, so that text starts the first user message"
_BY_TURNS = "Split into one record for each reply, as the model's chat template rewrites earlier turns"
_AS_JSON = "A tool's result is written as JSON text, as the model's chat template takes no object or list"
_TURNED_ON = "Set enable_thinking, as the model's chat template turns reasoning off without it"


class Record(NamedTuple):
    tokens: Marked
    reply_ends: list[int]  # the number of tokens up to the end of each scored reply


class EncodedChat(NamedTuple):
    records: Iterable[Record]  # made as they are taken, and so may raise BadChat
    remarks: list[str]
    is_by_turns: bool


class _Rendered(NamedTuple):
    chat: Chat  # as the template got it
    text: str
    originals: dict[int, int]  # of the characters that are disguised in both
    remarks: list[str]


class ChatEncoder:
    """Each result comes with remarks, on what the template did not take as it was."""

    def __init__(self, tokenizer: Tokenizer, today: date | None = None, markers: Markers = "text") -> None:
        self.tokenizer, self.template, self.stop_ids, self.had_no_template = for_chats(tokenizer, today)
        self.arguments = tokenizer, self.template.today, markers  # that make another like it
        self._keeps_typed_as_text = markers == "text"
        self._reasoning, self._calls = ReasoningPlacer(self.template), ToolCalls(self.template)
        self._special = SpecialTokens(self.tokenizer, self.template, self.stop_ids)
        ends = [text for id_, text in self._special.texts.items() if id_ in self.stop_ids]
        finder = ReplyFinder(self.template, self._special.texts.values(), ends)
        self._layouter = Layouter(self.template, finder, self._reasoning, self._calls)

    def encode_prompt(self, chat: Chat) -> tuple[list[int], list[str]]:
        """Up to where the next reply starts."""
        rendered = self._render(chat, add_generation_prompt=True)
        return self._special.encode([rendered.text], rendered.originals).ids.tolist(), rendered.remarks

    def encode(self, chat: Chat) -> EncodedChat:
        """Each token that holds any of a scored reply or of its end is scored, in one record."""
        chat, text, originals, remarks = self._render(chat, add_generation_prompt=False)
        if whole := self._layouter.whole(chat, text):
            return EncodedChat([self._record(whole, originals)], remarks, is_by_turns=False)
        if self._keeps_typed_as_text and not originals:  # the whole text may lack a part that has one
            chat, originals = self._special.disguise(chat)
        records = (self._record(layout, originals) for layout in self._layouter.by_turns(chat))
        return EncodedChat(records, [*remarks, _BY_TURNS], is_by_turns=True)

    def texts(self, chat: Chat) -> tuple[list[str], list[str]]:
        """For learning a chat whole. There are several if one cannot hold all of its replies."""
        chat, text, _, remarks = self._render(chat, add_generation_prompt=False)
        is_plain = not any(has_reasoning(each) or "tool_calls" in each for each in chat.messages)
        if (is_plain and not self._reasoning.hides_empty_block(chat)) or self._layouter.whole(chat, text):
            return [text], remarks
        return [layout.text for layout in self._layouter.by_turns(chat)], [*remarks, _BY_TURNS]

    def _record(self, layout: Layout, originals: dict[int, int]) -> Record:
        text, replies = layout
        edges = accumulate([0, *chain(*replies), len(text)], max)
        ids, offsets, cuts = self._special.encode(
            (text[start:end] for start, end in pairwise(edges)), originals
        )
        started, ended = offsets[:, 0].searchsorted(cuts).tolist(), offsets[:, 1].searchsorted(cuts, "right")
        for part in range(1, len(cuts) - 1, 2):  # every second is scored
            if cuts[part] < cuts[part + 1]:
                ids[max(ended[part], 1) : started[part + 1]] |= SCORED
        return Record(ids, [started[part] for part in accumulate(map(len, replies))])

    def _render(self, chat: Chat, add_generation_prompt: bool) -> _Rendered:
        def render(chat: Chat) -> str:
            return self.template.render(*chat, add_generation_prompt=add_generation_prompt)

        remarks = []
        if not add_generation_prompt and (thinking := self._reasoning.turned_on(chat)):
            chat, remarks = thinking, [_TURNED_ON]
        if with_text := self._calls.with_results_as_text(chat):
            chat, remarks = with_text, [*remarks, _AS_JSON]
        chat = self._reasoning.place(chat)
        try:
            text = render(chat)
        except Refused as refusal:
            try:
                chat = _folded(chat)
                text, remarks = render(chat), [*remarks, _FOLDED]
            except Refused:
                raise refusal.as_bad_chat() from refusal
        remarks += passed_over(self.template, chat, lambda other: render(other) == text)
        disguised, originals = self._special.disguise(chat)
        if self._keeps_typed_as_text and disguised != chat:
            special_in, safe_text = self._special.pattern.findall, render(disguised)
            if special_in(safe_text) != special_in(text):
                return _Rendered(disguised, safe_text, originals, [*remarks, TYPED_SPECIAL_TOKENS])
        return _Rendered(chat, text, {}, remarks)


def _folded(chat: Chat) -> Chat:
    """With its system message at the start of the user's first, if it opens with those two."""
    match chat.messages:
        case [{"role": "system", "content": system}, {"role": "user"} as user, *rest]:
            content = "\n\n".join(filter(None, [system, user["content"]]))
            return chat._replace(messages=[user | {"content": content}, *rest])
    return chat
