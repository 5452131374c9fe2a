"""`llmhip plan`: whether a job fits, from a model's config alone."""

from pathlib import Path
from typing import Any

from llmhip import _build
from llmhip._models.sources import descriptor_of
from llmhip._trainer import run_in_view


def plan(model: str, flags: dict[str, Any], as_json: bool) -> None:
    """The trainer prints it. A card that --memory stands for needs no GPU toolchain."""
    trainer: Path = _build.trainer("cpu" if flags["memory"] else flags["device"])
    words = [
        word for name, value in flags.items() if value for word in (f"--{name.replace('_', '-')}", str(value))
    ]
    run_in_view([str(trainer), "--plan", "-e", descriptor_of(model), *words, *["--json"] * as_json])
