"""Which chats are related, so that training on one would give away the other's score.

Related chats have the same turns before a reply, the same prompt and reply, or the same long reply, under any
system prompt. What many different conversations share, such as a greeting or few-shot examples, is
boilerplate and relates nothing.
"""

import hashlib
import json
from array import array
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmhip._chat.reasoning import CLOSING_TAG
from llmhip._chat.template import Chat, Message
from llmhip._holdout.groups import Keys, Rows, linked, scrambled

Flags = NDArray[np.bool_]

_LONG_REPLY = 100  # characters. A shorter one, such as a label, may rightly answer unrelated prompts.
# Boilerplate is what over a twentieth of the conversations share, within these bounds.
_BOILERPLATE_SHARE, _LEAST_LIMIT, _MOST_LIMIT = 0.05, 2, 32
_MOST_VARIANTS = 64  # of one conversation, with other system prompts or other last replies


class Groups(NamedTuple):
    names: Keys  # of each record's group
    is_boilerplate: Flags  # a record that is nothing else, and stands whole in many others
    share_turns: bool  # as one group would otherwise hold most chats


class _Turns(NamedTuple):
    """An entry for each reply. The keys but the last leave out the system prompt."""

    chat: Rows
    context: Keys  # all that comes before the reply
    exchange: Keys  # the reply and its prompt
    reply: Keys  # if it is long, and otherwise the exchange
    so_far: Keys  # the chat up to the end of the reply

    @property
    def is_last(self) -> Flags:
        return np.diff(self.chat, append=-1).astype(bool)

    def is_outermost(self, stages: Keys) -> Flags:
        """For each chat, whether no chat goes on from the last of its stages."""
        return ~np.isin(stages[self.is_last], stages[~self.is_last])

    def count_conversations(self, keys: Keys, stages: Keys) -> Rows:
        """How many have each key. One is known by its last stage, so saving it turn by turn adds none."""
        distinct, numbers = np.unique(keys, return_inverse=True)
        _, conversations = np.unique(stages[self.is_last], return_inverse=True)
        uses = (numbers * len(conversations) + conversations[self.chat])[self.is_outermost(stages)[self.chat]]
        return np.bincount(np.unique(uses) // len(conversations), minlength=len(distinct))[numbers]

    def spread(self, keys: Keys) -> Rows:
        """How many conversations have each key. Variants count as one, unless they are very many."""
        variants = self.count_conversations(keys, self.so_far)
        return np.where(variants > _MOST_VARIANTS, variants, self.count_conversations(keys, self.context))

    def most_spread(self) -> int:
        """Of a key that is not boilerplate."""
        conversations = np.unique(self.context[self.is_last][self.is_outermost(self.context)])
        return int(np.clip(_BOILERPLATE_SHARE * len(conversations), _LEAST_LIMIT, _MOST_LIMIT))


class Relations:
    """Keeps 32 bytes of each reply. A chat may have become several records, which stay together."""

    def __init__(self) -> None:
        self._keys, self._turn_counts, self._record_counts = bytearray(), array("q"), array("q")

    def add(self, chat: Chat, records: int = 1) -> None:
        keys = _keys_of(chat)
        self._keys += b"".join(keys)
        self._turn_counts.append(len(keys))
        self._record_counts.append(records)

    def count_distinct(self) -> int:
        turns = self._turns()
        return len(np.unique(turns.so_far[turns.is_last]))

    def groups(self) -> Groups:
        turns = self._turns()
        own = turns.so_far[turns.is_last]
        kinds = (turns.context, turns.exchange, turns.reply)
        chats, keys = np.tile(turns.chat, len(kinds)), np.concatenate(kinds)
        spread = np.concatenate([turns.spread(kind) for kind in kinds])
        is_shared = _is_repeated(keys)

        def names_within(limit: int) -> Keys:
            links = is_shared & (spread <= limit)
            return linked(np.c_[np.r_[own, own[chats[links]]], np.r_[own, keys[links]]])[: len(own)]

        limit = usual = turns.most_spread()
        # Many stock phrases, each too rare to be boilerplate, can chain unrelated chats together.
        while _has_majority(names := names_within(limit)) and limit > _LEAST_LIMIT:
            limit = max(limit // 2, _LEAST_LIMIT)
        is_boilerplate = ~turns.is_outermost(turns.so_far)
        is_boilerplate[chats[spread <= limit]] = False
        return Groups(
            np.repeat(scrambled(names), self._record_counts),
            np.repeat(is_boilerplate, self._record_counts),
            limit < usual,
        )

    def repeating(self, given: int) -> Flags:
        """For each record after the first `given`, whether it would teach an exchange of one of those.

        Another reply to the same prompt, or the same reply to another, is what the user chose to train on.
        """
        turns = self._turns()
        is_given = np.cumsum(self._record_counts) <= given
        own = turns.so_far[turns.is_last]
        repeats = np.isin(own, own[is_given])
        telling = turns.exchange[is_given[turns.chat] & (turns.spread(turns.exchange) <= turns.most_spread())]
        repeats[turns.chat[np.isin(turns.exchange, telling)]] = True
        return np.repeat(repeats, self._record_counts)[given:]

    def _turns(self) -> _Turns:
        chats = np.repeat(np.arange(len(self._turn_counts)), self._turn_counts)
        return _Turns(chats, *np.frombuffer(self._keys, np.uint64).reshape(len(chats), -1).T)


def _is_repeated(keys: Keys) -> Flags:
    _, numbers, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.asarray(counts[numbers] > 1)


def _has_majority(names: Keys) -> bool:
    return bool(2 * np.unique(names, return_counts=True)[1].max() > len(names))


def prompt_key(messages: list[Message]) -> int:
    """The same under any system prompt."""
    texts = (_text_of(message).encode() for message in messages if message["role"] != "system")
    return int.from_bytes(_hash(*texts), "little")


def _keys_of(chat: Chat) -> list[bytes]:
    """For each reply, its keys in the order of `_Turns`. A chat with no reply is one turn."""
    setting, past, prompt, keys = _hash(repr(chat.tools).encode()), b"", b"", []
    for message in chat.messages:
        text = _text_of(message)
        said = _hash(message["role"].encode(), text.encode())
        if message["role"] == "system":
            setting = _hash(setting, said)
        elif message["role"] != "assistant":
            prompt = _hash(prompt, said)
        else:
            context, exchange = _hash(past, prompt, b"?"), _hash(prompt, said)
            past, prompt = _hash(past, exchange), b""
            keys.append(
                context + exchange + (said if len(text) >= _LONG_REPLY else exchange) + _hash(setting, past)
            )
    return keys or [4 * _hash(setting, prompt)]


def _text_of(message: Message) -> str:
    """Ignores case, spacing and reasoning, which a log keeps only for its latest reply."""
    words = CLOSING_TAG.split(str(message.get("content") or ""))[-1].casefold().split()
    calls = [
        json.dumps(call.get("function"), sort_keys=True, default=str)
        for call in message.get("tool_calls", [])
    ]
    return " ".join(words + calls)


def _hash(*parts: bytes) -> bytes:
    return hashlib.blake2b(b"\0".join(parts), digest_size=8).digest()
