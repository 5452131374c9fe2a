"""The Python API's arguments, checked by the options of the command that has the function's name."""

import glob
import json
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import UUID

from llmhip._base.errors import UserError
from llmhip._base.files import writing_temporary_files
from llmhip._base.records_file import naming_records, records_file
from llmhip._base.scratch import temporary_folder
from llmhip._cli.config import checked
from llmhip._cli.group import main
from llmhip._cli.use import _READING

if TYPE_CHECKING:
    from llmhip._readers.prompts import Prompt

_NOTHING = object()
_PATH = "a path, a name or a Run"


class Call:
    """Of one function of the API."""

    def __init__(self, command: str) -> None:
        self._command, self._place = main.commands[command], f"llmhip.{command.replace('-', '_')}"

    def options(self, **given: object) -> dict[str, Any]:
        """Those that are not None."""
        return checked([(self._place, *item) for item in given.items()], self._command)

    def with_defaults(self, **given: object) -> dict[str, Any]:
        """Every option of the command, for work that has no defaults of its own."""
        usual = self._command.make_context(self._place, [], resilient_parsing=True).params
        own = {each.name for each in self._command.params if each.param_type_name == "option"} - {"as_json"}
        return {name: usual[name] for name in usual if name in own} | self.options(**given)

    def require(self, name: str, value: object, kind: Any, wanted: str) -> None:
        if not isinstance(value, kind):
            raise UserError(f"{self._place}: {name} must be {wanted}, and is {_shown(value)}.")

    def require_functions(self, **given: object) -> None:
        for name, value in given.items():
            if value is not None and not callable(value):
                self.require(name, value, (), "a function")

    def of_chats(self, tools: object, variables: object, on_note: object) -> dict[str, Any]:
        """What the command takes as JSON, or prints."""
        self.require("tools", tools, Sequence | Path | None, "a list of dicts")
        self.require("chat_template_kwargs", variables, dict | None, "a dict")
        self.require_functions(on_note=on_note)
        return {"tools": tools, "chat_template_kwargs": variables, "on_note": on_note}

    def name(self, name: str, value: Any) -> str:
        """Of a file, a folder or a model."""
        self.require(name, value, str | os.PathLike, _PATH)
        text = os.fsdecode(value)
        if "\0" in text:
            raise UserError(f"{self._place}: {name} holds a NUL character. Remove it.")
        return text

    def path(self, name: str, value: object) -> Path:
        return Path(self.name(name, value))

    def path_if_any(self, name: str, value: object) -> Path | None:
        return None if value is None else self.path(name, value)

    def items(self, name: str, value: Any, wanted: str) -> Iterable[Any]:
        """One path, text or record stands for a list of it."""
        if isinstance(value, Mapping) and any(hasattr(each, "column_names") for each in value.values()):
            raise UserError(f"{self._place}: {name} has splits. Give one, as in data[{next(iter(value))!r}].")
        if isinstance(value, str | os.PathLike | Mapping):
            return [value]
        if (rows := _rows_of_table(value)) is not None:
            return rows
        self.require(name, value, () if isinstance(value, bytes) else Iterable, wanted)
        return value  # type: ignore[no-any-return]

    @contextmanager
    def inputs(self, name: str, value: Any) -> Iterator[list[str]]:
        """Names of files. Records are written to one, which lasts until the block ends."""
        items = iter(self.items(name, () if value is None else value, "paths or records"))
        first = next(items, _NOTHING)
        if first is _NOTHING and hasattr(value, "shape"):  # or it would count as not given
            raise UserError(f"{self._place}: {name} is a table with no rows. Check how it was made.")
        if not isinstance(first, Mapping | list):
            names = [] if first is _NOTHING else [first, *items]
            for index, each in enumerate(names):
                wanted = "a path, as the first is" if index else "a path or a record, which is a dict"
                self.require(f"{name}[{index}]", each, str | os.PathLike, wanted)
                self._refuse_text(each, 'If it is a text, give it as {"text": ...}.')
            yield [self.name(name, each) for each in names]
            return
        with temporary_folder() as folder:
            path = records_file(folder, name)
            with writing_temporary_files(), path.open("w", encoding="ascii") as file:
                for index, record in enumerate(chain([first], items)):
                    print(self._as_json(f"{name}[{index}]", record), file=file)
            try:
                yield [str(path)]
            except UserError as error:
                raise UserError(naming_records(str(error)), error.status) from error

    @contextmanager
    def prompts(
        self, value: Any, settings: dict[str, Any], note: Callable[[str], None]
    ) -> Iterator[list["Prompt"]]:
        """Takes the settings that say how to read them. In a list, a string is a prompt and not a name."""
        from llmhip._readers.prompts import read_prompts
        from llmhip._records.settings import Settings

        self._refuse_text(value, "If it is a prompt, put it in a list.")
        items = list(self.items("prompts", value, "a file or a list"))
        are_files = isinstance(value, str) or all(isinstance(each, os.PathLike) for each in items)
        if not are_files:
            items = [self._as_record(f"prompts[{index}]", each) for index, each in enumerate(items)]
        reading = Settings(**{name: settings.pop(name) for name in _READING if name in settings})
        with self.inputs("prompts", items) as files:
            notes: list[str] = []
            read = read_prompts(files, reading, notes.append) if files else []
            if not are_files and (empty := len(items) - len(read)):  # the replies would be out of step
                raise UserError(
                    f"{self._place}: {empty:,} of the {len(items):,} prompts are empty. Remove them."
                )
            for text in notes:
                note(naming_records(text))
            yield read

    def _refuse_text(self, name: object, way_out: str) -> None:
        """That was given where a file's name belongs."""
        if not isinstance(name, str) or len(name.split()) < 2 or os.path.lexists(name):
            return
        if "\0" in name or not glob.glob(os.path.expanduser(name), recursive=True):  # noqa: PTH111, PTH207
            raise UserError(f"{self._place}: there is no file named {reprlib.repr(name)}. {way_out}")

    def _as_record(self, name: str, prompt: object) -> object:
        self.require(name, prompt, str | list | tuple | Mapping, "a string, a list of messages or a record")
        return (
            prompt
            if isinstance(prompt, Mapping)
            else {"text" if isinstance(prompt, str) else "messages": prompt}
        )

    def _as_json(self, name: str, record: Any) -> str:
        self.require(name, record, Mapping | list, "a record, as the first is")
        try:
            return json.dumps(
                {"messages": record} if isinstance(record, list) else dict(record), default=_plain
            )
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"{self._place}: {name} is not plain data: {error}.") from error


def _rows_of_table(value: Any) -> list[Any] | None:
    """Iterating over a table of Polars, Arrow or pandas would give its columns."""
    if hasattr(value, "to_dicts"):
        return list(value.to_dicts())
    if hasattr(value, "to_pylist"):
        return list(value.to_pylist())
    if hasattr(value, "to_dict") and hasattr(value, "columns"):
        return list(value.to_dict("records"))
    return None


def _plain(value: Any) -> Any:
    """What tables hold and JSON lacks, such as NumPy's numbers and arrays, and dates."""
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, timedelta | UUID):
        return str(value)
    for method in ("tolist", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"it holds {_shown(value)}")


def _shown(value: object) -> str:
    return f"{reprlib.repr(value)} ({type(value).__name__})"
