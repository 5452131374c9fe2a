"""Draws a parity report: both loss curves, and each error beside its limit."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from llmhip._base.figure_file import save_figure
from llmhip._parity.comparison import Check, Report


def plot_report(report: Report, path: Path) -> None:
    figure = Figure(figsize=(13, 4), layout="constrained")
    figure.suptitle(f"{report.title}. {report.verdict}", parse_math=False)
    curves, loss_errors, tensor_errors = figure.subplots(1, 3)

    steps = range(1, len(report.losses) + 1)
    ours, exact = zip(*(check.values for check in report.losses if check.values), strict=True)
    curves.plot(steps, exact, ".-", color="0.4", label="PyTorch, float64")
    curves.plot(steps, ours, "o", fillstyle="none", label="trainer")
    curves.set(title="Loss", xlabel="step")

    _plot_errors(loss_errors, report.losses)
    loss_errors.set(title="Relative error of the loss", xlabel="step")
    _plot_errors(tensor_errors, report.first_step)
    tensor_errors.set(
        title="Relative error in the first step", xlabel="logits, gradients from last layer to first"
    )

    for axes in figure.axes:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    tensor_errors.set_xticks([])
    save_figure(figure, path)


def _plot_errors(axes: Axes, checks: list[Check]) -> None:
    places = range(1, len(checks) + 1)
    axes.semilogy(places, [check.limit for check in checks], "_-", color="0.4", label="limit")
    axes.semilogy(places, [check.error for check in checks], "o", markersize=4, label="trainer")
    if off := [(place, check.error) for place, check in enumerate(checks, 1) if not check.passed]:
        axes.semilogy(*zip(*off, strict=True), "o", color="tab:red", label="off")
