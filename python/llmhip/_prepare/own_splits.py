"""Tells which of a folder's files are its own validation and test sets.

A note may well be called test-results.md, so a name counts only beside a training file that is named alike,
or when it is all that a table is called.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

Role = Literal["train", "val", "test"]

_ROLES: dict[str, Role] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_WORD = re.compile(rf"(?<![a-z])({'|'.join(_ROLES)})(?![a-z])")
_NUMBERING = re.compile(r"[0-9a-f]{8,}|\d+(-of-\d+)?|[\W_]")


def roles_of(names: Sequence[Path], is_table: Sequence[bool]) -> list[Role]:
    """`names` are relative to the folder, and without their suffixes."""
    readings = [_readings(name) for name in names]
    trained = {form for each in readings for form, role in each if role == "train"}
    roles: list[Role] = []
    for name, each, table in zip(names, readings, is_table, strict=True):
        found = [role for form, role in each if form in trained]
        if table and not found and len(name.parts) == 1:
            found = [role for (_, before, after), role in each if not before + after]
        roles.append(found[-1] if found else "train")
    return roles if "train" in roles else ["train"] * len(names)


def _readings(name: Path) -> list[tuple[tuple[tuple[str, ...], str, str], Role]]:
    """Each word in the path that names a split, with what stands around it but for shard numbers."""
    parts = tuple(part.lower() for part in name.parts)
    return [
        (
            (parts[:depth], _NUMBERING.sub("", part[: word.start()]), _NUMBERING.sub("", part[word.end() :])),
            _ROLES[word[0]],
        )
        for depth, part in enumerate(parts)
        for word in _WORD.finditer(part)
    ]
