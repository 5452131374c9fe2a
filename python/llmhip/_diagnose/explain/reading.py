"""Turns a pasted log of any size into overlapping windows of plain text."""

import io
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

CHUNK = 1 << 15
MARGIN = 2048  # more than any one message needs

# Pasting often loses a colour code's escape character, or spells it out.
_COLOUR = re.compile(r"\[(?:(?<=\x1b\[)[0-9;?]*[A-Za-z]|[0-9;]+m)")
_LINE_PREFIXES = re.compile(
    r"""\n(?!\n)(?:[ \t]*(?:
        >                                                             # Markdown
      | \[(?:rank|default)\ ?\d+\]:? | \d{1,4}:(?=\ )                 # torchrun, srun
      | \([\w:]+(?:\ rank=\d+)?\ pid=\d+[^)\n]{0,24}\)                # vLLM, Ray
      | ERROR\ \d\d-\d\d\ [\d:]+\ \[?[\w./]+:\d+\]                    # vLLM; other levels matter
      | [a-zA-Z][\w.-]{0,40}\ +\|(?=\ )                               # Docker Compose
      | \[\ *\d+\.\d+\]                                               # dmesg
      | \[?(?:\d{4}-\d\d-\d\d[T\ ])?\d\d:\d\d:\d\d[\d.,:+Z-]*\]?(?=\s)
      | [A-Z][a-z]{2}\ +\d+\ \d\d:\d\d:\d\d\ \S{1,64}\ \S{1,64}:      # journald
    )){1,8}""",
    re.VERBOSE,
)
_CMAKE_HEADING = re.compile(r"(CMake Error at .{1,200}:)\n\s*")  # its message is on the next line


@dataclass(frozen=True)
class Window:
    """Owns the matches that begin in text[start:end]. The text around that is their context."""

    text: bytes  # UTF-8
    start: int
    end: int
    offset: int  # of the text in the log


def windows(stream: BinaryIO) -> Iterator[Window]:
    log = io.TextIOWrapper(stream, encoding="utf-8", errors="ignore")
    text, start, offset = b"", 0, 0
    while chunk := log.read(CHUNK) + log.readline(MARGIN):
        if len(text) > 2 * MARGIN:
            yield Window(text, start, len(text) - MARGIN, offset)
            offset += len(text) - 2 * MARGIN
            text, start = text[-2 * MARGIN :], MARGIN
        text += _plain(chunk).encode()
    yield Window(text, start, len(text), offset)
    log.detach()  # the stream is the caller's to close


def _plain(chunk: str) -> str:
    text = _COLOUR.sub("", chunk.replace("\0", "")).replace("\x1b", "").replace("\ufeff", "")
    text = _LINE_PREFIXES.sub("\n", "\n" + unicodedata.normalize("NFKC", text))[1:]
    return _CMAKE_HEADING.sub(r"\1 ", text)
