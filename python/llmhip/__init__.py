"""Trains language models on your own files. Each function does what the `llmhip` subcommand of its name does.

Each imports its work when it is called, which keeps `llmhip --help` quick.
"""

import os
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from llmhip._base.errors import UserError
from llmhip._train.result import Run

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from llmhip._use.chatting import Conversation

__all__ = ["Run", "UserError", "chat", "convert", "embed", "prepare", "sample", "train"]

_Path = str | os.PathLike[str]


def train(
    inputs: _Path | Iterable[_Path] = (),
    *,
    out: _Path | None = None,
    init: _Path | None = None,
    config: _Path | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    val_data: _Path | Iterable[_Path] = (),
    batch_size: int | None = None,
    seq_len: int | None = None,
    learning_rate: float | None = None,
    device: str | None = None,
    gpus: int | None = None,
    on_event: Callable[[dict[str, Any]], None] | None = None,
    **settings: str | float | os.PathLike[str] | None,
) -> Run:
    """Trains or resumes the run in `out`. `settings` are any other keys of a settings file.

    `on_event` takes the trainer's JSON events, in place of the progress bar. Ctrl-C saves, and then raises
    KeyboardInterrupt.
    """
    from llmhip._cli import train as command

    named = {"steps": steps, "batch_size": batch_size, "seq_len": seq_len, "learning_rate": learning_rate}
    files = {"inputs": _names(inputs), "val_data": _names(val_data), "out": out, "init": init}
    given = _checked("train", epochs=epochs, device=device, gpus=gpus, **files, **named, **settings)
    run, stopped_by = command.start(given, Path(config) if config else None, on_event)
    if stopped_by:
        signal.raise_signal(stopped_by)  # now that the run is saved, the caller's own handler has its turn
    if run is None:
        raise UserError("the run was stopped before it had a model. Start it again.")
    return run


def sample(
    model: _Path,
    prompt: str = "",
    *,
    tokens: int = 100,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    past_end: bool = False,
    markers: Literal["token", "text"] = "token",
    precision: Literal["fp32", "bf16"] | None = None,
    base_bits: Literal[16, 4] | None = None,
    threads: int | None = None,
    device: str = "auto",
) -> Iterator[str]:
    """Yields the text that follows `prompt` as it is drawn, in whole characters."""
    from llmhip._use import sampling

    drawing = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    computing = {"precision": precision, "base_bits": base_bits, "threads": threads, "device": device}
    settings = _checked("sample", tokens=tokens, past_end=past_end, markers=markers, **drawing, **computing)
    return sampling.sample(os.fspath(model), prompt, **settings)


@overload
def chat(model: _Path, prompt: str | Sequence[dict[str, Any]], **options: Any) -> Iterator[str]: ...
@overload
def chat(model: _Path, **options: Any) -> "Conversation": ...
def chat(
    model: _Path,
    prompt: str | Sequence[dict[str, Any]] | None = None,
    *,
    system: str | None = None,
    tools: Sequence[dict[str, Any]] = (),
    chat_template_kwargs: dict[str, Any] | None = None,
    on_note: Callable[[str], None] | None = None,
    **options: Any,
) -> "Iterator[str] | Conversation":
    """Yields the reply to `prompt`, a message or a list of them, as it is drawn. `options` are the command's.

    With no prompt, returns a conversation for a `with` block, whose `reply(message)` does the same.
    `on_note` takes what the command would print to standard error.
    """
    from llmhip._use.chatting import Conversation, one_reply

    settings: dict[str, Any] = _checked("chat", system=system, **options) | {
        "on_note": on_note,
        "tools": tools,
        "chat_template_kwargs": chat_template_kwargs,
    }
    if prompt is None:
        return Conversation(os.fspath(model), **settings)
    return one_reply(os.fspath(model), prompt, **settings)


def embed(
    model: _Path,
    texts: str | Iterable[str],
    *,
    seq_len: int | None = None,
    normalize: bool = False,
    prompt_name: str | None = None,
    precision: Literal["fp32", "bf16"] | None = None,
    base_bits: Literal[16, 4] | None = None,
    threads: int | None = None,
    device: str = "auto",
    on_note: Callable[[str], None] | None = None,
) -> "NDArray[np.float32]":
    """Returns a row for each of `texts`, or for one text its vector. They are texts, not names of files.

    `on_note` takes what the command would print to standard error.
    """
    from llmhip._use.embedding import embed_texts

    settings = _checked(
        "embed",
        seq_len=seq_len,
        normalize=normalize,
        prompt_name=prompt_name,
        precision=precision,
        base_bits=base_bits,
        threads=threads,
        device=device,
    )
    vectors = embed_texts(os.fspath(model), [texts] if isinstance(texts, str) else texts, on_note, **settings)
    return vectors.ravel() if isinstance(texts, str) else vectors


def prepare(
    inputs: _Path | Iterable[_Path],
    out: _Path,
    *,
    tokenizer: _Path = "gpt2",
    val_fraction: float | None = None,
    val_data: _Path | Iterable[_Path] = (),
    encoding: str = "utf-8",
    column: str | None = None,
    template: str | None = None,
    **options: str | int,
) -> tuple[int, int]:
    """Writes token shards to `out`. Returns the numbers of training and validation tokens.

    `options` are the command's others.
    """
    from llmhip._prepare import Settings
    from llmhip._use import preparing

    reading = {"encoding": encoding, "column": column, "template": template, "val_data": _names(val_data)}
    settings = _checked("prepare", tokenizer=tokenizer, val_fraction=val_fraction, **reading, **options)
    seq_len = settings.pop("seq_len", None)
    summary = preparing.prepare(_names(inputs), Path(out), Settings(**settings), seq_len)
    return summary.train_tokens, summary.val_tokens


def convert(
    source: _Path,
    destination: _Path,
    *,
    precision: Literal["fp32", "bf16", "fp16", "q8_0", "q4_k_m", "q4_0"] | None = None,
    adapter: bool = False,
) -> Path:
    """Writes a file if `destination` ends in .safetensors, .bin or .gguf, or else a Hugging Face folder.

    With `adapter`, that is a PEFT folder. Without, adapters are merged.
    """
    from llmhip._models import conversion

    settings = _checked("convert", precision=precision, adapter=adapter)
    conversion.convert(os.fspath(source), Path(destination), **settings)
    return Path(destination)


def _names(inputs: _Path | Iterable[_Path] | None) -> list[str]:
    return [os.fspath(name) for name in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs or ())]


def _checked(command: str, /, **arguments: object) -> dict[str, Any]:
    """By the rules of the command's options, so that they are written once."""
    from llmhip._cli import main
    from llmhip._cli.config import checked

    return checked([(f"llmhip.{command}", *item) for item in arguments.items()], main.commands[command])
