"""`llmhip plan`."""

from typing import Any

import click

from llmhip._cli.group import main
from llmhip._settings import options
from llmhip._settings.values import COUNT, JSON_FLAG, PRECISION_OR_AUTO


@main.command()
@click.argument("model")
@options("task", help="What will be trained, as in `train`.  [default: text]")
@options("batch_size", help="Sequences or pairs in a batch.  [default: 4, or 32 pairs]")
@options("seq_len", help="Tokens in a sequence.  [default: 1024, or a shorter context]")
@click.option("-d", "--tokens-per-step", type=COUNT, help="Tokens to accumulate over.  [default: one batch]")
@click.option(
    "--memory",
    metavar="SIZE",
    help="Plan for a GPU with this much free memory, as in 16GiB.  [default: this machine's]",
)
@options("gpus", help="Plan for this many GPUs, which can split a frozen model between them.")
@options("zero_stage", hidden=False, metavar="0|1", help="1 divides the optimizer state among the GPUs.")
@options("lora", "lora_alpha", "lora_targets", "base_bits")
@options("optimizer")
@click.option(
    "--balance",
    type=float,
    metavar="X",
    help="The weight of the experts' balancing loss. With it, a batch is never split.",
)
@click.option("--precision", type=PRECISION_OR_AUTO, help="[default: auto, the faster on the device]")
@options("device")
@JSON_FLAG
def plan(model: str, as_json: bool, **flags: Any) -> None:
    """Tell whether training a model fits a card, before downloading it.

    MODEL is a hub name, a model's folder or file, a run folder, or a new model's shape. Only its config is
    read. Exits with status 3 if nothing fits.

    \b
      llmhip plan Qwen/Qwen3-0.6B -b 8 -t 2048 --memory 16GiB
    """
    from llmhip._use import planning

    planning.plan(model, flags, as_json)
