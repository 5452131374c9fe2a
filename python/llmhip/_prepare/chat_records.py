"""The shapes in which people keep chats, each read as the messages that a template takes."""

import ast
import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from llmhip._base.decoding import has_surrogate
from llmhip._models.chat_template import BadChat, Chat, Message
from llmhip._prepare.records import Number

# By the columns that each needs. The first that fits is taken.
SHAPES = (
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("instruction", "output"),
    ("prompt", "completion"),
)
_ASIDES = ("context", "input")  # which follow an instruction or a prompt
_OPTIONAL = (*_ASIDES, "history", "system", "system_prompt", "tools", "functions")
COLUMNS = (*(column for shape in SHAPES for column in shape), *_OPTIONAL)
_KEYS = ("role", "from", "content", "value", "tool_calls", "function_call", "weight", "train")  # of a message
SHAPES_IN_WORDS = "'messages', 'conversations', 'instruction' with 'output', or 'prompt' with 'completion'"

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}


class ChatRecord(NamedTuple):
    where: str
    fields: dict[str, Any]
    is_columnar: bool  # and so has, as nulls, all the keys that any other row has


def shape_in(names: Iterable[str]) -> tuple[str, ...]:
    """Empty if these are not the columns of a chat."""
    known = {name.casefold().strip() for name in names}
    return next((shape for shape in SHAPES if known.issuperset(shape)), ())


def is_message(value: Any) -> bool:
    """Data that a model is to extract may have a `role` or a `from` too."""
    keys = _respelled(value) if isinstance(value, dict) else {}
    speaker = str(keys.get("role", keys.get("from"))).strip().casefold()
    return speaker in _ROLES and bool(keys.keys() & {"content", "value", "tool_calls", "function_call"})


def _respelled(message: dict[str, Any]) -> dict[str, Any]:
    return {
        key.casefold() if str(key).casefold() in _KEYS else key: value
        for key, value in message.items()
        if value is not None
    }


def chat_columns(names: Iterable[str]) -> list[str]:
    """Those that tell the shape come first."""
    spelled = _spellings(names)
    return [spelled[column] for column in dict.fromkeys([*shape_in(spelled), *spelled])]


def _spellings(names: Iterable[str]) -> dict[str, str]:
    """Of the columns that chats use. An exact one wins."""
    found = {name.casefold().strip(): name for name in sorted(names, key=COLUMNS.__contains__)}
    return {column: name for column, name in found.items() if column in COLUMNS}


def read_chat(record: ChatRecord) -> Chat:
    """It has no messages if a column that it needs is empty."""
    fields = {column: record.fields[name] for column, name in _spellings(record.fields).items()}
    try:
        chat = _chat({name: each for name, each in fields.items() if not _is_blank(each)}, record.is_columnar)
        is_whole = not has_surrogate(json.dumps(chat, ensure_ascii=False))
    except RecursionError as error:
        raise BadChat("is nested too deeply. Remove it.") from error
    if not is_whole:
        raise BadChat(r"holds half a character, like a lone \ud83d. Repair or remove it.")
    return chat


def _chat(fields: dict[str, Any], is_columnar: bool) -> Chat:
    def listed(name: str) -> list[Any]:
        value = _decoded(_plain(fields.get(name, []), is_columnar))
        if not isinstance(value, list):
            raise BadChat(f"has no list in {name!r}, nor the JSON of one. Correct or remove it.")
        return list(map(_decoded, value))

    def turns(name: str, role: str) -> list[Any]:
        """A column that holds either text or messages."""
        match _decoded(fields[name]):
            case [first, *_] if is_message(first):
                return listed(name)
        return [{"role": role, "content": fields[name]}]

    def joined(*names: str) -> str:
        return "\n".join(_text(fields[name], repr(name)) for name in names if name in fields)

    match shape_in(fields):
        case (name,):
            messages = listed(name)
        case ("prompt", _):
            fields |= {"prompt": joined("prompt", *_ASIDES)} if fields.keys() & _ASIDES else {}
            asked = turns("prompt", "user")
            messages = [_unscored(each) for each in asked] + turns("completion", "assistant")
        case _ if "output" in fields and fields.keys() & {"instruction", "input"}:
            history = listed("history")
            if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
                raise BadChat("has a 'history' that is not pairs of a question and a reply. Correct it.")
            texts = [
                text
                for pair in [*history, [joined("instruction", *_ASIDES), fields["output"]]]
                for text in pair
            ]
            messages = [
                {"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)
            ]
        case _:
            return Chat([], None)
    messages = [_message(each, f"message {number}") for number, each in enumerate(messages, 1)]
    if system := joined("system", "system_prompt"):
        own = messages.pop(0)["content"] if messages and messages[0]["role"] == "system" else ""
        messages.insert(
            0, {"role": "system", "content": "\n\n".join(dict.fromkeys(filter(None, [system, own])))}
        )
    tools = [*listed("tools"), *({"type": "function", "function": each} for each in listed("functions"))]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadChat("has 'tools' that are not JSON objects. Correct or remove it.")
    return Chat(messages, tools or None)


def _unscored(message: Any) -> Any:
    return message | {"weight": 0} if isinstance(message, dict) else message


def _message(given: Any, name: str) -> Message:
    message = _respelled(given) if isinstance(given, dict) else {}
    if not message.keys() & {"role", "from"}:
        raise BadChat(f"has no 'role' or 'from' in {name}. Correct or remove it.")
    speaker = str(message.pop("from", None) if "role" not in message else message["role"]).strip().casefold()
    if speaker not in _ROLES:
        raise BadChat(f"has the role {speaker[:40]!r} in {name}. Make it system, user, assistant or tool.")
    message["role"] = _ROLES[speaker]
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    if _is_unscored(message, name):
        message["weight"] = 0
    if call := _decoded(message.pop("function_call", None)):  # as OpenAI's API once had it
        message["tool_calls"] = [{"type": "function", "function": call}]
    calls = _decoded(
        message.pop("content", None) if speaker == "function_call" else message.get("tool_calls")
    )
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        if speaker == "function_call":
            message["content"], calls = "", [{"type": "function", "function": call} for call in calls]
        message["tool_calls"] = [_call(_decoded(call), name) for call in calls]
    else:
        message.pop("tool_calls", None)
        if "content" not in message:
            raise BadChat(f"has no 'content' in {name}. Correct or remove it.")
    if "content" in message and not (message["role"] == "tool" and _is_result(message["content"])):
        message["content"] = _text(message["content"], name)
    return message


def _is_unscored(message: Message, name: str) -> bool:
    answers = {str(message.pop(key, 1)).casefold().removesuffix(".0") for key in ("weight", "train")}
    if not answers <= {"0", "1", "true", "false"}:
        raise BadChat(f"has a 'weight' or a 'train' in {name} that is neither 0 nor 1. Make it one of them.")
    return bool(answers & {"0", "false"})


def _call(call: Any, name: str) -> dict[str, Any]:
    """OpenAI keeps the arguments as JSON in a string, which most templates would quote once more."""
    match call:
        case {"function": function}:
            return {**call, "function": _call(function, name)}
        case {"name": str(), "arguments": arguments}:
            return {**call, "arguments": _decoded(arguments)}
        case {"name": str()}:
            return {**call, "arguments": {}}
    raise BadChat(f"has a tool call with no 'name' in {name}. Correct or remove it.")


def _is_result(content: Any) -> bool:
    """A tool may return any JSON."""
    match content:
        case [{"type": "text", "text": str()}, *_]:
            return False
    return isinstance(content, dict | list)


def _text(content: Any, name: str) -> str:
    match content:
        case list() if all(isinstance(part, dict) for part in content):
            return "".join(_text(part, name) for part in content)
        case {"text": str() as text, **rest} if rest.get("type") == "text" or not rest:
            return str(text)
        case list() | dict() | None:
            raise BadChat(f"has something other than text in {name}. Correct or remove it.")
    return str(_plain(content, False) if isinstance(content, bytes) else content)


def _is_blank(value: Any) -> bool:
    return value is None or value in ("", []) or value != value  # pandas has NaN for a missing value


def _plain(value: Any, drops_nulls: bool) -> Any:
    """In JSON's own types."""
    match value:
        case dict():
            kept = (key for key in value if value[key] is not None or not drops_nulls)
            return {str(key): _plain(value[key], drops_nulls) for key in kept}
        case list() | tuple():
            return [_plain(each, drops_nulls) for each in value]
        case Number():
            return value.parsed()
        case bytes():
            return value.decode(errors="surrogateescape")
    return value if isinstance(value, str | int | float | None) else str(value)


def _decoded(value: Any) -> Any:
    """A cell may hold a list or an object as JSON, or as pandas prints one."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return json.loads(value)
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return _plain(ast.literal_eval(value.strip()), False)
    return value
