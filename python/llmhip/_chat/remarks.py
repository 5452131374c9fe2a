"""Names the parts of a chat that its template silently leaves out."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from llmhip._chat.reasoning import KEY
from llmhip._chat.template import Chat, ChatTemplate, Refused

_CHECKED_KEYS = {"role", "content", "tool_calls", "weight", "unscored", KEY}  # where replies are scored
_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt"}  # which a chat cannot set


def passed_over(template: ChatTemplate, chat: Chat, is_the_same: Callable[[Chat], bool]) -> Iterator[str]:
    """`is_the_same` tells whether another chat has this one's text."""
    for name in chat.variables or ():
        if name not in template.words or name in _OWN_VARIABLES:
            yield f"The model's chat template does not take the variable {name[:40]!r}"
    keys = {key for message in chat.messages for key in message} - _CHECKED_KEYS
    for key in sorted(keys - template.words):
        yield f"The model's chat template leaves out the message key {key[:40]!r}"
    for what, without in _parts_of(chat, sorted(keys & template.words)):
        with suppress(Refused):
            if is_the_same(without):
                yield f"The model's chat template leaves out {what}"


def _parts_of(chat: Chat, keys: list[str]) -> Iterator[tuple[str, Chat]]:
    """Each with a chat that differs only in that."""
    if chat.tools:
        yield "the list of tools", chat._replace(tools=None)
    for role, what in (("system", "the system message"), ("tool", "what a tool returned")):
        messages = [each | {"content": ""} if each["role"] == role else each for each in chat.messages]
        if messages != chat.messages:
            yield what, chat._replace(messages=messages)
    for key in keys:
        messages = [each | {key: None} for each in chat.messages]
        yield f"the message key {key!r}", chat._replace(messages=messages)
