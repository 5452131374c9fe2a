"""`llmhip parity`."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from llmhip._base.errors import UserError
from llmhip._cli.group import main
from llmhip._settings import options
from llmhip._settings.values import COUNT, PATH, PRECISION, Number, picture

if TYPE_CHECKING:
    from llmhip._parity.comparison import Report


@main.command()
@click.option(
    "--trainer",
    metavar="FILE",
    type=PATH,
    help="A trainer binary.  [default: one in this folder, or else the one that `train` uses]",
)
@click.option(
    "--model", metavar="MODEL", help="Any model that `convert` reads.  [default: a small random one]"
)
@click.option("--data", metavar="FILE", type=PATH, help="A token shard.  [default: random tokens]")
@options("device")
@click.option("--precision", type=PRECISION, help="[default: the trainer's own for the device]")
@click.option("-b", "--batch-size", default=4, type=COUNT, help="Sequences in a micro-batch.")
@click.option("-t", "--seq-len", default=64, type=COUNT, help="Tokens in a sequence.")
@click.option("-x", "--steps", default=10, type=COUNT, help="Training steps.")
@click.option("--accumulate", default=1, type=COUNT, help="Micro-batches in a step.")
@click.option("-l", "--learning-rate", type=Number(min=0), help="[default: 1e-3, or 1e-4 with --model]")
@click.option("-c", "--weight-decay", default=0.0, type=Number(min=0), help="AdamW's decay of the matrices.")
@click.option(
    "-r",
    "--recompute",
    type=click.IntRange(0, 3),
    help="Recompute: 1 activations, 2 norms too, 3 whole blocks.",
)
@click.option("--plot", metavar="FILE", type=PATH, callback=picture, help="Plot the result: PNG, SVG or PDF.")
def parity(plot: Path | None, **settings: Any) -> None:
    """Check a trainer against PyTorch in float64.

    Compares the logits and every gradient of the first step, and the loss of each step. Exits with status 1
    if any is off: by more than 1e-4 in fp32, or more than twice as far as PyTorch's own bf16 in bf16.
    """
    click.echo(report := compare(**settings))
    draw(report, plot)
    if report.failures:
        raise SystemExit(1)


def compare(trainer: Path | None, model: str | None, data: Path | None, **settings: Any) -> Report:
    if importlib.util.find_spec("torch") is None:
        raise UserError("parity needs PyTorch, and any build will do: pip install torch")
    from llmhip import _build
    from llmhip._trainer import find_trainer, trainer_here

    trainer = find_trainer(trainer) if trainer else trainer_here() or _build.trainer(settings["device"])
    from llmhip._parity.check import Recipe, check_parity
    from llmhip._parity.inputs import load_inputs

    if settings["learning_rate"] is None:
        settings["learning_rate"] = 1e-4 if model else Recipe.learning_rate
    recipe = Recipe(**settings)
    return check_parity(trainer, *load_inputs(model, data, recipe), recipe)


def draw(report: Report, plot: Path | None) -> None:
    if plot:
        from llmhip._parity.plot import plot_report

        plot_report(report, plot)
