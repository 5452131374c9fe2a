"""Kinds of value that several subcommands take."""

import io
import math
import re
from datetime import date
from pathlib import Path
from typing import Any

import click

from llmhip._base.terminal import as_utf8

PATH = click.Path(path_type=Path)
COUNT = click.IntRange(min=1)
PRECISION = click.Choice(["fp32", "bf16"])
PRECISION_OR_AUTO = click.Choice([*PRECISION.choices, "auto"])
JSON_FLAG = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


class Number(click.FloatRange):
    """A range that NaN cannot slip through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return number if math.isfinite(number) else self.fail(f"{value} is not a finite number.", param, ctx)


class WholeChoice(click.Choice):  # type: ignore[type-arg]  # which is generic only from click 8.2
    """One of a few whole numbers. Before click 8.2, the choices themselves must be text."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        return int(super().convert(str(value), param, ctx))


class Text(click.types.StringParamType):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            return as_utf8(str(value))
        except UnicodeError:
            self.fail("holds half a character.", param, ctx)


class NameList(Text):
    """With commas between the names, whose order does not matter. A settings file may give a list."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        names = set(super().convert(value, param, ctx).replace(",", " ").split())
        return ",".join(sorted(names)) or self.fail("names nothing.", param, ctx)


TEXT = Text()
POSITIVE = Number(min=0, min_open=True)


def text_encoding(_ctx: click.Context, _param: click.Parameter, name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError as error:
        raise click.BadParameter(f"{name} is not a text encoding. Try utf-8, utf-16 or cp1252.") from error
    return name


def iso_date(_ctx: click.Context, _param: click.Parameter, text: str | None) -> str | None:
    try:
        return text and str(date.fromisoformat(text))
    except ValueError as error:
        raise click.BadParameter(f"{text} is not a date like 2025-07-26.") from error


def device_name(_ctx: click.Context, _param: click.Parameter, name: str) -> str:
    if not re.fullmatch(r"auto|cpu|gpu(:\d+)?", name):
        raise click.BadParameter(f"{name} must be auto, cpu, gpu or gpu:N.")
    return name


def picture(_ctx: click.Context, _param: click.Parameter, path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.BadParameter(f"{path} must end in .png, .svg or .pdf.")
    return path
