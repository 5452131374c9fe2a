"""Output that is either whole or absent."""

import filecmp
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llmhip._errors import UserError


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A hidden scratch folder inside `folder`, so that finished files can be renamed into place."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".llmhip-", dir=folder)
    except OSError as error:
        raise UserError(f"{folder}: cannot write there ({error.strerror}). Choose another place.") from error
    with scratch:
        yield Path(scratch.name)


def refuse_to_replace(existing: Path, new: Path) -> None:
    """Lets a command be repeated, but never at the cost of a file with other contents."""
    if existing.exists() and not filecmp.cmp(existing, new, shallow=False):
        raise UserError(f"{existing}: already exists, with other contents. Move it, or write somewhere else.")


def publish(scratch: Path) -> None:
    """Moves everything from a `staging` folder into its parent."""
    for file in sorted(scratch.iterdir()):
        file.replace(scratch.parent / file.name)
