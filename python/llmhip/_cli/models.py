"""`llmhip convert`, `llmhip plan` and `llmhip inspect`."""

import json
from pathlib import Path
from typing import Any

import click

from llmhip._cli.group import main, say
from llmhip._settings import options
from llmhip._settings.values import COUNT, JSON_FLAG, PATH, PRECISION_OR_AUTO


@main.command()
@click.argument("source", metavar="SRC")
@click.argument("destination", metavar="DST", type=PATH)
@click.option(
    "--precision",
    type=click.Choice(["fp32", "bf16", "fp16", "q8_0", "q4_k_m", "q4_0"]),
    help="How DST stores the weights. The last four are for GGUF.  [default: fp32, or fp16 for GGUF]",
)
@click.option(
    "--adapter", is_flag=True, help="Write LoRA's adapters as a PEFT folder. Without it they are merged."
)
def convert(source: str, destination: Path, precision: str | None, adapter: bool) -> None:
    """Convert a model to or from Hugging Face's form, or to GGUF.

    SRC is a hub name, a Hugging Face or PEFT folder, a nanoGPT .pt, a model file or a run folder. DST is a
    model file if its name ends in .safetensors, or for GPT-2 in .bin; a file for llama.cpp and Ollama if it
    ends in .gguf; and otherwise a Hugging Face folder.

    \b
      llmhip convert gpt2 gpt2_124M.bin
      llmhip convert run my-model
      llmhip convert run my-model.gguf --precision q4_k_m
    """
    from llmhip._models import conversion

    say(conversion.convert(source, destination, precision, adapter))


@main.command()
@click.argument("model")
@options("task", help="As for train.  [default: text]")
@options("batch_size", help="Sequences or pairs in a batch.  [default: 4, or 32 pairs]")
@options("seq_len", help="Tokens in a sequence.  [default: 1024, or a shorter context]")
@click.option("-d", "--tokens-per-step", type=COUNT, help="Tokens to accumulate over.  [default: one batch]")
@click.option(
    "--memory", metavar="SIZE", help="A GPU with this much free, as in 16GiB.  [default: this machine's]"
)
@options("gpus", help="Plan for each of this many, which may share a frozen model.")
@options("zero_stage", hidden=False, metavar="0|1", help="1 divides the optimizer state among the GPUs.")
@options("lora", "lora_alpha", "base_bits")
@click.option("--optimizer", metavar="NAME", help="adamw, adamw8 or muon.  [default: adamw]")
@click.option("--balance", type=float, metavar="X", help="As for train. It keeps each batch whole.")
@click.option("--precision", type=PRECISION_OR_AUTO, help="[default: auto, the faster on the device]")
@options("device")
@JSON_FLAG
def plan(model: str, as_json: bool, **flags: Any) -> None:
    """Tell whether training a model fits a card, before downloading it.

    MODEL is as for `train --init`. Only its config.json is read. Exits with status 3 if nothing fits.

    \b
      llmhip plan Qwen/Qwen3-0.6B -b 8 -t 2048 --memory 16GiB
    """
    from llmhip._use import planning

    planning.plan(model, flags, as_json)


@main.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
@JSON_FLAG
def inspect(paths: tuple[Path, ...], as_json: bool) -> None:
    """Describe a model, shard, tokenizer, checkpoint, log or run folder.

    With --json, each PATH gets one line.
    """
    from llmhip._use.inspection import as_text, describe

    for path in paths:
        click.echo((json.dumps if as_json else as_text)(describe(path)))
