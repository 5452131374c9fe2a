"""`llmhip convert`."""

from pathlib import Path

import click

from llmhip._cli.group import main, say
from llmhip._settings.values import PATH


@main.command()
@click.argument("source", metavar="SRC")
@click.argument("destination", metavar="DST", type=PATH)
@click.option(
    "--precision",
    type=click.Choice(["fp32", "bf16", "fp16", "q8_0", "q4_k_m", "q4_0"]),
    help="How DST stores the weights. The last four are for GGUF.  "
    "[default: as SRC has them, or fp16 for GGUF]",
)
@click.option(
    "--adapter", is_flag=True, help="Write LoRA's adapters as a PEFT folder. Without it they are merged."
)
def convert(source: str, destination: Path, precision: str | None, adapter: bool) -> None:
    """Convert a model to or from Hugging Face's form, or to GGUF.

    SRC is a hub name, a Hugging Face or PEFT folder, a nanoGPT .pt, a model or GGUF file, or a run. DST is a
    model file if its name ends in .safetensors, or for GPT-2 in .bin; a file for llama.cpp and Ollama if it
    ends in .gguf; and otherwise a Hugging Face folder.

    \b
      llmhip convert gpt2 gpt2_124M.bin
      llmhip convert run my-model
      llmhip convert run my-model.gguf --precision q4_k_m
    """
    from llmhip._models import conversion

    say(conversion.convert(source, destination, precision, adapter))
