"""A command's settings from a YAML or TOML file, checked by the command's own options."""

import difflib
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

import click
import yaml

from llmhip import _autotrain
from llmhip._base.errors import UserError
from llmhip._base.files import as_file_name
from llmhip._settings import SYNONYMS, Settings, Use, names_for
from llmhip._settings.values import NameList

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Entry = tuple[str, str, object]  # where it stands, its key and its value
_ONLY_ON_THE_COMMAND_LINE = ("config", "as_json")


class ConfigFile(NamedTuple):
    settings: Settings
    notes: Sequence[str] = ()  # on what is replaced or has no effect
    access: Callable[[], AbstractContextManager[None]] = nullcontext  # to the hub, with the file's token


def read_file(path: Path, command: click.Command, given: Settings) -> ConfigFile:
    """Ours or autotrain's. The caller lays the command line, `given`, over its settings."""
    if path.suffix.lower() not in (".yaml", ".yml", ".toml"):
        raise UserError(f"{path}: a settings file must end in .yaml, .yml or .toml. Rename it.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None
    if path.suffix.lower() == ".toml":
        return ConfigFile(checked(_toml_entries(path, text), command))
    root = _yaml_nodes(path, text)
    if not _autotrain.is_autotrain(root):
        return ConfigFile(checked(_yaml_entries(path, root), command))
    keys = _autotrain.Keys(path, root)
    entries = [(str(path), *item) for item in _autotrain.settings_of(keys, given).items()]
    return ConfigFile(checked(entries, command), keys.notes(), keys.access)


def read_config(path: Path, command: click.Command) -> Settings:
    return read_file(path, command, {}).settings


def checked(entries: list[Entry], command: click.Command) -> dict[str, Any]:
    """The entries that have a value, as `command` would take them from its command line."""
    options = {x.name: x for x in command.params if x.name and x.name not in _ONLY_ON_THE_COMMAND_LINE}
    settings: dict[str, Any] = {}
    for place, key, value in entries:
        name = re.sub(r"[- ]+", "_", key.strip(" -").lower())
        if name not in options:
            close = difflib.get_close_matches(SYNONYMS.get(name, name), options, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(options)}."
            raise UserError(f"{place}: there is no setting {key}. {hint}")
        if name in settings:
            raise UserError(f"{place}: {key} is set twice. Remove one.")
        try:
            if value is not None:
                settings[name] = _convert(value, options[name], click.Context(command))
        except click.BadParameter as error:
            raise UserError(f"{place}: {key}: {error.message}") from error
    return settings


def _convert(value: Any, option: click.Parameter, context: click.Context) -> Any:
    if isinstance(option.type, NameList) and isinstance(value, list | tuple | set):
        value = ",".join(map(str, value))
    several = option.nargs == -1 or option.multiple
    values = value if several and type(value) in (list, tuple) else [value]
    if any(isinstance(each, list | dict | None) for each in values):
        raise click.BadParameter("takes a single value. Put text with braces or brackets in quotes.")
    if odd := [each for each in values if not isinstance(each, str | os.PathLike | SupportsFloat | date)]:
        raise click.BadParameter(f"takes a text or a number, not {type(odd[0]).__name__}.")
    # As text, so that 2.5 steps are refused and not rounded.
    words = [os.fspath(each) if isinstance(each, os.PathLike) else str(each) for each in values]
    if any("\0" in word for word in words):
        raise click.BadParameter("holds a NUL character. Remove it.")
    if option.name in names_for(Use.FILE):
        words = list(map(as_file_name, words))
    converted = option.type_cast_value(context, words if several else words[0])
    converted = option.callback(context, option, converted) if option.callback else converted
    return list(converted) if several else converted


def _yaml_nodes(path: Path, text: str) -> yaml.MappingNode:
    """Nodes keep their line and their text: 010 is not 8, and no is a word.

    The parser's errors quote the file, which may hold a token, so none is chained or passed on whole.
    """
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = re.sub(r" '[\w!-]{3,}'", "", error.problem or "")
        raise UserError(f"{path}{line}: is not YAML ({problem}). Write `name: value` lines.") from None
    except (yaml.YAMLError, RecursionError):
        raise UserError(f"{path}: is not YAML. Write `name: value` lines.") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise UserError(
            f"{path}: holds no settings. Write `name: value` lines, with a space after the colon."
        )
    return root or yaml.MappingNode("", [])


def _yaml_entries(path: Path, root: yaml.MappingNode) -> list[Entry]:
    def plain(node: yaml.Node) -> object:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [plain(item) if isinstance(item, yaml.ScalarNode) else {} for item in node.value]
        return {}

    return [
        (f"{path}, line {key.start_mark.line + 1}", str(plain(key)), plain(value))
        for key, value in root.value
    ]


def _toml_entries(path: Path, text: str) -> list[Entry]:
    try:
        return [(str(path), key, value) for key, value in tomllib.loads(text).items()]
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path}: is not TOML: {error}. Write `name = value` lines, with text in quotes."
        ) from error
