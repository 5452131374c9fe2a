"""Streams text from bytes, in pieces of bounded size."""

import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from llmhip._base.errors import UserError

# A longer run with no space or line end is tokenized in parts, which decode to the same text.
BLOCK_CHARACTERS = 2**18

# No token of GPT-2's pattern spans the end of a word, so a cut there changes nothing.
_TO_LAST_WORD_END = re.compile(r".*\S(?=[ \n])", re.DOTALL)
# NUL, or a byte that did not decode, as `surrogateescape` shows it.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def read_passages(path: Path, encoding: str) -> Iterator[str]:
    """The file's text, in pieces that can be tokenized one by one."""
    with path.open("rb") as file:
        yield from cut_at_words(read_blocks(file, str(path), encoding))


def cut_at_words(blocks: Iterable[str]) -> Iterator[str]:
    pending = ""
    for block in blocks:
        words = _TO_LAST_WORD_END.match(pending + block[:1])
        cut = words.end() if words else len(pending)
        if cut:
            yield pending[:cut]
        pending = pending[cut:] + block
    if pending:
        yield pending


def read_blocks(stream: IO[bytes], name: str, encoding: str, *, keep_returns: bool = False) -> Iterator[str]:
    """The text with \\n line ends and no byte-order marks, even between joined files. Closes the stream."""
    way_out = (
        "If it is text, name its encoding, as in --encoding cp1252 or --encoding utf-16. "
        "Save a spreadsheet as CSV, and a document as plain text."
    )
    line, last = 1, "\n"
    try:
        with io.TextIOWrapper(
            stream, encoding, errors="surrogateescape", newline="" if keep_returns else None
        ) as file:
            while block := file.read(BLOCK_CHARACTERS):
                if "\ufeff" in block and not (block := (last + block).replace("\n\ufeff", "\n")[1:]):
                    continue
                if ("\0" in block or has_surrogate(block)) and (bad := _NOT_TEXT.search(block)):
                    line += block.count("\n", 0, bad.start())
                    cause = "it holds a NUL" if bad[0] == "\0" else f"byte {ord(bad[0]) & 0xFF:#x}"
                    raise UserError(f"{name}: line {line} is not {encoding} text ({cause}). {way_out}")
                line, last = line + block.count("\n"), block[-1]
                yield block
    except UnicodeError as error:
        raise UserError(f"{name}: is not {encoding} text ({error}). {way_out}") from error


def has_surrogate(text: str) -> bool:
    """Several times faster than a search."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False
