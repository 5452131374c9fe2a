"""`llmhip train`."""

from __future__ import annotations

import json
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from llmhip._base.errors import UserError
from llmhip._cli.group import main
from llmhip._cli.prepare import ReadingCommand
from llmhip._settings import GROUPS, RIVALS, SYNONYMS, TABLE, Settings, flag, options, overlay, stages

if TYPE_CHECKING:
    from llmhip._train.result import Run
    from llmhip._trainer import Event


class TrainCommand(ReadingCommand):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for option in self.params:
            if isinstance(option, click.Option) and option.name == "tokenizer":
                option.show_default = "the model's own"
            elif option.name == "earlier":
                option.callback = _stages

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        listed = (x for x in self.get_params(ctx) if isinstance(x, click.Option))
        records = {option.name: record for option in listed if (record := option.get_help_record(ctx))}
        groups = {
            heading: [records.pop(x) for x in names if x in records] for heading, names in GROUPS.items()
        }
        for heading, rows in (groups | {"Help": list(records.values())}).items():
            with formatter.section(heading):
                formatter.write_dl(rows)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Allows the `--` that other commands want before flags that they hand on."""
        if ("-h", "1") in pairwise(args):  # which would print the help, and pass for success
            raise click.UsageError("-h is --help here. For the trainer's -h 1, use --hellaswag FILE.", ctx)
        following = args[args.index("--") + 1 :] if "--" in args else []
        if following and following[0].startswith("-") and not Path(following[0]).exists():
            args.remove("--")
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if meant := SYNONYMS.get(error.option_name.lstrip("-").replace("-", "_")):
                hint = "Inputs take no flag." if meant == "inputs" else f"Did you mean {flag(meant)}?"
                raise click.UsageError(f"No such option '{error.option_name}'. {hint}", ctx) from error
            raise


def _stages(_ctx: click.Context, _param: click.Parameter, lines: tuple[str, ...]) -> tuple[stages.Stage, ...]:
    try:
        return tuple(map(stages.parse, lines))
    except ValueError as error:
        raise click.BadParameter("each line is like `until=100 steps=200 learning_rate=0.001`.") from error


@main.command(cls=TrainCommand)
@options(*TABLE)
@click.pass_context
def train(context: click.Context, /, config: Path | None, **values: Any) -> None:
    """Train a model on your own files, or resume a run.

    INPUT is a file, a folder, a glob or a hub data set, as for `prepare`. Settings that you leave out are
    chosen to suit the size of the data. Ctrl-C saves a checkpoint, and the same command resumes from it.
    Most of the C trainer's other flags, such as --plan and --recompute, work here too.

    \b
      llmhip train notes/ --init HuggingFaceTB/SmolLM2-135M -o run
      llmhip train chats.jsonl --init HuggingFaceTB/SmolLM2-135M-Instruct --lora 16 -o run
      llmhip train pairs.csv --task pair-score --init HuggingFaceTB/SmolLM2-135M -o run
      llmhip train notes/ --init layers=4,channels=256,heads=4 --tokenizer bytes -o small
      llmhip train -o run --steps 500
    """
    typed = ParameterSource.COMMANDLINE
    given = {name: value for name, value in values.items() if context.get_parameter_source(name) == typed}
    try:
        _, stopped_by = start(given, config)
    except KeyboardInterrupt:
        click.echo("\nStopped. Run this again to continue.", err=True)
        stopped_by = signal.SIGINT
    if stopped_by:
        raise SystemExit(128 + stopped_by)


def start(
    given: Settings, config: Path | None, report: Callable[[Event], None] | None = None
) -> tuple[Run | None, int]:
    """Returns the run, and the signal that stopped it or 0."""
    from llmhip._cli.config import ConfigFile, read_config, read_file

    given = {name: list(value) if isinstance(value, tuple) else value for name, value in given.items()}
    given = {name: value for name, value in given.items() if value != []}
    file = read_file(config, train, given) if config else ConfigFile({})
    from_file = {name: value for name, value in file.settings.items() if value != []}
    settings = overlay(from_file, given)
    if stages.changed(from_file, settings) and "earlier" not in given:
        settings.pop("earlier", None)  # as it is not that run that is repeated
    if "steps" in settings and "epochs" in settings:
        raise UserError("--steps and --epochs both say how long to train. Give one of them.", 2)
    if "val_data" in settings and "val_fraction" in settings:
        raise UserError("--val-data and --val-fraction both choose the validation data. Give one of them.")
    for name, other in RIVALS.items():
        if name in settings and other in settings:
            raise UserError(f"{flag(name)} is {flag(other)} expressed another way. Give one of them.", 2)
    if "out" not in settings:
        raise UserError("name the run folder with -o, as in: llmhip train notes/ --init gpt2 -o run", 2)

    from llmhip._train.job import Job
    from llmhip._train.progress import Display

    with ExitStack() as stack:
        if report is None:
            report = _print_json if settings.get("json") else stack.enter_context(closing(Display()))
        for note in file.notes:
            report({"event": "note", "text": note})
        stack.enter_context(file.access())
        job = Job(settings, lambda path: read_config(path, train), report)
        if isinstance(report, Display):
            job.on_signal, report.epochs_at = report.stopping, lambda step: job.epochs_at(step)
            job.shows_replies = True
        return job.run(), job.signal


def _print_json(event: Event) -> None:
    click.echo(json.dumps(event))
