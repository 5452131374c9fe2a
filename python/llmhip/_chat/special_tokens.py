"""Tells the special tokens that a template wrote from those typed in a message, which must stay text.

Here any added token that the template writes counts as special, even if the tokenizer does not call it so.
"""

import json
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate, count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, processors

from llmhip._chat.reasoning import THINK, tags_of
from llmhip._chat.template import EXCHANGE, BadChat, Chat, ChatTemplate, Message, Refused, any_of
from llmhip._chat.tool_calls import ToolCalls
from llmhip._formats.tokenizer import Tokenizer
from llmhip._tokenizers.tokenizer_files import TokenizerFiles
from llmhip._tokenizers.word_cache import WordCache

_TAG, _EMPTY_ELEMENT = re.compile(r"</?\w+>"), re.compile(r"<(\w+)>\s*</\1>")
_USUAL_SPELLING = re.compile(r"<\|.*\|>")
_RARE_LETTERS = 0x20000  # which no filter of a template trims or escapes
_SECRET = secrets.token_hex(8)  # so no text holds an alias


class Disguised(NamedTuple):
    """A chat in which no special token can start or end, as other characters stand in for their edges."""

    chat: Chat
    originals: dict[int, int]


class Encoded(NamedTuple):
    ids: NDArray[np.uint32]
    offsets: NDArray[np.intp]  # where each token starts and ends
    cuts: list[int]  # where each part starts, and where the last ends, on the same scale


class SpecialTokens:
    """Those of one tokenizer and its chat template."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, stop_ids: list[int]) -> None:
        self._backend = backend = TokenizerFiles(tokenizer.files).new_backend()
        sources, frames = "".join(template.sources), _frames(template)

        def frames_turns(token: AddedToken) -> bool:
            return token.special or bool(_USUAL_SPELLING.fullmatch(token.content)) or is_in(token, frames)

        def is_in(token: AddedToken, text: str) -> bool:
            return bool(re.match(r"[^\w\s]", token.content)) and token.content in text

        added = backend.get_added_tokens_decoder()
        special = {id_: each for id_, each in added.items() if frames_turns(each) or is_in(each, sources)}
        self.texts = {id_: token.content for id_, token in special.items()}
        self.pattern = any_of(self.texts.values())
        self._edges = sorted({text[end] for text in self.texts.values() for end in (0, -1)})
        self._edges_in_json = [json.dumps(edge, ensure_ascii=False)[1:-1] for edge in self._edges]
        # Such as <think>, which a model writes itself and a template looks for.
        framing = {token.content for token in special.values() if frames_turns(token)}
        in_replies = map(template.text_of, reply_tokens(template) - {*stop_ids})
        words = {*_TAG.findall(sources), *self.texts.values()} - framing
        self._reply_words = any_of({*words, *in_replies, THINK.open, THINK.close})

        # From here the backend encodes a special token as plain text, and gives its id only for its alias.
        self._aliases = {text: f"\0{_SECRET}{id_}\0" for id_, text in self.texts.items()}
        backend.add_special_tokens([AddedToken(text, special=True) for text in self._aliases])
        backend.add_tokens([
            AddedToken(self._aliases[each.content], lstrip=each.lstrip, rstrip=each.rstrip, normalized=False)
            for each in special.values()
        ])  # fmt: skip
        backend.encode_special_tokens = True
        backend.post_processor = processors.Sequence([])  # it would trim the offsets
        aliased = {token.content: id_ for id_, token in backend.get_added_tokens_decoder().items()}
        self._ids = np.arange(backend.get_vocab_size(), dtype=np.uint32)  # what each token stands for
        self._ids[[aliased[self._aliases[text]] for text in self.texts.values()]] = list(self.texts)
        # Two kinds need a second look: a special token that still got its id, and an alias that eats spaces.
        stripping = (each.content for each in special.values() if each.lstrip or each.rstrip)
        self._is_doubtful = np.zeros(len(self._ids), bool)
        self._is_doubtful[[*self.texts, *(aliased[self._aliases[text]] for text in stripping)]] = True
        self._alias, self._words = any_of(self._aliases.values()), WordCache(backend)

    def disguise(self, chat: Chat) -> Disguised:
        """Character by character, since a template may join two halves of a special token."""
        used = json.dumps(chat, ensure_ascii=False)
        if not any(spelling in used for spelling in self._edges_in_json):
            return Disguised(chat, {})
        unused = (code for code in count(_RARE_LETTERS) if chr(code) not in used)
        table = dict(zip(map(ord, self._edges), unused, strict=False))

        def hidden(value: Any) -> Any:
            if isinstance(value, dict):
                return {key if key.isidentifier() else hidden(key): hidden(value[key]) for key in value}
            if isinstance(value, list):
                return list(map(hidden, value))
            return value.translate(table) if isinstance(value, str) else value

        def message_hidden(message: Message) -> Message:
            kept = {"role": message["role"]}
            if message["role"] == "assistant" and "content" in message:
                parts = self._reply_words.split(message["content"])
                kept["content"] = "".join(part if i % 2 else hidden(part) for i, part in enumerate(parts))
            return dict(hidden(message)) | kept

        disguised = Chat(list(map(message_hidden, chat.messages)), hidden(chat.tools), hidden(chat.variables))
        return Disguised(disguised, {stand_in: original for original, stand_in in table.items()})

    def encode(self, parts: Iterable[str], originals: dict[int, int]) -> Encoded:
        """Of the parts as one text. Only the special tokens that are not disguised get their ids."""
        texts = [self.pattern.sub(lambda found: self._aliases[found[0]], part) for part in parts]
        text = "".join(texts).translate(originals) if originals else "".join(texts)
        ids, offsets = self._words.encode(self._alias.split(text))
        for index in self._is_doubtful[ids].nonzero()[0].tolist():
            id_, (start, end) = int(ids[index]), offsets[index].tolist()
            if id_ not in self.texts:
                start = text.index("\0", start)  # past any spaces that it swallowed
                offsets[index] = start, start + 1
            elif self.texts[id_] in text[start:end]:
                raise BadChat(
                    f"holds {self.texts[id_]}, which this tokenizer cannot encode as plain text. Remove it."
                )
        return Encoded(self._ids[ids], offsets, list(accumulate(map(len, texts), initial=0)))


def reply_tokens(template: ChatTemplate) -> set[int]:
    """The added tokens that mark reasoning and tool calls within a reply, and that frame no turn."""
    tags = tags_of(template)
    in_calls = ToolCalls(template).tokens - {*template.tokens_in(_frames(template))}
    return in_calls | {*template.tokens_in(tags.open + tags.close)}


def _frames(template: ChatTemplate) -> str:
    """What the template writes around turns of each role."""
    asked, replied = EXCHANGE
    text = ""
    for before, after in [([], []), ([asked | {"role": "system"}], []), ([], [asked | {"role": "tool"}])]:
        with suppress(Refused):
            text += template.render([*before, asked, replied, *after, asked])
    return _EMPTY_ELEMENT.sub("", text)
