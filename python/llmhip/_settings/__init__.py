"""Settings by name, and what follows from their table. `--val-every 5` is `val_every: 5`."""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from llmhip._settings.table import GROUPS, SYNONYMS, TABLE, Setting, Use

__all__ = [
    "DEFAULTS", "GROUPS", "RIVALS", "SYNONYMS", "TABLE", "Settings", "Use", "adding", "flag", "names_for",
    "options", "overlay", "trainer_flags",
]  # fmt: skip

Settings = dict[str, Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])

DEFAULTS: Settings = {name: row.option.get("default") for name, row in TABLE.items()}
RIVALS = {name: row.instead_of for name, row in TABLE.items() if row.instead_of}


def names_for(use: Use) -> list[str]:
    return [name for name, row in TABLE.items() if use in row.use]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def overlay(earlier: Settings, later: Settings) -> Settings:
    """Of two rivals, the one that is given later takes the other's place."""
    rivals = RIVALS | {other: name for name, other in RIVALS.items()}
    return {name: value for name, value in earlier.items() if rivals.get(name) not in later} | later


def trainer_flags(settings: Mapping[str, Any]) -> list[str]:
    words = []
    for name in filter(settings.__contains__, names_for(Use.FLAG)):
        value = settings[name]
        words += [flag(name)] * value if isinstance(value, bool) else [flag(name), str(value)]
    words = [os.fsdecode(word.encode("utf-8", "surrogateescape")) for word in words]  # in any locale
    return words + ["-h", "1"] * ("hellaswag" in settings)


def adding(*decorators: Callable[[Any], Any]) -> Callable[[_Function], _Function]:
    def add(command: _Function) -> _Function:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return add


def options(*names: str, **changes: Any) -> Callable[[_Function], _Function]:
    """Gives a command these settings, with `changes` to what the table says of each."""

    def declared(row: Setting) -> Callable[[Any], Any]:
        kind = click.argument if "nargs" in row.option else click.option
        return kind(*row.spellings, **row.option | changes)

    return adding(*(declared(TABLE[name]) for name in names))
