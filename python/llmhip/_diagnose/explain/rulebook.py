"""Loads the rules and clues in rules/."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from llmhip._diagnose.explain.phrases import spell_out

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_FOLDER = Path(__file__).parent / "rules"
_CLUES = _FOLDER / "clues.toml"

# The earlier the role, the better its claim to be the root cause.
Role = Literal["cause", "symptom", "general", "vague", "unknown", "aftermath", "warning", "note"]


@dataclass(frozen=True)
class Rule:
    id: str
    kind: str  # the name of its file
    cause: str
    fix: str
    source: str
    role: Role = "cause"
    text: Sequence[str] = ()
    refines: Sequence[str] = ()
    guess: bool = False
    when: Sequence[str] = ()
    about: str = ""
    follows: Sequence[str] = ()


@cache
def rules() -> list[Rule]:
    return [
        Rule(name, path.stem, **table | {"text": _spell_out_all(table.get("text", []))})
        for path in sorted(set(_FOLDER.glob("*.toml")) - {_CLUES})
        for name, table in _load(path).items()
    ]


@cache
def clues() -> dict[str, list[str]]:
    return {name: _spell_out_all(phrases) for name, phrases in _load(_CLUES).items()}


def _load(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text(encoding="utf-8"))


def _spell_out_all(phrases: list[str]) -> list[str]:
    return [spelled for phrase in phrases for spelled in spell_out(phrase)]
