"""Talks to a trainer binary, through its flags, JSON lines and files."""

import json
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from llmhip._base.error_output import ErrorOutput
from llmhip._base.errors import UserError
from llmhip._base.long_flags import with_long_flags
from llmhip._formats.header import HEADER_BYTES, Format, read_header
from llmhip._formats.model import Array, Config
from llmhip._formats.model_file import map_tensors

Event = dict[str, Any]

ALONE = ("-pn", "1")  # or under srun or mpirun, the trainer would take our place among their ranks

_BINARIES = ("train_gpt2amd", "train_gpt2cu", "train_gpt2")
_UNUSABLE_DEVICE = 3


def trainer_here() -> Path | None:
    """The first that is built in the current folder."""
    return next((path for name in _BINARIES if shutil.which(path := Path(name).absolute())), None)


def find_trainer(path: Path | None) -> Path:
    """`path`, or else the trainer in the current folder."""
    found = path.absolute() if path else trainer_here()
    if found and shutil.which(found):
        return found
    problem = f"{path}: is not a program" if path else f"none of {', '.join(_BINARIES)} is in this folder"
    raise UserError(f"{problem}. Build one with `make train_gpt2amd`, or name one with --trainer.")


def trainer_command(trainer: Path, flags: Mapping[str, object]) -> list[str]:
    """Training alone, reported as JSON. A flag whose value is None keeps the trainer's default."""
    pairs = [str(word) for flag, value in flags.items() if value is not None for word in (flag, value)]
    return [str(trainer), "--json", "-m", "0", "-s", "0", *ALONE, *pairs]


def as_glob(path: Path) -> str:
    """The trainer takes globs for its shards."""
    return re.sub(r"[\\*?\[]", r"\\\g<0>", str(path))


class RunFailed(UserError):
    def __init__(self, message: str, status: int = 1, events: Sequence[Event] = ()) -> None:
        super().__init__(message, status)
        self.events = list(events)  # as far as it came


def stream_events(
    command: Sequence[str], folder: Path | None = None, stdin: int = subprocess.DEVNULL
) -> Generator[Event, None, None]:
    """Yields the events as they come. Closing the iterator ends the trainer."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=folder, stdin=stdin, stdout=pipe, stderr=pipe) as process:
        try:
            errors, started = ErrorOutput(process.stderr), False
            for event in read_events(process):
                started |= event["event"] == "start"
                yield event
            process.wait()
        finally:
            process.kill()
    if process.returncode:
        raise failure(command[0], process.returncode, errors)
    if not started:
        raise UserError(f"{command[0]}: did not answer --json with JSON lines. Name an llmhip trainer.")


class Dialogue:
    """A trainer that answers lines on its standard input. Close it to end the trainer."""

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        theirs, ours = os.pipe()
        self._lines, self.events = os.fdopen(ours, "wb"), stream_events(command, folder, theirs)
        try:
            next(event for event in self.events if event["event"] == "start")
        except BaseException:
            self.close()
            raise
        finally:
            os.close(theirs)

    def send(self, line: str) -> None:
        with suppress(BrokenPipeError):  # its events will tell why
            self._lines.write(f"{line}\n".encode())
            self._lines.flush()

    def close(self) -> None:
        self.events.close()
        with suppress(BrokenPipeError):
            self._lines.close()


def read_events(process: subprocess.Popen[bytes]) -> Iterator[Event]:
    """Skips other lines, which a GPU's runtime may print."""
    for line in process.stdout or ():
        event = None
        with suppress(ValueError):
            event = json.loads(line)
        if isinstance(event, dict) and "event" in event:
            yield event | {"text": with_long_flags(event["text"])} if event["event"] == "note" else event


def failure(program: str, status: int, errors: ErrorOutput) -> RunFailed:
    """In the trainer's own words, if it had the chance to say why."""
    text = errors.since().decode(errors="replace").strip()
    earlier, label, cause = f"\n{text}".partition("\nerror: ")
    if label and 0 < status <= _UNUSABLE_DEVICE:
        return RunFailed(with_long_flags(cause + earlier), status)
    ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return RunFailed(f"{program} failed ({ending}):\n{text}", status if status == _UNUSABLE_DEVICE else 1)


def ask(*command: str | Path, lines: str | None = None, in_view: bool = False) -> str:
    """Runs a trainer for an answer, such as a plan. `in_view` prints it. Its refusal is ours."""
    output = None if in_view else subprocess.PIPE
    result = subprocess.run(
        command, input=lines, stdout=output, stderr=subprocess.PIPE, encoding="utf-8", errors="replace"
    )
    if result.returncode:
        raise refusal(result)
    return result.stdout


def refusal(result: subprocess.CompletedProcess[str]) -> UserError:
    message = result.stderr.strip().removeprefix("error: ")
    return UserError(with_long_flags(message), max(result.returncode, 1))


def run_events(command: list[str], folder: Path | None = None) -> list[Event]:
    events: list[Event] = []
    try:
        for event in stream_events(command, folder):
            events.append(event)
    except RunFailed as error:
        error.events = events
        raise
    return events


def select(events: list[Event], kind: str) -> list[Event]:
    return [event for event in events if event.get("event") == kind]


def batch_order(batches: int, seed: int) -> list[int]:
    """The order in which the trainer first reads the batches of a single shard, which is llm.c's."""
    generator = np.random.RandomState(seed)
    order = list(range(batches))
    for i in range(batches - 1, 0, -1):
        j = int(generator.randint(2**32, dtype=np.uint32)) % (i + 1)
        order[i], order[j] = order[j], order[i]
    return order


@dataclass(frozen=True)
class DebugState:
    """What --dump-state records of the first step."""

    inputs: Array  # (B, T), of the first micro-batch
    logits: Array  # (B, T, V), likewise
    gradients: dict[str, Array]  # unclipped, and with their padding rows


def read_debug_state(path: Path, config: Config) -> DebugState:
    _, B, T = read_header(path, Format.DEBUG_STATE, 2)[:3]
    batch = np.dtype(
        [("inputs", "i4", (B, T)), ("targets", "i4", (B, T)), ("logits", "f4", (B, T, config.vocab))]
    )
    loss_bytes = 4
    tensors = config.padded_tensors()
    gradients = map_tensors(path, tensors, np.dtype(np.float32), skip=batch.itemsize + loss_bytes)
    record = np.memmap(path, batch, "r", HEADER_BYTES, 1)
    return DebugState(record["inputs"][0], record["logits"][0], gradients)
