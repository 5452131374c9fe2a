"""The `llmhip` command. Each subcommand imports its work when it runs, which keeps --help quick."""

from __future__ import annotations

import importlib.util
import io
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import click

from llmhip._errors import UserError

if TYPE_CHECKING:
    from llmhip._model import Precision

PATH = click.Path(path_type=Path)
COUNT = click.IntRange(min=1)
PRECISION = click.Choice(["fp32", "bf16"])
JSON_FLAG = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


class Command(click.Command):
    """Shows what the user can put right as one line, and exits with its status."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            message = f"{error.filename}: {error.strerror}. Check the path." if error.filename else error
            failure = UserError(str(message))
        except UserError as error:
            failure = error
        click.echo(f"error: {failure}", err=True)
        raise SystemExit(failure.status)


class Number(click.FloatRange):
    """A range that NaN cannot slip through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return number if math.isfinite(number) else self.fail(f"{value} is not a finite number.", param, ctx)


def text_encoding(_ctx: click.Context, _param: click.Parameter, name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError as error:
        raise click.BadParameter(f"{name} is not a text encoding. Try utf-8, utf-16 or cp1252.") from error
    return name


def device_name(_ctx: click.Context, _param: click.Parameter, name: str) -> str:
    if not re.fullmatch(r"auto|cpu|gpu(:\d+)?", name):
        raise click.BadParameter(f"{name} is none of auto, cpu, gpu and gpu:N.")
    return name


def picture(_ctx: click.Context, _param: click.Parameter, path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.BadParameter(f"{path} must end in .png, .svg or .pdf.")
    return path


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="llmhip")
def main() -> None:
    """Data, models and checks for the llmhip GPT-2 trainer."""


@main.command(cls=Command)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=PATH)
@click.option("-o", "--out", metavar="DIR", required=True, type=PATH, help="Folder for the shards.")
@click.option(
    "--val-fraction",
    default=0.1,
    type=Number(0, 1, min_open=True, max_open=True),
    help="Share of the tokens, from the start, kept for validation.",
)
@click.option("--tokenizer", default="gpt2", help="gpt2, bytes, or a model's folder or hub name.")
@click.option("--encoding", default="utf-8", callback=text_encoding, help="Encoding of the files.")
def prepare(inputs: tuple[Path, ...], out: Path, val_fraction: float, tokenizer: str, encoding: str) -> None:
    """Turn text files, or folders of them, into token shards.

    Writes train_*.bin, val_*.bin and tokenizer.bin, in place of any earlier shards in DIR.
    """
    from llmhip import _prepare

    click.echo(_prepare.prepare(inputs, out, val_fraction, tokenizer, encoding))


@main.command(cls=Command)
@click.argument("source", metavar="SRC")
@click.argument("destination", metavar="DST", type=PATH)
@click.option("--precision", default="fp32", type=PRECISION, help="How DST stores the weights.")
def convert(source: str, destination: Path, precision: Precision) -> None:
    """Convert a GPT-2 model to or from Hugging Face's form.

    SRC is a hub name, a Hugging Face folder, a .bin model or a run folder. DST is a .bin model if its name
    ends so, and otherwise a Hugging Face folder.

    \b
      llmhip convert gpt2 gpt2_124M.bin
      llmhip convert run my-model
    """
    from llmhip import _convert

    click.echo(_convert.convert(source, destination, precision))


@main.command(cls=Command)
@click.option("--trainer", metavar="FILE", type=PATH, help="A trainer binary.  [default: the one built here]")
@click.option("--model", metavar="FILE", type=PATH, help="A .bin model.  [default: a small random one]")
@click.option("--data", metavar="FILE", type=PATH, help="A token shard.  [default: random tokens]")
@click.option("--device", default="auto", callback=device_name, help="auto, cpu, gpu or gpu:N.")
@click.option("--precision", type=PRECISION, help="[default: the trainer's own for the device]")
@click.option("-b", "--batch-size", default=4, type=COUNT, help="Sequences in a micro-batch.")
@click.option("-t", "--seq-len", default=64, type=COUNT, help="Tokens in a sequence.")
@click.option("-x", "--steps", default=10, type=COUNT, help="Training steps.")
@click.option("--accumulate", default=1, type=COUNT, help="Micro-batches in a step.")
@click.option("-l", "--learning-rate", type=Number(min=0), help="[default: 1e-3, or 1e-4 with --model]")
@click.option("-c", "--weight-decay", default=0.0, type=Number(min=0), help="AdamW's decay of the matrices.")
@click.option("-r", "--recompute", type=click.IntRange(0, 2), help="The trainer's -r.")
@click.option("--plot", metavar="FILE", type=PATH, callback=picture, help="Draw the result: PNG, SVG or PDF.")
def parity(
    trainer: Path | None, model: Path | None, data: Path | None, plot: Path | None, **settings: Any
) -> None:
    """Check a trainer against PyTorch in float64.

    Compares the logits and every gradient of the first step, and the loss of each step. Exits with status 1
    if any is off: by more than 1e-4 in fp32, or more than twice as far as PyTorch's own bf16 in bf16.
    """
    from llmhip._trainer import find_trainer

    trainer = find_trainer(trainer)
    if importlib.util.find_spec("torch") is None:
        raise UserError("parity needs PyTorch, and any build will do: pip install torch")
    from llmhip._parity import Recipe, check_parity, load_inputs

    if settings["learning_rate"] is None:
        settings["learning_rate"] = 1e-4 if model else Recipe.learning_rate
    recipe = Recipe(**settings)
    report = check_parity(trainer, *load_inputs(model, data, recipe), recipe)
    click.echo(report)
    if plot:
        from llmhip._parity_plot import plot_report

        plot_report(report, plot)
    if report.failures:
        raise SystemExit(1)


@main.command(cls=Command)
@click.option("--sysroot", metavar="DIR", default="/", type=PATH, help="Inspect the machine copied to DIR.")
@click.option("--binary", metavar="FILE", type=PATH, help="Also inspect a HIP program or library.")
@JSON_FLAG
def doctor(sysroot: Path, binary: Path | None, as_json: bool) -> None:
    """Say why this machine cannot train on its AMD GPU.

    Needs no root, ROCm or PyTorch, and changes nothing. Exits with status 1 if it finds an error.
    """
    from llmhip._doctor import examine, print_report

    report = examine(sysroot, binary)
    print_report(report, as_json)
    if any(finding.severity == "error" for finding in report.findings):
        raise SystemExit(1)


@main.command(cls=Command)
@click.argument("log", metavar="[FILE]", default="-", type=click.Path(allow_dash=True, readable=False))
@JSON_FLAG
def explain(log: str, as_json: bool) -> None:
    """Name the cause of a failure in the log of any ROCm or CUDA program.

    Reads standard input if FILE is absent or "-".
    """
    from llmhip._explain import explain as explain_log
    from llmhip._findings import print_findings

    with click.open_file(log, "rb") as stream:
        print_findings(explain_log(cast(BinaryIO, stream)), as_json)
