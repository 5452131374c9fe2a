"""Finds the replies in a rendered chat, by asking the template where it would have the model go on."""

import re
import secrets
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from llmhip._chat.reply_contents import left_out
from llmhip._chat.template import EXCHANGE, BadChat, Chat, ChatTemplate, Refused, any_of

_LANDMARK = "x" + secrets.token_hex(8)
_AT_A_TIME = 12


class Reply(NamedTuple):
    number: int  # of its message, from 0
    start: int
    end: int  # after the end of its turn
    follows_prompt: bool  # whether the text before it is what the model would be given


class ReplyFinder:
    """`ends` are those of the `special` tokens that may end a turn. No message may hold one."""

    def __init__(self, template: ChatTemplate, special: Iterable[str], ends: Iterable[str]) -> None:
        self._template, self._end = template, any_of(ends)
        self._word = re.compile(rf"{any_of(special).pattern}|<[^<>\s]*>|\w+|\W")

    def all_in(self, chat: Chat, text: str) -> Iterator[Reply]:
        """In a long chat's text, they are found a few at a time, so that the work grows with its length."""
        indices = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        done = reached = 0
        while len(indices) > _AT_A_TIME and done < len(indices):
            replies = self._by_excerpt(chat, text, indices, done, reached)
            if not replies:  # the template may number the turns
                break
            yield from replies
            done, reached = done + len(replies), replies[-1].end
        for index in indices[done:]:
            reply = self.find(chat, index, text)
            if reply.start < reached and chat.messages[index - 1]["role"] != "assistant":
                raise _lost(index)
            reached = reply.end
            yield reply

    def find(self, chat: Chat, index: int, text: str) -> Reply:
        prompt = self.prompt(chat, index)
        follows_prompt = text.startswith(prompt)
        start = len(prompt) if follows_prompt else self._start(chat, index, text)
        end = self._end_from(start, chat, index, text)
        if end <= start:
            raise _lost(index)
        return Reply(index, start, end, follows_prompt)

    def prompt(self, chat: Chat, index: int) -> str:
        if not index:  # many templates cannot render an empty conversation
            return self._render(_with_landmark(chat, 0)).partition(_LANDMARK)[0]
        return self._template.render(*chat.up_to(index), add_generation_prompt=True)

    def _by_excerpt(self, chat: Chat, text: str, indices: list[int], done: int, reached: int) -> list[Reply]:
        """The next few after the first `done`, which end at `reached`. Empty if their text differs."""
        messages, previous = chat.messages, indices[max(done - 1, 0)]
        wanted, later = indices[done : done + _AT_A_TIME], indices[done + _AT_A_TIME :]
        stop = later[0] if later else len(messages)
        # Templates treat the last reply and the last question apart, so those that are cut off get stand-ins.
        asks_again = any(message["role"] == "user" for message in messages[stop:])
        stand_ins = [EXCHANGE[1], EXCHANGE[0]] if asks_again else []
        excerpt = chat._replace(messages=messages[: indices[0]] + messages[previous:stop] + stand_ins)
        skipped = previous - indices[0]
        try:
            short = self._render(excerpt)
            start = self.find(excerpt, indices[0], short).end if done else 0
            found = [self.find(excerpt, index - skipped, short) for index in wanted]
        except (BadChat, Refused):
            return []
        if not text.startswith(short[start : found[-1].end], reached):
            return []
        shift = reached - start
        return [
            Reply(each.number + skipped, each.start + shift, each.end + shift, each.follows_prompt)
            for each in found
        ]

    def _start(self, chat: Chat, index: int, text: str) -> int:
        """For a prompt that `text` has rewritten. The two are compared from the last message's end on."""
        if not index:
            raise _lost(index)
        marked = _with_landmark(chat, index - 1)
        _, found, header = self.prompt(marked, index).rpartition(_LANDMARK)
        rest = self._render(marked).rpartition(_LANDMARK)[2]
        for word in self._word.finditer(header):  # which may hold more than a reply does, such as <think>
            if not rest.startswith(word[0]):
                break
            rest = rest.removeprefix(word[0])
        if not (found and text.endswith(rest)):
            raise _lost(index)
        return len(text) - len(rest)

    def _end_from(self, start: int, chat: Chat, index: int, text: str) -> int:
        if self._template.turn_ends:
            so_far = text if index + 1 == len(chat.messages) else ""
            if not so_far and "tool_calls" in chat.messages[index]:  # which may have their own end token
                so_far = self._render(chat.up_to(index + 1))
            limit = len(so_far) if so_far and text.startswith(so_far) else 0
            ends = (found.end() for found in self._end.finditer(text, start, limit or len(text)))
            first = next(ends, limit)
            if not limit:
                return first
            # Its reasoning may end in the same token as a turn does.
            reply = chat.messages[index]
            return next((end for end in (first, *ends, limit) if not left_out(reply, text[start:end])), first)
        # Only plain text ends a turn.
        closing = self._template.render(EXCHANGE).rpartition(EXCHANGE[1]["content"])[2]
        rest = self._render(_with_landmark(chat, index)).rpartition(_LANDMARK)[2]
        if not text.endswith(rest):
            raise _lost(index)
        return len(text) - len(rest.removeprefix(closing.rstrip() or closing))

    def _render(self, chat: Chat) -> str:
        return self._template.render(*chat)


def _with_landmark(chat: Chat, index: int) -> Chat:
    messages = list(chat.messages)
    messages[index] = {key: value for key, value in messages[index].items() if key != "tool_calls"}
    messages[index]["content"] = _LANDMARK
    return chat._replace(messages=messages)


def _lost(index: int) -> BadChat:
    return BadChat(
        f"has a reply, message {index + 1}, that the model's chat template does not write as a turn of its "
        "own. Have the user and the assistant take turns."
    )
