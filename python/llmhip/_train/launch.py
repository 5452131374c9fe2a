"""Runs the trainer's ranks, and has them save before they stop."""

import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from llmhip._base.error_output import ErrorOutput
from llmhip._base.long_flags import with_long_flags
from llmhip._base.scratch import temporary_folder
from llmhip._base.signals import STOP_SIGNALS, handling
from llmhip._trainer import ALONE, Event, failure, read_events

STOPPED = {0, *(128 + number for number in STOP_SIGNALS), *(-number for number in STOP_SIGNALS)}
GRACE_SECONDS = 5  # for the other ranks to notice that one has failed

Process = subprocess.Popen[bytes]


class Launcher:
    """`on_signal` is called from a signal handler, so it must not print."""

    def __init__(self, report: Callable[[Event], None], on_signal: Callable[[], None] = lambda: None) -> None:
        self.report, self.on_signal = report, on_signal
        self.signal = 0  # that stopped the trainer
        self._processes: list[Process] = []
        self._failed: list[Process] = []
        self._through_mpirun = False

    def run(self, command: list[str], ranks: int, on_cpu: bool) -> None:
        if ranks == 1:
            self.run_together([[*command, *ALONE]])
        elif on_cpu:
            self._through_mpirun = True
            self.run_together([["mpirun", "-n", str(ranks), *command]])
        else:
            with temporary_folder() as meeting_place:
                shared = ["-pi", "fs", "-pf", str(meeting_place), "-pn", str(ranks), "-pg", str(ranks)]
                self.run_together([[*command, *shared, "-pr", str(rank)] for rank in range(ranks)])

    def run_together(self, commands: Sequence[list[str]]) -> None:
        """Reports the events of the first."""
        with handling(STOP_SIGNALS, self._stop), ExitStack() as stack:
            try:
                errors = [self._start(command, stack) for command in commands]
                if self.signal:  # it came while they were being started
                    self._stop(self.signal)
                self._relay(self._processes[0], errors[0])
            except BaseException:  # such as a closed pipe: the run is still worth saving
                self._stop(signal.SIGTERM)
                for process in self._processes[:1]:
                    list(read_events(process))
                raise
            for process in self._processes:
                process.wait()
            for process in (*self._failed, *self._processes):  # the first to fail is the cause
                if process.returncode not in STOPPED:
                    rank = self._processes.index(process)
                    name = "the trainer" if len(commands) == 1 else f"rank {rank} of the trainer"
                    raise failure(name, process.returncode, errors[rank])
        self.signal = self.signal or abs(self._processes[0].returncode) % 128

    def _start(self, command: list[str], stack: ExitStack) -> ErrorOutput:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL if self._processes else subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=self._through_mpirun,  # which would kill its ranks on Ctrl-C
        )
        self._processes.append(stack.enter_context(process))
        threading.Thread(target=self._watch, args=[process], daemon=True).start()
        return ErrorOutput(process.stderr)

    def _relay(self, process: Process, errors: ErrorOutput) -> None:
        """Warnings become notes. The rest of standard error matters only if the trainer fails."""
        position = 0
        for event in read_events(process):
            written = errors.since(position)
            whole_lines = written[: written.rfind(b"\n") + 1]
            position += len(whole_lines)
            for line in whole_lines.decode(errors="replace").splitlines():
                if line.startswith("warning: "):
                    self.report({"event": "note", "text": with_long_flags(line)})
            self.report(event)

    def _stop(self, number: int) -> None:
        self.signal = self.signal or number
        for process in self._processes:
            process.send_signal(signal.SIGUSR1 if self._through_mpirun else number)
        self.on_signal()

    def _watch(self, process: Process) -> None:
        """The others would wait long for a dead rank."""
        if process.wait() not in STOPPED:
            self._failed.append(process)
            for other in self._processes:
                try:
                    other.wait(GRACE_SECONDS)
                except subprocess.TimeoutExpired:
                    other.kill()
