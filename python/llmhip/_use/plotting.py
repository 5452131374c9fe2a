"""`llmhip plot`: draws the logs of one or several runs."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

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
from llmhip._formats.run_log import LOG_NAME, RunLog, Series, read_log
from llmhip._models.runs import choose_model

_PANELS = {
    "trl": "Loss",
    **{key: name[0].upper() + name[1:] for key, name in MEASURES.items()},
    "eval": "HellaSwag accuracy",
    "lr": "Learning rate",
    "norm": "Gradient norm",
    "tok/s": "Throughput, tokens/s",
}
_VALIDATION: dict[str, Any] = {"linestyle": ":", "marker": "o", "markersize": 4, "zorder": 4}
_KEPT: dict[str, Any] = {
    "linestyle": "",
    "marker": "*",
    "markersize": 15,
    "markeredgecolor": "black",
    "zorder": 5,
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


def plot(runs: Sequence[Path], path: Path, note: Callable[[str], None]) -> None:
    """Each run is a folder or a log."""
    logs = [read_log(run) for run in runs]
    for log in logs:
        if lines := log.unread_lines:
            others = f", and {len(lines) - 1:,} more" if lines[1:] else ""
            note(f"{log.path}: left out line {lines[0]}{others}: not a whole log line.")
    with (
        matplotlib.rc_context(_STYLE),  # type: ignore[arg-type]
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.filterwarnings("always", "Glyph")
        save_figure(draw(logs), path)
    if path.suffix.lower() != ".svg" and any("Glyph" in str(warning.message) for warning in caught):
        note("the font lacks some letters of a run's name. An SVG keeps them.")


def draw(logs: Sequence[RunLog]) -> Figure:
    """A panel for each quantity that any of the logs has, and a colour for each log. The losses share one."""
    for log in logs:
        if not any(map(log.series.get, [*_PANELS, "tel"])):
            raise UserError(f"{log.path}: has not logged a step yet. Wait for one, or give another run.")
    names = [name for name in _PANELS if name == "trl" or any(log.series.get(name) for log in logs)]
    columns = max(len(names) - 1, 1)  # of the panels under the losses
    heights = [4.2, 2.8][: len(names)]
    figure = Figure(figsize=(max(3.6 * columns, 8), sum(heights) + 0.5), layout="constrained")
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    lines = [Line2D([], [], color=f"C{i}", linestyle="--" if i // 10 % 2 else "-") for i in range(len(logs))]

    for place, name in enumerate(names):
        first = figure.axes[0] if figure.axes else None
        axes = figure.add_subplot(grid[1, place - 1] if place else grid[0, :], sharex=first)
        axes.set(title=_PANELS[name], xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        for log, line in zip(logs, lines, strict=True):
            if points := log.series.get(name):
                _draw_series(axes, points, line, noisy=name in _NOISY)
        _scale(axes, name)
    _add_validation(figure.axes[0], logs, lines)
    figure.legend(lines, _labels(logs), loc="outside upper center", ncols=min(len(logs), 3), frameon=False)
    return figure


def _add_validation(axes: Axes, logs: Sequence[RunLog], lines: list[Line2D]) -> None:
    """With a star at the step that each run's model is from, and a key to both."""
    key: dict[str, dict[str, Any]] = {"training": {}} if axes.lines else {}
    for log, line in zip(logs, lines, strict=True):
        if points := log.series.get("tel", {}):
            axes.plot(list(points), list(points.values()), color=line.get_color(), **_VALIDATION)
            key["validation"] = _VALIDATION
        step = _kept_step(log)
        # A step's training loss is logged under the number of steps before it.
        if step and (loss := points.get(step, log.series.get("trl", {}).get(step - 1))) is not None:
            axes.plot([step], [loss], color=line.get_color(), **_KEPT)
            key["kept step"] = _KEPT
    axes.legend(
        [Line2D([], [], color="grey", **style) for style in key.values()], list(key), loc="upper right"
    )


def _kept_step(log: RunLog) -> int:
    """Or 0. A run that is still going may remove a checkpoint at any time."""
    with suppress(UserError, OSError):
        if log.path.name == LOG_NAME and (model := choose_model(log.path.parent)):
            return model.step
    return 0


def _draw_series(axes: Axes, points: Series, line: Line2D, *, noisy: bool) -> None:
    steps, values = np.array(list(points)), np.array(list(points.values()))
    style = {"color": line.get_color(), "linestyle": line.get_linestyle()}
    reach = len(values) // 100
    if noisy and reach:
        axes.plot(steps, values, alpha=0.25, linewidth=0.7, **style)  # type: ignore[arg-type]
        values = _moving_mean(values, reach)
    axes.plot(steps, values, marker="." if len(values) <= (1 if noisy else 50) else "", zorder=3, **style)  # type: ignore[arg-type]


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
