"""`llmhip inspect`."""

import json
from pathlib import Path

import click

from llmhip._cli.group import main
from llmhip._settings.values import JSON_FLAG, PATH


@main.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
@JSON_FLAG
def inspect(paths: tuple[Path, ...], as_json: bool) -> None:
    """Describe a model, shard, tokenizer, checkpoint, log or run folder.

    A PATH may also be a hub name. Several runs are compared in one table. With --json, each gets one line.
    """
    from llmhip._use import inspection, run_table

    if len(paths) > 1 and not as_json and all(map(inspection.is_run, paths)):
        click.echo(run_table.compare(paths))
        return
    for path in paths:
        click.echo((json.dumps if as_json else inspection.as_text)(inspection.describe(path)))
