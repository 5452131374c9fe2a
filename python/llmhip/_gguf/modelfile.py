"""Ollama's Modelfile.

Ollama runs the file's Jinja template if that has tools or reasoning. For any other it may swap in a similar
one of its own, unless the Modelfile has a TEMPLATE. That is in Go's language, so ours is worked out from what
the Jinja renders. Whatever the Modelfile says, Ollama makes a Llama 3 base model stop at <|eot_id|>.
"""

import re
from itertools import cycle
from typing import NamedTuple

from llmhip._chat.template import ChatTemplate, Refused

_SYSTEM, _CONTENT = "Instructed0", "Said{}x"


class _Joints(NamedTuple):
    """What comes before each kind of message, and after the last. Any may hold the system prompt."""

    only: str
    first: str
    reply: str
    question: str
    last: str
    end: str

    def between(self, count: int) -> list[str]:
        """For so many messages, of which the user has the first and the last."""
        middle = ([self.reply, self.question] * count)[: count - 2]
        return [self.only, self.end] if count == 1 else [self.first, *middle, self.last, self.end]


def modelfile_text(model_name: str, go_template: str | None, stops: list[str]) -> str:
    lines = [f"FROM ./{model_name}", *([f'TEMPLATE """{go_template}"""'] if go_template else [])]
    for stop in filter(str.isprintable, stops):  # Ollama drops other characters, but stops at the ids too
        quote = '"""' if '"' in stop else '"'
        lines.append(f"PARAMETER stop {quote}{stop}{quote}")
    return "\n".join([*lines, ""])


def go_template_for(template: ChatTemplate | None, opening: str) -> str | None:
    """Without the `opening` that Ollama adds. None if the text between messages follows no simple rule."""
    if template is None:
        return "{{ .Prompt }}"
    plain = _probe(template, opening, with_system=False)
    if plain is None:
        return None
    # Where the template has no place for a system prompt, that opens the first message.
    folded = plain._replace(only=f"{plain.only}{_SYSTEM}\n\n", first=f"{plain.first}{_SYSTEM}\n\n")
    instructed = _probe(template, opening, with_system=True) or folded
    go = _Joints(*(_either("$.System", *map(_literal, pair)) for pair in zip(instructed, plain, strict=True)))
    is_last = "eq (len (slice $.Messages $i)) 1"
    later = _either('eq .Role "assistant"', go.reply, _either(is_last, go.last, go.question))
    return (
        '{{ $role := "" }}{{ range $i, $_ := .Messages }}{{ if ne .Role "system" }}'
        + _either("$role", later, _either(is_last, go.only, go.first))
        + "{{ .Content }}{{ $role = .Role }}{{ end }}{{ end }}"
        + _either('ne $role "assistant"', go.end, "")  # a reply that comes last is to be continued
    )


def _probe(template: ChatTemplate, opening: str, *, with_system: bool) -> _Joints | None:
    def between(count: int) -> list[str]:
        contents = [_CONTENT.format(i) for i in range(count)]
        turns = [("system", _SYSTEM)] * with_system + list(zip(cycle(["user", "assistant"]), contents))
        messages = [{"role": role, "content": content} for role, content in turns]
        text = template.render(messages, add_generation_prompt=True).removeprefix(opening)
        parts = re.split(f"({_CONTENT.format('.')})", text)
        return parts[::2] if parts[1::2] == contents and (_SYSTEM in text) == with_system else []

    try:
        found = {count: between(count) for count in (1, 3, 5, 7)}
    except Refused:
        return None
    if not all(found.values()):
        return None
    first, reply, question, _, last, end = found[5]
    joints = _Joints(found[1][0], first, reply, question, last, end)
    return joints if all(joints.between(count) == texts for count, texts in found.items()) else None


def _either(condition: str, then: str, otherwise: str) -> str:
    if then == otherwise:
        return then
    return "{{ if " + condition + " }}" + then + (otherwise and "{{ else }}" + otherwise) + "{{ end }}"


def _literal(text: str) -> str:
    """Spells out what Go or the Modelfile's reader would obey, or drop."""

    def spelled(character: str) -> str:
        is_plain = character == "\n" or (character.isprintable() and character not in '{"')
        return character if is_plain else '{{ "' + "".join(f"\\x{b:02x}" for b in character.encode()) + '" }}'

    return "".join(map(spelled, text)).replace(_SYSTEM, "{{ $.System }}")
