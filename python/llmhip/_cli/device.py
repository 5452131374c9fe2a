"""`llmhip self-test` and `llmhip bench`."""

import json
import os
import sys

import click

from llmhip._cli.group import main
from llmhip._settings import options
from llmhip._settings.values import COUNT, JSON_FLAG, PRECISION_OR_AUTO


@main.command("self-test")
@options("device")
def self_test(device: str) -> None:
    """Check every kernel on this machine's device.

    A GPU is compared with the CPU, and a CPU's vector code with its portable code. Needs no files. Exits with
    status 1 if a kernel disagrees.
    """
    command = self_test_command(device)
    sys.stdout.flush()
    os.execv(command[0], command)


def self_test_command(device: str) -> list[str]:
    from llmhip import _build

    return [
        str(_build.trainer(device)),
        "--self-test",
        "--device",
        "cpu" if _build.means_cpu(device) else device,
    ]


def _descriptor(_ctx: click.Context, _param: click.Parameter, model: str) -> str:
    from llmhip._models.descriptors import is_descriptor

    if not is_descriptor(model):
        raise click.BadParameter(
            f"{model} is not a model's shape, such as d12 or layers=4,channels=256,heads=4."
        )
    return model


@main.command()
@click.option(
    "--model", default="d12", callback=_descriptor, help="The shape of the model to time. d12 is GPT-2 124M."
)
@click.option("-b", "--batch-size", type=COUNT, help="Sequences in a step.  [default: 32; 4 on the CPU]")
@click.option("-t", "--seq-len", type=COUNT, help="Tokens in a sequence.  [default: 1024; 64 on the CPU]")
@click.option("--precision", type=PRECISION_OR_AUTO, help="[default: auto, the faster on the device]")
@options("device")
@JSON_FLAG
def bench(
    model: str, batch_size: int | None, seq_len: int | None, precision: str | None, device: str, as_json: bool
) -> None:
    """Time training on this machine's device, kernel by kernel.

    Needs no files or downloads. The report has nothing personal in it, and is meant for bug reports.
    """
    from llmhip._use import benchmark

    report = benchmark.measure(model, device, precision, batch_size, seq_len)
    click.echo(json.dumps(report) if as_json else benchmark.as_text(report))
