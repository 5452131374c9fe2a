"""`llmhip plot`: draws the logs of one or several runs."""

import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from llmhip._base.errors import UserError
from llmhip._base.figure_file import save_figure
from llmhip._base.tasks import MEASURES
from llmhip._base.terminal import printable
from llmhip._formats.model import Array
from llmhip._formats.run_log import LOG_NAME, RunLog, Series

_PANELS = {
    "trl": "Training loss",
    "tel": "Validation loss",
    **{key: name[0].upper() + name[1:] for key, name in MEASURES.items()},
    "eval": "HellaSwag accuracy",
    "lr": "Learning rate",
    "norm": "Gradient norm",
    "tok/s": "Throughput, tokens/s",
}
_NOISY = ("trl", "norm", "tok/s")
_STYLE = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.formatter.limits": (-3, 7),
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.3,
    "svg.fonttype": "none",
    "text.parse_math": False,  # a run's name is not a formula
    "text.usetex": False,
}


def plot(logs: Sequence[RunLog], path: Path) -> bool:
    """Returns whether every letter could be drawn. An SVG leaves that to its viewer."""
    with (
        matplotlib.rc_context(_STYLE),  # type: ignore[arg-type]
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.filterwarnings("always", "Glyph")
        save_figure(draw(logs), path)
    return path.suffix.lower() == ".svg" or not any("Glyph" in str(warning.message) for warning in caught)


def draw(logs: Sequence[RunLog]) -> Figure:
    """A panel for each quantity that any of the logs has, and a colour for each log."""
    for log in logs:
        if not any(map(log.series.get, _PANELS)):
            raise UserError(f"{log.path}: records no step yet. Wait for one, or give another run.")
    names = [name for name in _PANELS if any(log.series.get(name) for log in logs)]
    rows = 1 if len(names) <= 3 else 2
    columns = math.ceil(len(names) / rows)
    figure = Figure(figsize=(max(4.5 * columns, 7), 3.4 * rows + 0.5), layout="constrained")
    lines = [Line2D([], [], color=f"C{i}", linestyle="--" if i // 10 % 2 else "-") for i in range(len(logs))]

    spare = rows * columns - len(names)  # which the first panel takes
    for place, name in enumerate(names, 1 + spare):
        first = figure.axes[0] if figure.axes else None
        axes = figure.add_subplot(rows, columns, (place if first else 1, place), sharex=first)
        axes.set(title=_PANELS[name], xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        for log, line in zip(logs, lines, strict=True):
            if points := log.series.get(name):
                _draw_series(axes, points, line, noisy=name in _NOISY)
        _scale(axes, name)
    figure.legend(
        lines, _labels(logs), loc="outside upper center", ncols=min(len(logs), columns), frameon=False
    )
    return figure


def _draw_series(axes: Axes, points: Series, line: Line2D, *, noisy: bool) -> None:
    steps, values = np.array(list(points)), np.array(list(points.values()))
    style = {"color": line.get_color(), "linestyle": line.get_linestyle()}
    reach = len(values) // 100
    if noisy and reach:
        axes.plot(steps, values, alpha=0.25, linewidth=0.7, **style)  # type: ignore[arg-type]
        values = _moving_mean(values, reach)
    axes.plot(steps, values, marker="." if len(values) <= 50 else "", zorder=3, **style)  # type: ignore[arg-type]


def _moving_mean(values: Array, reach: int) -> Array:
    """Centred, and narrower near the ends, so that it neither lags nor flattens the first steps."""
    places = np.arange(len(values))
    reaches = np.minimum(places, reach)
    first, end = places - reaches, np.minimum(places + reaches + 1, len(values))
    finite = np.isfinite(values)
    sums, counts = (np.append(0, np.cumsum(terms)) for terms in (np.where(finite, values, 0), finite))
    return np.where(finite, (sums[end] - sums[first]) / np.maximum(counts[end] - counts[first], 1), np.nan)


def _scale(axes: Axes, name: str) -> None:
    lowest, highest = axes.dataLim.intervaly
    if name == "norm" and 0 < 20 * lowest < highest:  # the first steps' norms would flatten all the rest
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    elif name in ("lr", "tok/s") and highest > 0:
        axes.set_ylim(0, 1.08 * highest)
    if name == "tok/s":
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))


def _labels(logs: Sequence[RunLog]) -> list[str]:
    """Each run's path, less the folders that they all share."""
    paths = [log.path.resolve() for log in logs]
    runs = [path.parent if path.name == LOG_NAME else path for path in paths]
    shared = os.path.commonpath([run.parent for run in runs])
    return [printable(str(run.relative_to(shared))) for run in runs]
