"""From records to shards. A task chooses which splitter does it."""

import fcntl
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from llmhip._base.errors import UserError
from llmhip._base.own_files import OwnFiles
from llmhip._prepare.splitting import Splitter, Summary, names_of
from llmhip._readers.corpus import Corpus
from llmhip._readers.inputs import File, find_sources
from llmhip._readers.sides import sides_of
from llmhip._records.settings import Settings
from llmhip._records.tasks import OtherTask

__all__ = ["Settings", "Splitter", "Summary", "earlier_shards", "input_files", "short_texts", "sides_of"]


def input_files(inputs: Sequence[str]) -> list[Path]:
    """The files on this machine that the names reach: neither standard input nor a hub's data set."""
    return [
        source.path for source in find_sources(inputs).sources if isinstance(source, File) and source.path
    ]


def short_texts(
    inputs: Sequence[str], settings: Settings, note: Callable[[str], None]
) -> Iterator[tuple[str, str]]:
    """Those to embed, each after its place. No file is set aside for being called a test set."""
    corpus = Corpus(find_sources(inputs), settings)
    try:
        yield from corpus.short_texts()
    except OtherTask as error:
        raise UserError(
            f"{names_of(inputs)}: has several texts in each record. Choose the one to embed with --column."
        ) from error
    if corpus.unread_tables and not any(corpus.counts):
        raise corpus.unread_tables[0]
    for text in corpus.notes(skips_empty=False):
        note(text)


def earlier_shards(own: OwnFiles, folder: Path, prefix: str = "") -> list[Path]:
    """All that the trainer's globs would take for part of the data. Refuses any that may not be replaced.

    Validation shards are first to go, as they are last to arrive: a half-replaced set cannot be trained on.
    """
    shards = [path for split in ("val", "train") for path in sorted(folder.glob(f"{prefix}{split}_*.bin"))]
    for shard in shards:
        if shard not in own:
            raise UserError(
                f"{shard}: would be taken for one of the new shards, and this command has no record of "
                "writing it. A run may depend on it. Move it, or write somewhere else."
            )
        with shard.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise UserError(
                    f"{shard}: a trainer is reading it. Wait, or write somewhere else."
                ) from error
            except OSError:
                pass  # NFS locks a file only for writing
    return shards
