"""`llmhip prepare`."""

from pathlib import Path
from typing import Any

import click

from llmhip._cli.group import Command, main, say
from llmhip._settings import Use, names_for, options
from llmhip._settings.values import PATH


class ReadingCommand(Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if sum(word.partition("=")[0] == "--column" for word in args) > 1:  # click would keep only the last
            raise click.UsageError(
                r"--column takes one name. To join several, use --template '{prompt}\n{solution}'.", ctx
            )
        for index in (index for index, word in enumerate(args) if word == "--val-data"):
            if not any(word.startswith("-") for word in (args[0], *(args[index + 2 : index + 3] or "-"))):
                raise click.UsageError(  # as from a shell's glob, whose other files would be trained on
                    "--val-data takes one name. Put a glob in quotes, or repeat the option.", ctx
                )
        return super().parse_args(ctx, args)


@main.command(cls=ReadingCommand)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("-o", "--out", metavar="DIR", required=True, type=PATH, help="Folder for the shards.")
@options(*names_for(Use.READS))
@options("seq_len", help="Cut the texts of pairs to this many tokens.")
def prepare(inputs: tuple[str, ...], out: Path, seq_len: int | None, **settings: Any) -> None:
    """Turn texts, chats or pairs into token shards.

    INPUT is a text, JSON, CSV, Excel, Parquet or Arrow file, which may be compressed; a folder; a glob; -
    for standard input; or OWNER/NAME of a Hugging Face data set.

    Writes train_*.bin, val_*.bin and tokenizer.bin, in place of the shards that it wrote to DIR before.
    """
    from llmhip._prepare import Settings
    from llmhip._use import preparing

    say(preparing.prepare(inputs, out, Settings(**settings), seq_len).describe(out))
