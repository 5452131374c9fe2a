"""`llmhip plot`."""

from pathlib import Path

import click

from llmhip._cli.group import main, say
from llmhip._settings.values import PATH, picture


@main.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=PATH)
@click.option(
    "-o", "--output", metavar="FILE", default="plot.png", type=PATH, callback=picture, help="PNG, SVG or PDF."
)
def plot(runs: tuple[Path, ...], output: Path) -> None:
    """Plot the losses, learning rate, gradient norm and throughput of runs.

    RUN is a run folder or a main.log, from llmhip or llm.c. It may still be running. A star marks the
    step that its model is from.

    \b
      llmhip plot run
      llmhip plot adamw muon -o optimizers.svg
    """
    from llmhip._use import plotting

    plotting.plot(runs, output, lambda text: say(f"note: {text}", err=True))
    say(output)
