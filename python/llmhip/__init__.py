"""Trains language models on your own files. Each function does what the `llmhip` subcommand of its name does.

Each imports its work when it is called, which keeps `llmhip --help` quick.
"""

import os
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from llmhip._base.errors import UserError
from llmhip._train.result import Run

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from llmhip._cli.arguments import Call
    from llmhip._parity.comparison import Report
    from llmhip._use.chatting import Conversation

__all__ = [
    "Run", "UserError", "bench", "chat", "convert", "doctor", "embed", "evaluate", "explain", "generate",
    "inspect", "parity", "plan", "plot", "prepare", "sample", "self_test", "train",
]  # fmt: skip

_Path = str | os.PathLike[str]  # which a Run is too
_Inputs = _Path | Iterable[_Path] | Iterable[Mapping[str, Any]]
_Option = _Path | float | Sequence[str] | None


def train(
    inputs: _Inputs = (),
    *,
    out: _Path | None = None,
    init: _Path | None = None,
    config: _Path | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    val_data: _Inputs = (),
    batch_size: int | None = None,
    seq_len: int | None = None,
    learning_rate: float | None = None,
    device: str | None = None,
    gpus: int | None = None,
    on_event: Callable[[dict[str, Any]], None] | None = None,
    **settings: _Option,
) -> Run:
    """Trains or resumes the run in `out`, on files or records. `settings` are a settings file's other keys.

    `on_event` takes the trainer's JSON events, in place of the progress bar. Ctrl-C saves, and then raises
    KeyboardInterrupt.
    """
    from llmhip._cli import train as command

    call = _call("train")
    call.require_functions(on_event=on_event)
    named = {"steps": steps, "batch_size": batch_size, "seq_len": seq_len, "learning_rate": learning_rate}
    paths = {name: call.name(name, x) for name, x in {"out": out, "init": init}.items() if x is not None}
    given = call.options(epochs=epochs, device=device, gpus=gpus, **paths, **named, **settings)
    with call.inputs("inputs", inputs) as names, call.inputs("val_data", val_data) as val_names:
        given = call.options(inputs=names, val_data=val_names) | given
        run, stopped_by = command.start(given, call.path_if_any("config", config), on_event)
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
    """Yields the text that follows `prompt` as it is generated, in whole characters."""
    from llmhip._use import sampling

    call = _call("sample")
    call.require("prompt", prompt, str, "a string")
    sampling_options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    computing = {"precision": precision, "base_bits": base_bits, "threads": threads, "device": device}
    settings = call.options(
        tokens=tokens, past_end=past_end, markers=markers, **sampling_options, **computing
    )
    return sampling.sample(call.name("model", model), prompt, **settings)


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
    """Yields the reply to `prompt`, a message or a list of them, as it is generated.

    With no prompt, returns a conversation for a `with` block, whose `reply(message)` does the same.
    `options` are the command's, and `on_note` takes what the command would print to standard error.
    """
    from llmhip._use.chatting import Conversation, one_reply

    call = _call("chat")
    call.require("prompt", prompt, Sequence | None, "a string or a list of messages")
    settings = call.options(system=system, **options) | call.of_chats(tools, chat_template_kwargs, on_note)
    if prompt is None:
        return Conversation(call.name("model", model), **settings)
    return one_reply(call.name("model", model), prompt, **settings)


def generate(
    model: _Path,
    prompts: _Path | Iterable[_Path | Mapping[str, Any] | Sequence[dict[str, Any]]],
    *,
    tools: Sequence[dict[str, Any]] = (),
    chat_template_kwargs: dict[str, Any] | None = None,
    on_note: Callable[[str], None] | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Returns the objects that the command prints, each with a `prompt` and its `reply`.

    `prompts` is a file, or a list of strings, chats or records. The other arguments are as for `chat`.
    """
    from llmhip._base.terminal import print_note
    from llmhip._use import generating

    call = _call("generate")
    name = call.name("model", model)
    settings = call.options(**options) | call.of_chats(tools, chat_template_kwargs, on_note)
    with call.prompts(prompts, settings, on_note or print_note) as read:
        return list(generating.generate(name, read, **settings)) if read else []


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

    call = _call("embed")
    call.require_functions(on_note=on_note)
    computing = {"precision": precision, "base_bits": base_bits, "threads": threads, "device": device}
    settings = call.options(seq_len=seq_len, normalize=normalize, prompt_name=prompt_name, **computing)
    listed = call.items("texts", texts, "a string or a list of them")
    vectors = embed_texts(call.name("model", model), listed, on_note, **settings)
    return vectors.ravel() if isinstance(texts, str) else vectors


def evaluate(
    model: _Path, data: _Inputs = (), *, hellaswag: _Path | bool = False, **options: _Option
) -> dict[str, Any]:
    """Returns what `llmhip eval --json` prints, for one file or for records.

    `hellaswag` is a file of its examples, or True to download them. `options` are the command's others.
    """
    from llmhip._prepare.hellaswag import download_hellaswag
    from llmhip._use import evaluation

    call = _call("eval")
    name, settings = call.name("model", model), call.options(**options)
    with call.inputs("data", data) as files:
        if len(files) > 1 or not (files or hellaswag):
            raise UserError("llmhip.eval: give one file or a list of records to score, or hellaswag=True.")
        examples = (
            download_hellaswag() if hellaswag is True else call.path_if_any("hellaswag", hellaswag or None)
        )
        return evaluation.evaluate(name, Path(files[0]) if files else None, examples, **settings)


eval = evaluate  # the command's name, which `import *` must not put in place of Python's own


def prepare(
    inputs: _Inputs,
    out: _Path,
    *,
    tokenizer: _Path = "gpt2",
    val_fraction: float | None = None,
    val_data: _Inputs = (),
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

    call = _call("prepare")
    reading = {"encoding": encoding, "column": column, "template": template, "val_fraction": val_fraction}
    settings = call.options(tokenizer=call.name("tokenizer", tokenizer), **reading, **options)
    folder, seq_len = call.path("out", out), settings.pop("seq_len", None)
    with call.inputs("inputs", inputs) as names, call.inputs("val_data", val_data) as val_names:
        if not names:
            raise UserError("llmhip.prepare: inputs is empty. Give files or records.")
        settings |= call.options(val_data=val_names)
        summary = preparing.prepare(names, folder, Settings(**settings), seq_len)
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

    call = _call("convert")
    settings, path = call.options(precision=precision, adapter=adapter), call.path("destination", destination)
    conversion.convert(call.name("source", source), path, **settings)
    return path


def plan(model: _Path, **options: _Option) -> dict[str, Any]:
    """Returns what `llmhip plan --json` prints, whose `fits` says whether the job does."""
    from llmhip._use import planning

    call = _call("plan")
    return planning.plan_as_object(call.name("model", model), call.with_defaults(**options))


def inspect(path: _Path) -> dict[str, Any]:
    """Returns what `llmhip inspect --json` prints."""
    from llmhip._use.inspection import describe

    return describe(_call("inspect").path("path", path))


def plot(runs: _Path | Iterable[_Path], output: _Path = "plot.png") -> Path:
    """Draws one run or several in `output`, which ends in .png, .svg or .pdf. Returns that path."""
    from llmhip._base.terminal import print_note
    from llmhip._use import plotting

    call = _call("plot")
    paths = [call.path("runs", run) for run in call.items("runs", runs, "a run or a list of them")]
    if not paths:
        raise UserError("llmhip.plot: runs is empty. Give a run or a list of them.")
    picture: Path = call.options(output=call.name("output", output))["output"]
    plotting.plot(paths, picture, print_note)
    return picture


def parity(**options: _Option) -> "Report":
    """Returns a report that prints as the command's. Its `failures` is empty if all is well."""
    from llmhip._cli.parity import compare, draw

    settings = _call("parity").with_defaults(**options)
    picture = settings.pop("plot")
    draw(report := compare(**settings), picture)
    return report


def bench(**options: _Option) -> dict[str, Any]:
    """Returns what `llmhip bench --json` prints."""
    from llmhip._use import benchmark

    return benchmark.measure(**_call("bench").with_defaults(**options))


def self_test(*, device: str = "auto") -> str:
    """Returns the command's report. Raises UserError if a kernel is off."""
    from llmhip._cli.device import self_test_command
    from llmhip._trainer import ask

    return ask(*self_test_command(**_call("self-test").with_defaults(device=device)))


def doctor(*, sysroot: _Path = "/", binary: _Path | None = None) -> dict[str, Any]:
    """Returns what `llmhip doctor --json` prints."""
    from llmhip._diagnose.doctor.examining import examine
    from llmhip._diagnose.doctor.report import report_as_object

    call = _call("doctor")
    return report_as_object(examine(call.path("sysroot", sysroot), call.path_if_any("binary", binary)))


def explain(log: _Path) -> dict[str, Any]:
    """Returns what `llmhip explain --json` prints for that file."""
    from llmhip._diagnose.explain import explain as explain_log
    from llmhip._diagnose.findings import as_object

    with _call("explain").path("log", log).open("rb") as file:
        return as_object(explain_log(file))


def _call(command: str) -> "Call":
    from llmhip._cli.arguments import Call

    return Call(command)
