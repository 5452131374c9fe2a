"""Runs a benchmark's contenders and tabulates their times.

They take turns, each in a process of its own, so that they share the machine's slow moments but not their
memory. Every contender prints the trainer's JSON lines.
"""

import resource
import statistics
import sys
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from llmhip._base.errors import UserError
from llmhip._formats.model import Config
from llmhip._formats.shards import write_shard
from llmhip._parity.synthetic import random_tokens
from llmhip._trainer import Event, run_events, select, trainer_command

ROOT = Path(__file__).resolve().parents[2]
OURS = "llmhip"
WARM_UP_STEPS = 2


@dataclass
class Contender:
    name: str
    command: list[str]
    turns: list[list[Event]] = field(default_factory=list)
    resident_mib: float = 0
    failure: str = ""

    def events(self, kind: str, warm_up: int = 0) -> list[Event]:
        return [event for turn in self.turns for event in select(turn, kind)[warm_up:]]

    def peak_mib(self, on_gpu: bool) -> float:
        reported = max(event.get("memory_mib") or 0 for turn in self.turns for event in turn)
        return reported if on_gpu and reported else self.resident_mib


@dataclass(frozen=True)
class Bench:
    """Makes contenders that have the same device, threads and precision."""

    trainer: Path
    scratch: Path
    device: str
    threads: int
    rounds: int
    precision: str | None
    steps: int = 1
    on_gpu: bool = False
    torch_device: str = "cpu"
    peer_environment: Mapping[str, str] = field(default_factory=dict)

    def command(self, flags: Mapping[str, object]) -> list[str]:
        machine = {"--device": self.device, "--threads": self.threads, "--precision": self.precision}
        return trainer_command(self.trainer, {"-l": 1e-4, **flags, **machine})

    def ours(self, model: Config, B: int, T: int, steps: int, *arguments: str) -> Contender:
        """On random tokens, and from random weights unless `arguments` name others."""
        write_shard(shard := self.scratch / "tokens.bin", random_tokens(model.vocab, steps * B * T + 1))
        flags = {"-e": model.descriptor, "-i": shard, "-b": B, "-t": T, "-x": steps}
        return Contender(OURS, [*self.command(flags), *arguments])

    def sampler(self, model: Config, tokens: int, *arguments: str) -> Contender:
        return self.ours(
            model, 1, tokens, 0, "-s", "1", "-g", str(tokens + 1), "--temperature", "0", *arguments
        )

    def peer(self, name: str, job: str, *arguments: str) -> Contender:
        machine = (
            f"--device={self.torch_device}",
            f"--threads={self.threads}",
            f"--precision={self.precision}",
        )
        environment = [f"{variable}={value}" for variable, value in self.peer_environment.items()]
        program = sys.executable, "-m", f"dev.bench.peers.{job}"
        return Contender(name, ["env", *environment, *program, *machine, *arguments])

    def timed_command(self, *arguments: str) -> Contender:
        """All of an `llmhip` command."""
        program = sys.executable, "-m", "dev.bench.timed_command"
        return Contender(OURS, ["env", f"LLMHIP_TRAINER={self.trainer}", *program, *arguments])

    def race_steps(self, title: str, tokens: int, contenders: list[Contender]) -> bool:
        finished = race(contenders, self.rounds)
        times = [(each, [step["ms"] for step in each.events("step", WARM_UP_STEPS)]) for each in contenders]
        print_rates(title, tokens, times, self.on_gpu)
        return finished

    def race_samples(self, title: str, tokens: int, contenders: list[Contender]) -> bool:
        finished = race(contenders, self.rounds)
        times = [(each, [sample["ms"] for sample in each.events("sample")]) for each in contenders]
        print_rates(title, tokens, times, self.on_gpu)
        return finished


def run_with_peak(command: list[str]) -> tuple[list[Event], float]:
    """Adds the largest resident size, in MiB, of any child that this process has ever had."""
    events = run_events(command, ROOT)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return events, peak / (2**20 if sys.platform == "darwin" else 2**10)


def take_turn(contender: Contender) -> None:
    with ProcessPoolExecutor(1) as parent_of_one:
        try:
            events, resident_mib = parent_of_one.submit(run_with_peak, contender.command).result()
        except UserError as error:
            if contender.name == OURS:
                raise
            contender.failure = str(error).splitlines()[-1]  # the others' figures are still worth having
            print(error, file=sys.stderr)
            return
    contender.turns.append(events)
    contender.resident_mib = max(contender.resident_mib, resident_mib)


def race(contenders: list[Contender], rounds: int) -> bool:
    """Returns whether every contender finished."""
    for contender in contenders * rounds:
        if not contender.failure:
            take_turn(contender)
    return not any(contender.failure for contender in contenders)


def print_rates(title: str, tokens: int, times: list[tuple[Contender, list[float]]], on_gpu: bool) -> None:
    """`times` are each contender's milliseconds for that many tokens, ours first."""
    print(f"\n{title:<22}{'tokens/s':>10}{'median ms':>11}{'range ms':>18}{'llmhip is':>11}{'peak MiB':>10}")
    ours = statistics.median(times[0][1])
    for contender, milliseconds in times:
        if contender.failure:
            print(f"{contender.name:<22}failed: {contender.failure}")
            continue
        median = statistics.median(milliseconds)
        spread = f"{min(milliseconds):.1f}-{max(milliseconds):.1f}"
        speed = f"{1e3 * tokens / median:10,.1f}{median:11.1f}{spread:>18}{median / ours:10.2f}x"
        print(f"{contender.name:<22}{speed}{contender.peak_mib(on_gpu):10,.0f}")
    if peers := {
        each.name: statistics.median(ms)
        for each, ms in times
        if not (each.failure or each.name.startswith(OURS))
    }:
        fastest = min(peers, key=peers.__getitem__)
        print(f"Against the fastest, {fastest}: {peers[fastest] / ours:.2f}x")


def median_gflops(contender: Contender, operation: str, shape: str) -> float:
    events = contender.events("profile")
    rates: list[float] = [e["gflops"] for e in events if (e["operation"], e["shape"]) == (operation, shape)]
    return statistics.median(rates)


def print_products(title: str, ours: Contender, library: Contender) -> None:
    print(f"\n{title:<26}{'N x C x OC':>18}{'llmhip':>10}{library.name:>10}{'llmhip is':>11}")
    if library.failure:
        print(f"{library.name} failed: {library.failure}")
        return
    for event in select(library.turns[0], "profile"):
        operation, shape = event["operation"], event["shape"]
        mine, theirs = (median_gflops(contender, operation, shape) for contender in (ours, library))
        print(f"{operation:<26}{shape:>18}{mine:10,.1f}{theirs:10,.1f}{mine / theirs:10.2f}x")
