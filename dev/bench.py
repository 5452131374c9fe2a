"""Times a trainer beside PyTorch, from random weights on random tokens.

The parts are a training step, each matrix product in that step, and greedy sampling.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from dev.bench_race import OURS, Contender, print_products, print_rates, race, take_turn
from llmhip._base.errors import UserError
from llmhip._formats.model import Config
from llmhip._formats.shards import write_shard
from llmhip._parity.synthetic import random_tokens
from llmhip._trainer import find_trainer, run_events, select, trainer_command

GPT2_124M = Config(layers=12, channels=768, heads=12, vocab=50257, context=1024)
PARTS = ["step", "products", "sampling"]
WARM_UP_STEPS = 2
SAMPLE_TOKENS = 128
BUSY_LOAD = 0.7


def model_config(descriptor: str) -> Config:
    if not (config := Config.from_descriptor(descriptor)).is_gpt2:
        raise ValueError(descriptor)  # the peers run only GPT-2
    return config


def shape(text: str) -> tuple[int, int]:
    batch_size, seq_len = map(count, text.split("x"))
    return batch_size, seq_len


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_options() -> argparse.Namespace:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    parts = PARTS if importlib.util.find_spec("transformers") else ["step", "products"]
    parser = argparse.ArgumentParser("python -m dev.bench", description=__doc__)
    add = parser.add_argument
    add("trainer", type=Path)
    add("--parts", nargs="+", choices=PARTS, default=parts, help="default: all; sampling needs Transformers")
    add("--device", default="auto", help="the trainer's --device")
    add("--torch-device", help="default: cpu or cuda, to match the trainer")
    add("--model", type=model_config, default=GPT2_124M, help=f"default: {GPT2_124M.descriptor}")
    add("--shapes", type=shape, nargs="+", metavar="BxT", help="default: 4x64 1x1024, or 8x1024 on a GPU")
    add("--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"], help="of PyTorch")
    add("--threads", type=count, default=cores)
    add("--steps", type=count, help="timed in each turn; default: 3, or 20 on a GPU")
    add("--rounds", type=count, default=2, help="turns for each contender; default: 2")
    return parser.parse_args()


@dataclass(frozen=True)
class Bench:
    """Each part prints its table, and returns whether every contender finished."""

    trainer: Path
    shard: Path
    model: Config
    device: str
    threads: int
    rounds: int
    steps: int = 1
    on_gpu: bool = False
    torch_device: str = "cpu"

    def ours(self, B: int, T: int, steps: int, *arguments: str) -> Contender:
        write_shard(self.shard, random_tokens(self.model.vocab, steps * B * T + 1))
        flags = {"-e": self.model.descriptor, "-i": self.shard, "-b": B, "-t": T, "-x": steps, "-l": 1e-4}
        machine = {"--device": self.device, "--threads": self.threads}
        return Contender(OURS, [*trainer_command(self.trainer, flags | machine), *arguments])

    def peer(self, name: str, job: str, *arguments: str) -> Contender:
        machine = f"--device={self.torch_device}", f"--threads={self.threads}"
        return Contender(name, [sys.executable, "-m", f"dev.bench_torch_{job}", *machine, *arguments])

    def step(self, B: int, T: int, modes: list[str]) -> bool:
        steps = WARM_UP_STEPS + self.steps
        run = f"--model={self.model.descriptor}", f"--batch-size={B}", f"--seq-len={T}", f"--steps={steps}"
        peers = [self.peer(f"PyTorch {mode}", "step", f"--mode={mode}", *run) for mode in modes]
        contenders = [self.ours(B, T, steps), *peers]
        finished = race(contenders, self.rounds)
        times = [(each, [step["ms"] for step in each.events("step", WARM_UP_STEPS)]) for each in contenders]
        print_rates(f"A step of {B}x{T}", B * T, times, self.on_gpu)
        return finished

    def products(self, B: int, T: int) -> bool:
        steps = 1 + self.steps
        ours = self.ours(B, T, steps, "--profile")
        take_turn(ours)  # to learn which products a step has
        linear = [event for event in ours.events("profile") if event["operation"].startswith("linear_")]
        products = sorted(f"{event['operation']}:{event['shape']}:{event['calls']}" for event in linear)
        library = self.peer("PyTorch", "products", f"--steps={self.steps}", *products)
        finished = race([library, *[ours, library] * (self.rounds - 1)], 1)
        print_products(f"GFLOP/s in a step of {B}x{T}", ours, library)
        return finished

    def sampling(self) -> bool:
        tokens = min(SAMPLE_TOKENS, self.model.context - 1)
        contenders = [
            self.ours(1, tokens, 0, "-s", "1", "-g", str(tokens + 1), "--temperature", "0"),
            self.peer("Transformers", "sampling", f"--model={self.model.descriptor}", f"--tokens={tokens}"),
        ]
        finished = race(contenders, self.rounds)
        times = [(each, [sample["ms"] for sample in each.events("sample")]) for each in contenders]
        print_rates(f"A sample of {tokens}", tokens, times, self.on_gpu)
        return finished


def open_bench(options: argparse.Namespace, shard: Path) -> Bench:
    trainer = find_trainer(options.trainer)
    bench = Bench(trainer, shard, options.model, options.device, options.threads, options.rounds)

    # One step of a toy model shows which device the trainer chooses.
    toy = replace(bench, model=Config(layers=1, channels=8, heads=1, vocab=8, context=1))
    start = select(run_events(toy.ours(1, 1, 1).command), "start")[0]
    on_gpu = not start["device"].startswith("CPU")
    torch_device = options.torch_device or ("cuda" + options.device.partition("gpu")[2] if on_gpu else "cpu")
    print(options.model.descriptor)
    print(f"{OURS} on {start['device']}, {start['precision']}; PyTorch on {torch_device}")
    if (load := os.getloadavg()[0]) > BUSY_LOAD and not on_gpu:
        print(f"The load average is {load:.1f}. Figures from a busy machine mislead, mostly against PyTorch.")
    steps = options.steps or (20 if on_gpu else 3)
    return replace(bench, steps=steps, on_gpu=on_gpu, torch_device=torch_device)


def run_parts(bench: Bench, options: argparse.Namespace) -> bool:
    finished = True
    for B, T in options.shapes or ([(8, 1024)] if bench.on_gpu else [(4, 64), (1, 1024)]):
        if "step" in options.parts:
            finished &= bench.step(B, T, options.modes)
        if "products" in options.parts:
            finished &= bench.products(B, T)
    if "sampling" in options.parts:
        finished &= bench.sampling()
    return finished


def main() -> None:
    options = parse_options()
    try:
        with tempfile.TemporaryDirectory(prefix="llmhip-") as scratch:
            sys.exit(0 if run_parts(open_bench(options, Path(scratch, "tokens.bin")), options) else 1)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.status)


if __name__ == "__main__":
    main()
