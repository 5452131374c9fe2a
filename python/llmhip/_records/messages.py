"""One message of a chat, from the forms that each tool gives it to the one that templates take."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from llmhip._chat.template import BadChat, Message
from llmhip._records.cells import decoded, is_blank
from llmhip._records.chat_shapes import MEDIA, REASONING, WEIGHTS
from llmhip._records.verdicts import switch

# Is told what is left of a message or a part, and which of them it is.
LeftOver = Callable[[dict[str, Any], str], None]
Span = tuple[int, int]

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
_USUAL_SPEAKERS = ("user", "assistant", "system", "human", "gpt")
_BODIES = ("content", "value", "tool_calls", "function_call")
_MASKS = ("masked", "rejected")  # which are true for what is not to be scored
_DETAILS = ("train_detail", "training_detail")
_KEYS = {"role", "from", "label", "mask", *_MASKS, *_BODIES, *WEIGHTS, *_DETAILS, *REASONING, *MEDIA}
_MEDIA_KEYS = set(MEDIA)
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = (*REASONING, "reasoning_text", "summary_text")
_MEDIA_PART = re.compile("image|audio|video|file|document")
_OPENS_OBJECTS = re.compile(r"""\s*\[?\s*\{\s*["']""")
_NAMES_A_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.IGNORECASE)


class _Part(NamedTuple):
    text: str
    is_reasoning: bool = False
    is_scored: bool = True


def role_of(value: Any) -> str | None:
    keys = _respelled(value) if isinstance(value, dict) else {}
    return _ROLES.get(str(keys.get("role", keys.get("from"))).strip().casefold())


def is_message(value: Any) -> bool:
    """Data that a model is to extract may have a `role` or a `from` too."""
    return bool(role_of(value)) and not _respelled(value).keys().isdisjoint(_BODIES)


def messages_in(cell: Any) -> list[Any] | None:
    """Of a cell that may hold either text or messages. None if it is text."""
    match decoded(cell) if may_spell_messages(cell) else cell:
        case [first, *_] as messages if is_message(first):
            return list(messages)
        case message if is_message(message):
            return [message]
    return None


def record_in(cell: Any) -> dict[str, Any] | None:
    """Of a cell that may hold a chat: its messages, or a whole record. None if it is text."""
    match decoded(cell) if may_spell_messages(cell) else cell:
        case [first, *_] as messages if is_message(first):
            return {"messages": messages}
        case {"messages": [first, *_]} | {"conversations": [first, *_]} as record if is_message(first):
            return dict(record)
    return None


def may_spell_messages(cell: Any) -> bool:
    """A quick look, as it takes much memory to parse a long text."""
    return isinstance(cell, str) and bool(_OPENS_OBJECTS.match(cell) and _NAMES_A_ROLE.search(cell))


def refuse_media(what: str) -> NoReturn:
    raise BadChat(
        f"has {what}, and llmhip reads only text, so the model would learn to answer about what it never "
        "saw. Remove those records, or the key if the replies do not depend on it."
    )


def read_message(given: Any, name: str, left_over: LeftOver) -> Message:
    """Keys that are unknown here stay in it, as a template may read them."""
    if type(given) is dict and len(given) == 2:  # most are only a role and a text, which need no more
        speaker, text = given.get("role", given.get("from")), given.get("content", given.get("value"))
        if type(text) is str and speaker in _USUAL_SPEAKERS:
            return {"role": _ROLES[speaker], "content": text}
    message = _respelled(given) if isinstance(given, dict) else {}
    if not message.keys() & {"role", "from"}:
        raise BadChat(f"has no 'role' or 'from' in {name}. Correct or remove it.")
    speaker = str(message.pop("role" if "role" in message else "from")).strip().casefold()
    if speaker not in _ROLES:
        raise BadChat(f"has the role {speaker[:40]!r} in {name}. Make it system, user, assistant or tool.")
    message = {"role": _ROLES[speaker], **message}
    for key in sorted(message.keys() & _MEDIA_KEYS):
        if not is_blank(message.pop(key)):
            refuse_media(f"{key!r} in {name}")
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    _read_calls(message, speaker, name)
    if "content" not in message and "tool_calls" not in message:
        raise BadChat(f"has no 'content' in {name}. Correct or remove it.")
    if message["role"] == "assistant":
        _read_reply(message, name, left_over)
    else:
        _read_prompt(message, name, left_over)
    return message


def text_of(content: Any, name: str, left_over: LeftOver) -> str:
    """Of what is never a reply."""
    parts = _parts(content, name, left_over)
    if any(part.is_reasoning for part in parts):
        raise BadChat(f"has reasoning in {name}, which is not a reply. Move it to the reply.")
    return "".join(part.text for part in parts)


def _respelled(message: dict[str, Any]) -> dict[str, Any]:
    return {
        key.casefold() if str(key).casefold() in _KEYS else key: value
        for key, value in message.items()
        if value is not None
    }


def _read_prompt(message: Message, name: str, left_over: LeftOver) -> None:
    """Only replies are scored, so a mark that asks for more has no effect."""
    marks = {key: message.pop(key) for key in (*WEIGHTS, *_DETAILS) if key in message}
    asking = {key: value for key, value in marks.items() if switch(value) is not False}
    left_over(asking, f"a {message['role']} message")
    content = message.get("content", "")
    if not (message["role"] == "tool" and _is_result(content)):
        message["content"] = text_of(content, name, left_over)


def _read_reply(message: Message, name: str, left_over: LeftOver) -> None:
    is_scored = _is_scored(message, name)
    left_over({"unscored": message.pop("unscored", None)}, "a message")  # which only this function writes
    thoughts = [_parts(message.pop(key), name, left_over) for key in REASONING if key in message]
    parts = _parts(message.get("content", ""), name, left_over)
    thoughts.append([part for part in parts if part.is_reasoning])
    if is_scored and not all(part.is_scored for each in thoughts for part in each):
        raise BadChat(
            f"marks some reasoning in {name} as not to be learned. Remove it, or mark the whole reply."
        )
    texts = ("".join(part.text for part in each) for each in thoughts)
    if reasoning := "\n\n".join(dict.fromkeys(filter(str.strip, texts))):  # an API may give it under two keys
        message["reasoning_content"] = reasoning

    said = [part for part in parts if not part.is_reasoning]
    content = "".join(part.text for part in said)
    if "content" in message:
        message["content"] = content
    unscored = _merged(_unscored_parts(said) + _unscored_details(message, len(content), name))
    has_more = bool(reasoning) or "tool_calls" in message
    if not is_scored or (unscored == [(0, len(content))] and not has_more):
        message["weight"] = 0
    elif unscored:
        message["unscored"] = unscored


def _is_scored(holder: dict[str, Any], name: str) -> bool:
    """Takes the marks out of a reply or a part."""
    if "mask" in holder:
        raise BadChat(
            f"has a 'mask' in {name}, which tools read in opposite ways. Use 'train': true or false."
        )
    answers = []
    if switch(holder.get("label")) is not None:
        answers.append(switch(holder.pop("label")))
    for key in (key for key in (*WEIGHTS, *_MASKS) if key in holder):
        if (answer := switch(holder.pop(key))) is None:
            raise BadChat(f"has a {key!r} in {name} that is neither 0 nor 1. Make it one of them.")
        answers.append(not answer if key in _MASKS else answer)
    return all(answers)


def _unscored_parts(parts: list[_Part]) -> list[Span]:
    spans, start = [], 0
    for part in parts:
        if not part.is_scored:
            spans.append((start, start + len(part.text)))
        start += len(part.text)
    return spans


def _unscored_details(message: Message, length: int, name: str) -> list[Span]:
    """Axolotl lists ranges with their last character, and scores only those that say so."""
    key = next((key for key in _DETAILS if key in message), None)
    if not key or not (details := decoded(message.pop(key))):
        return []
    scored = []
    for detail in details if isinstance(details, list) else [details]:
        match detail:
            case {"begin_offset": int(first), "end_offset": int(last), "train": train} if 0 <= first <= last:
                scored += [(first, last + 1)] if switch(train) else []
            case _:
                raise BadChat(
                    f"has a {key!r} in {name} that is not a list of 'begin_offset', 'end_offset' and "
                    "'train'. Correct it."
                )
    edges = [0, *(min(edge, length) for span in _merged(scored) for edge in span), length]
    return list(zip(edges[::2], edges[1::2], strict=True))


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif start < end:
            merged.append((start, end))
    return merged


def _parts(content: Any, name: str, left_over: LeftOver) -> list[_Part]:
    match content:
        case list() if all(isinstance(part, dict) for part in content):
            return [each for part in content for each in _parts(part, name, left_over)]
        case dict():
            return [_part(_respelled(content), name, left_over)]
        case list() | None:
            raise _not_text(name)
    return [_Part(str(content))]


def _part(part: dict[str, Any], name: str, left_over: LeftOver) -> _Part:
    kind = part.pop("type", None)
    if media := next((key for key in (str(kind), *part) if _MEDIA_PART.search(key)), None):
        refuse_media(f"a part with {media[:40]!r} in {name}")
    if kind and kind not in (*_TEXT_PARTS, *_REASONING_PARTS):
        raise BadChat(f"has a part of the type {str(kind)[:40]!r} in {name}, which is not text. Remove it.")
    is_scored = _is_scored(part, name)
    key = next((key for key in ("text", kind, "content", "value", "summary") if key in part), None)
    if not key or (not kind and part.keys() != {"text"}):
        raise _not_text(name)
    text = "".join(inner.text for inner in _parts(part.pop(key), name, left_over))
    left_over(part, "a content part")
    return _Part(text, kind in _REASONING_PARTS, is_scored)


def _not_text(name: str) -> BadChat:
    return BadChat(f"has something other than text in {name}. Write it as a string, or remove it.")


def _is_result(content: Any) -> bool:
    """A tool may return any JSON, which is told from a list of parts by their types."""
    match content:
        case [{"type": "text" | "input_text" | "output_text", "text": str()}, *_]:
            return False
        case [{"type": "image_url" | "input_image"} | {"type": "image", "source": _}, *_]:
            return False
    return isinstance(content, dict | list)


def _read_calls(message: Message, speaker: str, name: str) -> None:
    calls = decoded(message.pop("tool_calls", None)) or []
    calls = calls if isinstance(calls, list) else [calls]
    older = decoded(message.pop("function_call", None))  # as OpenAI's API once had it
    if speaker == "function_call" and (older := decoded(message.pop("content", None))):
        message["content"] = ""
    for call in older if isinstance(older, list) else filter(None, [older]):
        calls.append({"type": "function", "function": call})
    if calls:
        message["tool_calls"] = [_call(decoded(call), name) for call in calls]


def _call(call: Any, name: str) -> dict[str, Any]:
    """OpenAI keeps the arguments as JSON in a string, which most templates would quote once more."""
    match call:
        case {"function": function}:
            return {**call, "function": _call(function, name)}
        case {"name": str(), "arguments": arguments}:
            return {**call, "arguments": decoded(arguments)}
        case {"name": str()}:
            rest = dict(call)
            arguments = rest.pop("parameters", None) or rest.pop("args", None) or {}
            return {**rest, "arguments": decoded(arguments)}
    raise BadChat(f"has a tool call with no 'name' in {name}. Correct or remove it.")
