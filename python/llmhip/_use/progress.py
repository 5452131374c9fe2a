"""A progress bar on standard error, if that is a terminal."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

_Part = TypeVar("_Part")


def with_progress(parts: Iterable[_Part], title: str, count: int | None = None) -> Iterator[_Part]:
    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        yield from bar.track(parts, count, description=title)
