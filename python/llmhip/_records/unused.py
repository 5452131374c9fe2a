"""The account of the columns and keys that held something, and that nothing read."""

from collections.abc import Collection
from typing import Any

from llmhip._records.cells import is_blank
from llmhip._records.records import sole_match

_MOST_NAMES = 100  # as each record of a file may have keys of its own


class Unused:
    def __init__(self) -> None:
        self._firsts: dict[tuple[str, str], str] = {}  # from a key and its holder to where it first was

    def add_rest(
        self, where: str, record: dict[str, Any], used: Collection[str] = (), holder: str = ""
    ) -> None:
        """`used` are columns as a user names them: in any letter case, and `a.b` for a key of an object.

        `holder` says where in a record these keys are, as in "a content part".
        """
        names = tuple(record)
        for name, value in record.items():
            if name in used or (name, holder) in self._firsts or is_blank(value):
                continue
            if name in (sole_match(column, names) for column in used):
                continue
            paths = (column.partition(".") for column in used)
            inner = [key for outer, _, key in paths if key and name == sole_match(outer, names)]
            if inner and isinstance(value, dict):
                self.add_rest(where, value, inner, repr(name))
            elif len(self._firsts) <= _MOST_NAMES:
                self._firsts[name, holder] = where

    def notes(self) -> list[str]:
        if not self._firsts:
            return []
        names = [_in_words(*key) for key in self._firsts]
        more = ", and more" if names[_MOST_NAMES:] else ""
        first = next(iter(self._firsts.values()))
        return [f"Ignored other columns or keys: {', '.join(names[:_MOST_NAMES])}{more} (first at {first})."]


def _in_words(name: str, holder: str) -> str:
    key = repr(name[:40]) if name.strip() else "a column with no name"
    return f"{key} in {holder}" if holder else key
