"""Shows a run's events: a live bar on a terminal, and plain lines anywhere else."""

import errno
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from fractions import Fraction

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from llmhip._base.tasks import MEASURES
from llmhip._base.terminal import printable
from llmhip._trainer import Event

STANDARD_ERROR = 2


class Display:
    def __init__(self) -> None:
        self.epochs_at: Callable[[int], Fraction | None] = lambda _: None  # of a step
        self._console = Console()
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
        )
        self._task = self._bar.add_task("")
        self._is_stopping = False
        self._first_step = 0
        self._first_step_ended = 0.0
        self._printed_epoch = 0

    def __call__(self, event: Event) -> None:
        try:
            self._show(event)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            # The terminal has closed. Whether the run stops is for SIGHUP to say.
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, self._console.file.fileno())
            os.close(nowhere)

    def _show(self, event: Event) -> None:
        match event["event"]:
            case "start":
                self._start(event)
            case "step":
                self._step(event)
            case "end" | "stopped":
                self.close()
            case _:
                if (line := _describe(event)) is not None:
                    self._print(line)

    def stopping(self) -> None:
        """Safe in a signal handler, where printing is not."""
        self._bar.update(self._task, description="finishing this step, and saving")
        if not (self._console.is_interactive or self._is_stopping):
            with suppress(OSError):  # after SIGHUP, there may be nobody to tell
                os.write(STANDARD_ERROR, b"Finishing this step, and saving.\n")
        self._is_stopping = True

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def _start(self, event: Event) -> None:
        first, steps = event["first_step"], event["steps"]
        self._first_step = first
        ranks = f"{event['ranks']} x " if event["ranks"] > 1 else ""
        self._print(f"{event['parameters']:,} parameters in {event['precision']} on {ranks}{event['device']}")
        if 0 < steps <= first:
            self._print(f"This run has done its {steps:,} steps. To train longer, raise --steps or --epochs.")
        elif self._console.is_interactive:
            self._bar.update(self._task, total=steps, completed=first, description=f"step {first}/{steps}")
            self._bar.start()

    def _step(self, event: Event) -> None:
        step, steps = event["step"], event["steps"]
        timed = step - self._first_step - 1  # the first step pays for warming up
        if timed == 0:
            self._first_step_ended = time.monotonic()
        # By the clock, so that validation and checkpoints count.
        seconds = (time.monotonic() - self._first_step_ended) / timed if timed else event["ms"] / 1000
        loss = math.nan if event["loss"] is None else event["loss"]
        line = (
            f"step {step}/{steps} | loss {loss:.4f} | {event['tokens_per_second']:,.0f} tokens/s | "
            f"{timedelta(seconds=round(seconds * (steps - step)))} left"
        )
        if self._console.is_interactive:
            if epochs := self.epochs_at(step):
                line = f"epoch {float(epochs):.2f} | {line}"
            self._bar.update(self._task, completed=step, description=None if self._is_stopping else line)
        elif timed == 0 or step == steps or step % min(max(steps // 100, 1), 100) == 0:
            self._print_epoch(step, steps)
            self._print(line)

    def _print_epoch(self, step: int, steps: int) -> None:
        """As a heading, so that scripts can still read the steps' lines."""
        epoch, epochs = (math.ceil(self.epochs_at(each) or 0) for each in (step, steps))
        if epochs > 1 and epoch != self._printed_epoch:
            self._printed_epoch = epoch
            self._print(f"epoch {epoch:,}")

    def _print(self, text: str) -> None:
        if self._bar.live.is_started:
            self._console.out(printable(text), highlight=False)
        else:
            print(printable(text), flush=True)


def _describe(event: Event) -> str | None:
    match event["event"]:
        case "note":
            return str(event["text"])
        case "val":
            measured = (
                f", {name} {event[key]:.4f}" for key, name in MEASURES.items() if event.get(key) is not None
            )
            return f"step {event['step']}: validation loss {event['loss']:.4f}{''.join(measured)}"
        case "hellaswag":
            return f"step {event['step']}: HellaSwag {event['correct']:,} of {event['total']:,}"
        case "skipped":
            return f"step {event['step']}: update skipped ({event['cause']})"
        case "sample":
            return f"---\n{event['text']}\n---"
        case "profile":
            return "{operation:23} {shape:17} {ms:9.3f} ms {percent:5.1f}% {gflops:9.1f} GFLOP/s".format(
                **event
            )
    return None
