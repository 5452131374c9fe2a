"""From preferences to a training and a validation split. Each becomes two records: chosen, then rejected."""

from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import compress, islice

import numpy as np

from llmhip._chat.encoder import TYPED_SPECIAL_TOKENS, ChatEncoder, EncodedChat
from llmhip._chat.template import Chat
from llmhip._formats.record_shards import SCORED, Marked
from llmhip._holdout.chat_groups import prompt_key
from llmhip._holdout.holding_out import Part
from llmhip._holdout.pair_groups import USUAL_VAL_PAIRS, ways_to_hold_out
from llmhip._holdout.spool import Span, Spool
from llmhip._prepare.chat_splitting import ChatSplitter
from llmhip._prepare.chats import NOTHING_TO_SCORE, Read, Tally, encoded_in_order, naming, read_replies
from llmhip._prepare.splitting import Inputs
from llmhip._records.chat_records import ChatRecord
from llmhip._records.preferences import Texts, has_rejected_reply, is_plain_text, read_texts, shared_length
from llmhip._records.records import Template
from llmhip._records.settings import Settings
from llmhip._tokenizers.encoder import Encoder

_LEAST_VAL_PAIRS = 4  # unless the user asks for fewer
_NO_CHAT = Chat([])


class PreferenceTally(Tally):
    """Here `seq_len` limits the tokens of a prompt with its reply, and what is past it is cut off."""

    def __init__(self, encoder: ChatEncoder, seq_len: int, settings: Settings) -> None:
        super().__init__(encoder, seq_len)
        self._uses_template, self._cells = settings.chat_template != "none", Template(settings)
        self._plain = Encoder(encoder.tokenizer, settings.markers)

    def encoded(self, given: Iterable[ChatRecord]) -> Iterator[tuple[Read, list[Marked]]]:
        """The chat that comes with each pair is its prompt alone."""
        plain: deque[Texts | None] = deque()  # of the records that have been read ahead

        def sides(record: ChatRecord) -> list[Read]:
            is_plain = not self._uses_template or is_plain_text(record.fields)
            with naming(record):
                plain.append(read_texts(record, self._cells) if is_plain else None)
            if is_plain or not has_rejected_reply(record.fields):
                return [Read(record, _NO_CHAT, has_blank=False)] * 2
            return [read_replies(record, "chosen"), read_replies(record, "rejected")]

        reads = encoded_in_order(self._encoder, (side for record in given for side in sides(record)))
        for chosen, rejected in zip(reads, reads, strict=True):
            read, texts = chosen[0], plain.popleft()
            with naming(read.record):
                pair, remarks = self._of_texts(texts) if texts else self._of_chats(chosen, rejected)
            pair, more = self._cut_pair(pair) if pair else ([], [])
            self._remarks.add(remarks + more, read.record.where)
            if pair:
                yield read._replace(chat=_prompt_of_texts(texts) if texts else _prompt_of(read.chat)), pair

    def notes(self) -> list[str]:
        advice = "If the prompts are already formatted, give --chat-template none, and name the --task."
        return super().notes() + [advice] * (TYPED_SPECIAL_TOKENS in self._remarks)

    def _of_chats(self, *sides: tuple[Read, EncodedChat | None]) -> tuple[list[Marked], list[str]]:
        pair, remarks = [], []
        for read, encoded in sides:
            if not any(message["role"] == "assistant" for message in read.chat.messages):
                return [], [NOTHING_TO_SCORE]
            encoded = encoded or self._encoder.encode(read.chat)
            scored = (tokens for tokens, _ in encoded.records if tokens.max(initial=0) >= SCORED)
            match list(islice(scored, 2)):
                case []:
                    return [], [NOTHING_TO_SCORE]
                case [tokens]:
                    pair.append(tokens)
                    remarks += encoded.remarks
                case _:
                    return [], ["Left out, as the model's chat template cannot write its replies in one text"]
        chosen, rejected = (_prompt_of(read.chat) for read, _ in sides)
        return pair, remarks + ["Kept, though its two chats have different prompts"] * (chosen != rejected)

    def _of_texts(self, texts: Texts) -> tuple[list[Marked], list[str]]:
        """Both replies start at the first token that differs from the prompt's own in either."""
        if not all(text.strip() for text in texts):
            return [], [NOTHING_TO_SCORE]
        prompt, *wholes = (self._plain.encode_prompt(texts.prompt + text) for text in ("", *texts[1:]))
        start = max(min(shared_length(prompt, whole) for whole in wholes), 1)
        end = self._plain.tokenizer.end_of_text
        pair = [np.array(whole + [end] * (whole[-1] != end), np.uint32) for whole in wholes]
        for tokens in pair:
            tokens[start:] |= SCORED
        return pair, ["Read as plain text, as it has no prompt of its own"] * self._uses_template

    def _cut_pair(self, pair: list[Marked]) -> tuple[list[Marked], list[str]]:
        if not (pair := _up_to_last_targets(pair)):
            return [], [NOTHING_TO_SCORE]
        if np.array_equal(pair[0], pair[1]):
            return [], ["Left out, as its two replies are the same"]
        for tokens in pair:
            self.digest.update(tokens.data)
        self.needed_seq_len = max(self.needed_seq_len, longest := max(map(len, pair)))
        if not 0 < self._seq_len < longest:
            return pair, []
        pair = _up_to_last_targets([tokens[: self._seq_len] for tokens in pair])
        if not pair or np.array_equal(pair[0], pair[1]):
            return [], [f"Left out, as its replies do not differ within {self._seq_len:,} tokens"]
        return pair, [f"Cut at {self._seq_len:,} tokens"]


def _up_to_last_targets(pair: list[Marked]) -> list[Marked]:
    """Empty if either has none."""
    targets = [np.flatnonzero(tokens >= SCORED) for tokens in pair]
    return (
        [tokens[: at[-1] + 1] for tokens, at in zip(pair, targets, strict=True)]
        if all(map(len, targets))
        else []
    )


def _prompt_of(chat: Chat) -> Chat:
    is_scored = [each["role"] == "assistant" and each.get("weight") != 0 for each in chat.messages]
    return chat.up_to(is_scored.index(True))


def _prompt_of_texts(texts: Texts) -> Chat:
    return Chat([{"role": "user", "content": texts.prompt}])


class PreferenceSplitter(ChatSplitter):
    """No prompt is on both sides."""

    _is_paired = True

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        self._prompts = array("Q")  # of each pair, validation's first
        if inputs.settings.chat_template == "none":  # then the model gets none either
            self.tokenizer, self._notes = inputs.tokenizer, list(inputs.sides.notes)

    def _new_tally(self) -> Tally:
        return PreferenceTally(self._chats, self._seq_len, self._settings)

    def _relate(self, chat: Chat, records: int) -> None:
        self._prompts.append(prompt_key(chat.messages))

    def _hold_out(self, text: Spool, encoder: Encoder, most: int) -> list[Part]:
        prompts, fraction = np.array(self._prompts, np.uint64), self._settings.val_fraction
        if fraction == 0:
            return []
        wanted = (
            min(len(prompts) // 10, USUAL_VAL_PAIRS) if fraction is None else round(fraction * len(prompts))
        )
        is_held = np.zeros(len(prompts), bool)
        if fraction or wanted >= _LEAST_VAL_PAIRS:
            for rows, _ in islice(ways_to_hold_out(np.c_[prompts, prompts], wanted), 1):
                is_held[rows] = True
        if not is_held.any():
            self._notes.append("There is no validation: the prompts are too few to hold any out.")
        return [Part(span, is_record=True) for span in compress(text.documents(), is_held.repeat(2))]

    def _overlap(self, text: Spool, given: Spool, encoder: Encoder) -> list[Span]:
        held, others = np.split(np.array(self._prompts, np.uint64), [sum(given.counts) // 2])
        if (is_held := np.isin(others, held)).any():
            self._notes.append(
                f"Left {is_held.sum():,} pairs out of training, as validation has their prompts."
            )
        return list(compress(text.documents(), is_held.repeat(2)))
