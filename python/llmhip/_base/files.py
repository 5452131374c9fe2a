"""Output that is either whole or absent."""

import filecmp
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llmhip._base.errors import UserError


def as_file_name(name: str) -> str:
    """For one that was read from a file, and that no shell has seen."""
    if sys.getfilesystemencoding() == "ascii":
        name = os.fsdecode(name.encode("utf-8", "surrogateescape"))
    return str(Path.home() / name[2:]) if name.startswith("~/") else name


@contextmanager
def making(folder: Path) -> Iterator[None]:
    """Makes the folder and its parents. Those that are new go again if they stay empty."""
    new = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise _cannot_write(folder, error) from error
        yield
    finally:
        for path in new:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A hidden scratch folder inside `folder`, so that finished files can be renamed into place."""
    with making(folder):
        try:
            scratch = tempfile.TemporaryDirectory(prefix=".llmhip-", dir=folder)
        except OSError as error:
            raise _cannot_write(folder, error) from error
        with scratch:
            yield folder / Path(scratch.name).name


def _cannot_write(folder: Path, error: OSError) -> UserError:
    return UserError(f"{folder}: cannot write there ({error.strerror}). Choose another place.")


def refuse_to_replace(existing: Path, new: Path) -> None:
    """Lets a command be repeated, but never at the cost of a file with other contents."""
    if os.path.lexists(existing) and not (existing.is_file() and filecmp.cmp(existing, new, shallow=False)):
        raise UserError(f"{existing}: already exists, with other contents. Move it, or write somewhere else.")


def publish(scratch: Path) -> None:
    """Moves everything from a `staging` folder into its parent, or nothing if that would replace a file."""
    files = sorted(file for file in scratch.rglob("*") if file.is_file())
    places = [scratch.parent / file.relative_to(scratch) for file in files]
    for file, place in zip(files, places, strict=True):
        refuse_to_replace(place, file)
    for file, place in zip(files, places, strict=True):
        if not place.exists():
            place.parent.mkdir(exist_ok=True)
            file.rename(place)


def blocks_of(path: Path, start: int = 0) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        while block := file.read(1 << 16):
            yield block
