"""A command's settings from a YAML or TOML file, checked by the command's own options."""

import difflib
import os
import re
import sys
from pathlib import Path
from typing import Any

import click
import yaml

from llmhip._base.errors import UserError
from llmhip._train.flags import SYNONYMS

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Entry = tuple[str, str, object]  # where it stands, its key and its value


def read_config(path: Path, command: click.Command) -> dict[str, Any]:
    readers = {".yaml": _yaml_entries, ".yml": _yaml_entries, ".toml": _toml_entries}
    if path.suffix.lower() not in readers:
        raise UserError(f"{path}: a settings file must end in .yaml, .yml or .toml. Rename it.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from error
    return checked(readers[path.suffix.lower()](path, text), command)


def checked(entries: list[Entry], command: click.Command) -> dict[str, Any]:
    """The entries that have a value, as `command` would take them from its command line."""
    options = {option.name: option for option in command.params if option.name and option.name != "config"}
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


def _convert(value: object, option: click.Parameter, context: click.Context) -> Any:
    several = option.nargs == -1 or option.multiple
    values = value if several and isinstance(value, list | tuple) else [value]
    if any(isinstance(each, list | dict | None) for each in values):
        raise click.BadParameter("takes a single value. Put text with braces or brackets in quotes.")
    # As text, so that 2.5 steps are refused and not rounded.
    words = [os.fspath(each) if isinstance(each, os.PathLike) else str(each) for each in values]
    if any("\0" in word for word in words):
        raise click.BadParameter("holds a NUL character. Remove it.")
    if option.name in ("inputs", "val_data", "out", "init", "tokenizer"):  # no shell has seen these
        if sys.getfilesystemencoding() == "ascii":
            words = [os.fsdecode(word.encode("utf-8", "surrogateescape")) for word in words]
        words = [str(Path.home() / word[2:]) if word.startswith("~/") else word for word in words]
    converted = option.type_cast_value(context, words if several else words[0])
    converted = option.callback(context, option, converted) if option.callback else converted
    return list(converted) if several else converted


def _yaml_entries(path: Path, text: str) -> list[Entry]:
    """Reads nodes rather than values. They keep their line and their text: 010 is not 8, and no is a word."""

    def plain(node: yaml.Node) -> object:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [plain(item) if isinstance(item, yaml.ScalarNode) else {} for item in node.value]
        return {}

    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: is not YAML ({error.problem}). Write `name: value` lines.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path}: is not YAML. Write `name: value` lines.") from error
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise UserError(
            f"{path}: holds no settings. Write `name: value` lines, with a space after the colon."
        )
    pairs = root.value if root else []
    return [
        (f"{path}, line {key.start_mark.line + 1}", str(plain(key)), plain(value)) for key, value in pairs
    ]


def _toml_entries(path: Path, text: str) -> list[Entry]:
    try:
        return [(str(path), key, value) for key, value in tomllib.loads(text).items()]
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path}: is not TOML: {error}. Write `name = value` lines, with text in quotes."
        ) from error
