"""llm.c's file of four-way multiple-choice examples, which the trainer's --hellaswag reads."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llmhip._base.errors import UserError
from llmhip._formats.header import HEADER_BYTES, Format, pack_header, read_header

ENDINGS = 4
_TYPES = {1: np.uint16, 2: np.uint32}  # by version: the second is ours, for larger vocabularies
_RECORD_START = 2**16 - 1  # and the limit of every count in a record


class Example(NamedTuple):
    context: list[int]
    endings: list[list[int]]
    label: int  # of the right ending

    @property
    def length(self) -> int:
        return len(self.context) + max(map(len, self.endings))


def write_eval_file(path: Path, examples: Sequence[Example]) -> None:
    records = []
    is_wide = any(
        max(ids) >= _RECORD_START for each in examples for ids in (each.context, *each.endings) if ids
    )
    for index, (context, endings, label) in enumerate(examples):
        fields = [index, label, ENDINGS, *(n for ids in (context, *endings) for n in (len(ids), *ids))]
        fields.insert(0, 2 * (len(fields) + 2))  # the record's bytes
        if max(fields[:2]) >= _RECORD_START:
            raise UserError(
                f"example {index + 1:,}: does not fit an eval file, whose counts and bytes per example "
                f"stay below {_RECORD_START:,}. Use fewer or shorter examples."
            )
        records.append(np.array([_RECORD_START, *fields], _TYPES[1 + is_wide]).tobytes())
    header = pack_header(Format.EVAL_FILE, 1 + is_wide, len(records), max(map(len, records)))
    path.write_bytes(header + b"".join(records))


def read_eval_file(path: Path) -> list[Example]:
    version, count = read_header(path, Format.EVAL_FILE, *_TYPES)[:2]
    numbers = iter(np.fromfile(path, _TYPES[version], offset=HEADER_BYTES).tolist())

    def take(count: int) -> list[int]:
        return [next(numbers) for _ in range(count)]

    damaged = UserError(f"{path}: is cut short or damaged. Copy or make it again.")
    examples = []
    try:
        for _ in range(count):
            start, _size, _index, label, choices = take(5)
            context, *endings = [take(next(numbers)) for _ in range(1 + ENDINGS)]
            if (start, choices) != (_RECORD_START, ENDINGS) or label >= ENDINGS or [] in (context, *endings):
                raise damaged
            examples.append(Example(context, endings, label))
    except StopIteration:
        raise damaged from None
    if not examples:
        raise damaged
    return examples
