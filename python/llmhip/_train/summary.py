"""What `llmhip train` says at the end: what was done, which model came of it, and what to do with it."""

import math
import os
from collections.abc import Iterator
from datetime import timedelta
from fractions import Fraction
from itertools import count
from pathlib import Path

import numpy as np

from llmhip._base.tasks import MEASURES, is_void_at_start
from llmhip._base.terminal import as_word, counted
from llmhip._formats.run_log import LOG_NAME, Series, read_log
from llmhip._models.runs import Chosen
from llmhip._settings import Settings
from llmhip._tasks import task_of
from llmhip._train.folder import RunFolder


def _logged(run: RunFolder) -> dict[str, Series]:
    return read_log(run.path).series if (run.path / LOG_NAME).exists() else {}


def logged_at(run: RunFolder, step: int) -> dict[str, float]:
    """The finite values that main.log has for that step, by its names for them."""
    series = _logged(run)
    return {
        name: points[step] for name, points in series.items() if math.isfinite(points.get(step, math.nan))
    }


def in_epochs(epochs: Fraction) -> str:
    """As in 0.05 epochs, 1 epoch or 12.5 epochs."""
    number = np.format_float_positional(float(epochs), 3 if epochs >= 1 else 2, fractional=False, trim="-")
    return f"{number} epoch{'s' * (number != '1')}" if epochs < 100 else f"{round(epochs):,} epochs"


def work_done(run: RunFolder, steps: range, epochs: Fraction | None, seconds: float) -> Iterator[str]:
    """`steps` are those of this command, and `epochs` and the losses those of the whole run."""
    took = f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))
    done = counted(len(steps), "more step" if steps.start else "step")
    in_all = f": {in_epochs(epochs)}{' in all' * bool(steps.start)}" if epochs else ""
    yield f"Trained {done} in {took}{in_all}."
    series = _logged(run)
    for key, name in (("trl", "training"), ("tel", "validation")):
        if len(losses := list(series.get(key, {}).values())) > 1:
            yield f"The {name} loss went from {losses[0]:.4f} to {losses[-1]:.4f}."


def verdict(run: RunFolder, model: Chosen, settings: Settings) -> Iterator[str]:
    yield model.describe()
    now, first = logged_at(run, model.step), logged_at(run, 0) if model.step else {}
    first = {key: value for key, value in first.items() if not is_void_at_start(settings.get("task"), key)}
    for key, name in MEASURES.items():
        if key in now:
            before = f", and was {first[key]:.4f} at the start" if key in first else ""
            yield f"Its {name} is {now[key]:.4f}{before}."
    if now.get("tel", -math.inf) > first.get("tel", math.inf):
        yield (
            f"Its validation loss is above the {first['tel']:.4f} of the model that it started from. "
            "Try more data, fewer --epochs or a lower --learning-rate."
        )


def next_commands(run: RunFolder, settings: Settings) -> Iterator[str]:
    path, task = as_word(run.path), task_of(settings)
    purpose, command = task.use
    device = " --device cpu" if settings.get("device") == "cpu" else ""
    yield f"  {f'To {purpose}:':12}llmhip {command.format(path=path, device=device)}"
    yield f"  To export:  llmhip convert {path} {_unused(Path(task.export))}"


def _unused(wanted: Path) -> str:
    """`convert` replaces nothing, and the run itself may have that name."""
    names = (wanted.name if n == 1 else f"{wanted.stem}-{n}{wanted.suffix}" for n in count(1))
    return next(name for name in names if not os.path.lexists(name))
