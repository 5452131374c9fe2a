"""`llmhip sample` and `llmhip eval`."""

import io
import json
import sys
from pathlib import Path
from typing import Any

import click

from llmhip._base.terminal import without_control_codes
from llmhip._cli.group import main
from llmhip._cli.values import (
    COUNT,
    DEVICE_OPTION,
    JSON_FLAG,
    MARKERS_OPTION,
    PATH,
    PRECISION,
    TEXT,
    Number,
    text_encoding,
)

_FROM_THE_HUB = "\0"  # no file has this name
_LARGEST = 2**31 - 2  # that the trainer can count to


@main.command()
@click.argument("model")
@click.option(
    "--prompt", default="", type=TEXT, help="The text to continue.  [default: start a new document]"
)
@click.option("--tokens", default=100, type=click.IntRange(1, _LARGEST), help="The most tokens to draw.")
@click.option("--temperature", default=1.0, type=Number(min=0), help="0 always takes the likeliest token.")
@click.option(
    "--top-k", type=click.IntRange(0, _LARGEST), help="Draw from this many likeliest tokens; 0 is all."
)
@click.option(
    "--top-p", type=Number(0, 1, min_open=True), help="Draw from the likeliest that make up this share."
)
@click.option("--seed", type=click.IntRange(0, _LARGEST + 1), help="[default: a new one each time]")
@click.option("--past-end", is_flag=True, help="Go on after the model ends its document.")
@MARKERS_OPTION
@DEVICE_OPTION
def sample(model: str, prompt: str, **settings: Any) -> None:
    """Print a prompt and a model's continuation of it.

    MODEL is a run folder, a model file, a Hugging Face folder, a hub name or a nanoGPT .pt.

    \b
      llmhip sample run --prompt "Once upon a time" --top-k 40
    """
    from llmhip._use import sampling

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model can draw what this locale cannot show
    pieces = sampling.sample(model, prompt, **settings)
    first = next(pieces, "")  # so that an error comes before any text
    try:
        click.echo(without_control_codes(prompt) + first, nl=False)
        for piece in pieces:
            click.echo(piece, nl=False)
    finally:
        click.echo()


@main.command("eval")
@click.argument("model")
@click.argument("text", metavar="[FILE]", required=False, type=PATH)
@click.option(
    "--hellaswag",
    metavar="[FILE]",
    is_flag=False,
    flag_value=_FROM_THE_HUB,
    help="Score HellaSwag: downloaded, or from a .jsonl, .parquet or llm.c .bin.",
)
@click.option(
    "-t",
    "--seq-len",
    type=COUNT,
    help="Tokens read at a time.  [default: the model's context; under RoPE, at most 4096]",
)
@click.option("--encoding", default="utf-8", callback=text_encoding, help="Of a text FILE.")
@MARKERS_OPTION
@click.option("--precision", type=PRECISION, help="[default: bf16 on a GPU, fp32 on the CPU]")
@DEVICE_OPTION
@JSON_FLAG
def evaluate(model: str, text: Path | None, hellaswag: str | None, as_json: bool, **settings: Any) -> None:
    """Give a model's perplexity on a file, or its HellaSwag accuracy.

    MODEL is as for sample. FILE is plain text or a token shard.

    \b
      llmhip eval run held-out.txt
      llmhip eval gpt2 --hellaswag
    """
    if not text and not hellaswag:
        raise click.UsageError("Give a FILE to score, or --hellaswag, or both.")
    from llmhip._prepare.hellaswag import download_hellaswag
    from llmhip._use import evaluation

    examples = download_hellaswag() if hellaswag == _FROM_THE_HUB else Path(hellaswag) if hellaswag else None
    scores = evaluation.evaluate(model, text, examples, **settings)
    click.echo(json.dumps(scores) if as_json else evaluation.as_text(scores))
