"""Finds text files and streams their contents."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from llmhip._errors import UserError

SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst")
BLOCK_CHARACTERS = 2**18

# No token of GPT-2's pattern spans the end of a word, so a cut there changes nothing.
_TO_LAST_WORD_END = re.compile(r".*\S(?=[ \n])", re.DOTALL)
# NUL, or a byte that did not decode, as `surrogateescape` shows it.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def find_files(inputs: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Returns the files to read, and what was passed over in folders apart from hidden names."""
    files: list[Path] = []
    skipped: list[Path] = []

    def search(folder: Path) -> None:
        for path in sorted(folder.iterdir()):
            if path.name.startswith("."):
                continue
            if path.is_dir() and not path.is_symlink():
                search(path)
            else:
                (files if path.is_file() and path.suffix.lower() in SUFFIXES else skipped).append(path)

    for path in inputs:
        if path.is_dir():
            search(path)
        elif path.exists():
            files.append(path)
        else:
            raise UserError(f"{path}: no such file or folder. Check the path.")
    return files, skipped


def read_passages(path: Path, encoding: str) -> Iterator[str]:
    """The file's text, without a byte-order mark and with \\n line ends, in pieces of bounded size."""
    pending = ""
    for block in _read_blocks(path, encoding):
        words = _TO_LAST_WORD_END.match(pending + block[:1])
        cut = words.end() if words else len(pending)
        if cut:
            yield pending[:cut]
        pending = pending[cut:] + block
    if pending:
        yield pending


def _read_blocks(path: Path, encoding: str) -> Iterator[str]:
    way_out = "If it is text, name its encoding, as in --encoding cp1252 or --encoding utf-16."
    line = 1
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            block = file.read(BLOCK_CHARACTERS).removeprefix("\ufeff")
            while block:
                if bad := _NOT_TEXT.search(block):
                    line += block.count("\n", 0, bad.start())
                    cause = "it holds a NUL" if bad[0] == "\0" else f"byte {ord(bad[0]) & 0xFF:#x}"
                    raise UserError(f"{path}: line {line} is not {encoding} text ({cause}). {way_out}")
                line += block.count("\n")
                yield block
                block = file.read(BLOCK_CHARACTERS)
    except UnicodeError as error:
        raise UserError(f"{path}: is not {encoding} text ({error}). {way_out}") from error
