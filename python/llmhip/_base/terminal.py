"""Text for a terminal, which must not obey what came from a user, a file or a model."""

import re
import shlex
import sys
from pathlib import Path

_CONTROL_CODES = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")
_UNDECODED = re.compile("[\udc80-\udcff]+")


def as_utf8(text: str) -> str:
    """Under an ASCII locale, Python leaves the bytes of arguments and file names undecoded."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape")


def printable(text: str) -> str:
    """Spells out whatever a terminal would obey rather than show, except line ends."""
    text = _UNDECODED.sub(lambda run: as_utf8(run[0]), text)
    return re.sub(
        r"[^\n -~]", lambda match: match[0] if match[0].isprintable() else ascii(match[0])[1:-1], text
    )


def print_note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def counted(number: int, noun: str) -> str:
    """As in 1 file or 2,048 files."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def as_word(path: Path) -> str:
    """Of a command that the user may paste."""
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))


def without_control_codes(text: str) -> str:
    """For prose, where spelling them out would be noise. Tabs and line ends stay."""
    return _CONTROL_CODES.sub("", text)
