"""Times a trainer's step beside PyTorch's, from random weights on random tokens.

The contenders take turns, each in a process of its own, so that they share the machine's slow moments
but not their memory.
"""

import argparse
import os
import resource
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from llmhip._errors import UserError
from llmhip._model import Config
from llmhip._shards import MAX_VOCAB, write_shard
from llmhip._synthetic import random_tokens
from llmhip._trainer import Event, find_trainer, run_events, select, trainer_command

ROOT = Path(__file__).resolve().parent.parent
GPT2_124M = Config(layers=12, channels=768, heads=12, vocab=50257, context=1024)
WARM_UP_STEPS = 2
BUSY_LOAD = 0.7
OURS = "llmhip"


@dataclass
class Timing:
    milliseconds: list[float] = field(default_factory=list)
    memory_mib: float = 0
    failure: str = ""


def model_config(descriptor: str) -> Config:
    sizes = dict(pair.split("=") for pair in descriptor.split(","))
    return Config(**{name: int(size) for name, size in sizes.items()})


def shape(text: str) -> tuple[int, int]:
    batch_size, seq_len = map(count, text.split("x"))
    return batch_size, seq_len


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_options() -> argparse.Namespace:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    parser = argparse.ArgumentParser("python -m dev.bench", description=__doc__)
    add = parser.add_argument
    add("trainer", type=Path)
    add("--device", default="auto", help="the trainer's --device")
    add("--torch-device", help="default: cpu or cuda, to match the trainer")
    add("--model", type=model_config, default=GPT2_124M, help=f"default: {GPT2_124M.descriptor}")
    add("--shapes", type=shape, nargs="+", metavar="BxT", help="default: 4x64 1x1024, or 8x1024 on a GPU")
    add("--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"], help="of PyTorch")
    add("--threads", type=count, default=cores)
    add("--steps", type=count, help="timed in each turn; default: 3, or 20 on a GPU")
    add("--rounds", type=count, default=2, help="turns for each contender; default: 2")
    return parser.parse_args()


def run_with_peak(command: list[str]) -> tuple[list[Event], float]:
    """Adds the largest resident size, in MiB, of any child that this process has ever had."""
    events = run_events(command, ROOT)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return events, peak / (2**20 if sys.platform == "darwin" else 2**10)


def take_turn(command: list[str], timing: Timing, on_gpu: bool) -> None:
    with ProcessPoolExecutor(1) as parent_of_one:
        events, resident_mib = parent_of_one.submit(run_with_peak, command).result()
    timing.milliseconds += [step["ms"] for step in select(events, "step")[WARM_UP_STEPS:]]
    reported_mib = max(event.get("memory_mib") or 0 for event in events)
    timing.memory_mib = max(timing.memory_mib, reported_mib if on_gpu and reported_mib else resident_mib)


def race(commands: dict[str, list[str]], rounds: int, on_gpu: bool) -> dict[str, Timing]:
    timings = {name: Timing() for name in commands}
    for _ in range(rounds):
        for name, timing in timings.items():
            try:
                if not timing.failure:
                    take_turn(commands[name], timing, on_gpu)
            except UserError as error:
                if name == OURS:
                    raise
                timing.failure = str(error).splitlines()[-1]  # the others' figures are still worth having
                print(error, file=sys.stderr)
    return timings


def print_table(title: str, tokens: int, timings: dict[str, Timing]) -> None:
    print(f"\n{title:<18}{'tokens/s':>10}{'median ms':>11}{'range ms':>18}{'llmhip is':>11}{'peak MiB':>10}")
    ours = statistics.median(timings[OURS].milliseconds)
    for name, timing in timings.items():
        if timing.failure:
            print(f"{name:<18}failed: {timing.failure}", flush=True)
            continue
        median = statistics.median(timing.milliseconds)
        spread = f"{min(timing.milliseconds):.1f}-{max(timing.milliseconds):.1f}"
        speed = f"{1e3 * tokens / median:10,.0f}{median:11.1f}{spread:>18}{median / ours:10.2f}x"
        print(f"{name:<18}{speed}{timing.memory_mib:10,.0f}", flush=True)


def bench(options: argparse.Namespace, shard: Path) -> bool:
    """Returns whether every contender finished."""
    trainer, config = find_trainer(options.trainer), options.model

    def our_command(descriptor: str, B: int, T: int, steps: int) -> list[str]:
        write_shard(shard, random_tokens(min(config.vocab, MAX_VOCAB), steps * B * T + 1))
        flags = {"-e": descriptor, "-i": shard, "-j": shard, "-b": B, "-t": T, "-x": steps, "-l": 1e-4}
        return trainer_command(trainer, flags | {"--device": options.device, "--threads": options.threads})

    # One step of a toy model shows which device the trainer chooses.
    toy = Config(layers=1, channels=8, heads=1, vocab=config.vocab, context=1)
    start = select(run_events(our_command(toy.descriptor, 1, 1, 1)), "start")[0]
    on_gpu = not start["device"].startswith("CPU")
    torch_device = options.torch_device or ("cuda" + options.device.partition("gpu")[2] if on_gpu else "cpu")
    steps = WARM_UP_STEPS + (options.steps or (20 if on_gpu else 3))
    print(
        f"{config.descriptor}\n{OURS} on {start['device']}, {start['precision']}; PyTorch on {torch_device}"
    )

    if (load := os.getloadavg()[0]) > BUSY_LOAD and not on_gpu:
        print(f"The load average is {load:.1f}. Figures from a busy machine mislead, mostly against PyTorch.")

    finished = True
    for B, T in options.shapes or ([(8, 1024)] if on_gpu else [(4, 64), (1, 1024)]):
        commands = {OURS: our_command(config.descriptor, B, T, steps)}
        for mode in options.modes:
            commands[f"PyTorch {mode}"] = [
                *(sys.executable, "-m", "dev.bench_torch", f"--mode={mode}", f"--model={config.descriptor}"),
                *(f"--batch-size={B}", f"--seq-len={T}", f"--steps={steps}"),
                *(f"--device={torch_device}", f"--threads={options.threads}"),
            ]
        timings = race(commands, options.rounds, on_gpu)
        print_table(f"B {B}, T {T}", B * T, timings)
        finished &= not any(timing.failure for timing in timings.values())
    return finished


def main() -> None:
    options = parse_options()
    try:
        with tempfile.TemporaryDirectory(prefix="llmhip-") as scratch:
            sys.exit(0 if bench(options, Path(scratch, "tokens.bin")) else 1)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.status)


if __name__ == "__main__":
    main()
