"""Which inputs are trained on, and which are validated on. Each file is read once."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from llmhip._readers.inputs import DataSet, Found, Source, find_sources, require_data
from llmhip._records.settings import Settings


class Sides(NamedTuple):
    inputs: Sequence[str]  # as they were named
    train: Found
    val: Found  # with no sources, if validation is to be taken from the training text
    notes: list[str]


def sides_of(inputs: Sequence[str], settings: Settings) -> Sides:
    for names in (inputs, settings.val_data):
        require_data(names, settings.format)
    found, given = find_sources(inputs), find_sources(settings.val_data)
    own_val = [source for source in found.sources if source.role == "val"]
    unused = [source for source in found.sources if source.role == "test"]
    if settings.val_data or settings.val_fraction == 0:
        unused, own_val = own_val + unused, []

    seen: set[Hashable] = set()
    repeated: list[Source] = []

    def once(sources: list[Source]) -> list[Source]:
        firsts: list[Source] = []
        for source in sources:
            (repeated if (identity := _identity(source)) in seen else firsts).append(source)
            seen.add(identity)
        return firsts

    val = once([replace(source, role="val") for source in given.sources] + own_val)
    train = once([source for source in found.sources if source.role == "train"])
    left_out = [source for source in unused if _identity(source) not in seen]
    notes = [
        *_counted(own_val, "Validating on the data's own validation split"),
        *_counted(left_out, "Left out the data's own test or validation data"),
        *_counted(repeated, "Read only once, though named or linked twice"),
    ]
    return Sides(inputs, Found(train, found.skipped), Found(val, given.skipped), notes)


def _identity(source: Source) -> Hashable:
    if isinstance(source, DataSet):
        return source
    status = source.path.stat() if source.path else None
    return (status.st_dev, status.st_ino) if status else object()  # a second `-` is an error of its own


def _counted(sources: list[Source], what: str) -> list[str]:
    more = f" and {len(sources) - 1:,} more" if sources[1:] else ""
    return [f"{what}: {sources[0]}{more}."] if sources else []
