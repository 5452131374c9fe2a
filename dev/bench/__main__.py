"""Times a trainer beside its peers.

For GPT-2, from random weights, the parts are a training step, each matrix product in that step, and greedy
sampling. For a pretrained model they are a step with all weights, one with LoRA, an epoch each of chats,
DPO and scored pairs, decoding, a batch of replies, and scoring a text. For an encoder they are an epoch
of scored pairs, and embedding texts. Each newer architecture has a part too: a step with all weights.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dev.bench import embedders, using
from dev.bench.architectures import ARCHITECTURES, Architecture
from dev.bench.arguments import count, model_config, shape
from dev.bench.peer_setup import with_fastest_peers
from dev.bench.pretrained import RANK, Pretrained
from dev.bench.race import OURS, WARM_UP_STEPS, Bench, print_products, race, take_turn
from llmhip._base.errors import UserError
from llmhip._formats.model import Config
from llmhip._trainer import find_trainer, run_events, select

GPT2_124M = Config(layers=12, channels=768, heads=12, vocab=50257, context=1024)
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = ["eager", "compiled", "autocast"]
SAMPLE_TOKENS = 128
BUSY_LOAD = 0.7


class Job(NamedTuple):
    bench: Bench
    model: Config
    pretrained: Pretrained
    encoder: Pretrained
    modes: list[str]


class Part(NamedTuple):
    peer: str  # the module that it needs
    run: Callable[..., bool]  # of a Job, and of B and T if it has shapes
    cpu_shapes: Sequence[tuple[int, int]] = ()


def architecture_step(architecture: Architecture, job: Job, B: int, T: int) -> bool:
    with tempfile.TemporaryDirectory(dir=job.bench.scratch) as folder:
        model = Pretrained(
            replace(job.bench, scratch=Path(folder)), str(architecture.save(Path(folder, "model")))
        )
        print(f"\n{architecture.title}", end="")
        return model.step(B, T, 0, job.modes)


GPT2_SHAPES, TUNING_SHAPES, GPU_SHAPES = [(4, 64), (1, 1024)], [(2, 512)], [(8, 1024)]
GPT2_PARTS = {
    "step": Part("torch", lambda job, B, T: step(job.bench, job.model, B, T, job.modes), GPT2_SHAPES),
    "products": Part("torch", lambda job, B, T: products(job.bench, job.model, B, T), GPT2_SHAPES),
    "sampling": Part("transformers", lambda job: sampling(job.bench, job.model)),
}
PARTS = GPT2_PARTS | {
    "full": Part("peft", lambda job, B, T: job.pretrained.step(B, T, 0, job.modes), TUNING_SHAPES),
    "lora": Part("peft", lambda job, B, T: job.pretrained.step(B, T, RANK, job.modes), TUNING_SHAPES),
    "chats": Part("trl", lambda job: job.pretrained.chats()),
    "dpo": Part("trl", lambda job: job.pretrained.preferences()),
    "pairs": Part("sentence_transformers", lambda job: job.pretrained.pairs()),
    "encoder": Part("sentence_transformers", lambda job: embedders.epoch(job.encoder)),
    "embed": Part("sentence_transformers", lambda job: embedders.embed(job.encoder)),
    "decoding": Part("llama_cpp", lambda job: job.pretrained.decoding()),
    "generate": Part("transformers", lambda job: using.generate(job.pretrained, job.modes)),
    "eval": Part("transformers", lambda job: using.score(job.pretrained, job.modes)),
}
PARTS |= {
    name: Part("peft", partial(architecture_step, each), TUNING_SHAPES)
    for name, each in ARCHITECTURES.items()
}


def parse_options() -> argparse.Namespace:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    parts = [name for name, part in PARTS.items() if importlib.util.find_spec(part.peer)]
    parser = argparse.ArgumentParser("python -m dev.bench", description=__doc__)
    add = parser.add_argument
    add("trainer", type=Path)
    add("--parts", nargs="+", choices=PARTS, default=parts, help="default: all whose peer is installed")
    add("--device", default="auto", help="the trainer's --device")
    add("--torch-device", help="default: cpu or cuda, to match the trainer")
    add("--model", type=model_config, default=GPT2_124M, help=f"default: {GPT2_124M.descriptor}")
    add("--pretrained", default=SMOLLM2, help=f"a folder or hub name; default: {SMOLLM2}")
    add("--encoder", default=embedders.MINILM, help=f"likewise; default: {embedders.MINILM}")
    add(
        "--precision",
        choices=["fp32", "bf16", "auto"],
        default="auto",
        help="of both sides; auto is llmhip's faster",
    )
    add(
        "--shapes",
        type=shape,
        nargs="+",
        metavar="BxT",
        help="default: 4x64 1x1024, 2x512 if pretrained; 8x1024 on a GPU",
    )
    add("--modes", nargs="+", choices=MODES, default=MODES, help="of PyTorch")
    add("--threads", type=count, default=cores)
    add("--steps", type=count, help="timed in each turn; default: 3, or 20 on a GPU")
    add("--rounds", type=count, default=2, help="turns for each contender; default: 2")
    options = parser.parse_args()
    if options.parts is parts and (absent := [name for name in PARTS if name not in parts]):
        print(f"Leaving out {', '.join(absent)}, whose peers are not installed.")
    return options


def step(bench: Bench, model: Config, B: int, T: int, modes: list[str]) -> bool:
    """Like each part, it prints its table, and returns whether every contender finished."""
    steps = WARM_UP_STEPS + bench.steps
    run = f"--model={model.descriptor}", f"--batch-size={B}", f"--seq-len={T}", f"--steps={steps}"
    peers = [bench.peer(f"PyTorch {mode}", "step", f"--mode={mode}", *run) for mode in modes]
    return bench.race_steps(f"A step of {B}x{T}", B * T, [bench.ours(model, B, T, steps), *peers])


def products(bench: Bench, model: Config, B: int, T: int) -> bool:
    ours = bench.ours(model, B, T, 1 + bench.steps, "--profile")
    take_turn(ours)  # to learn which products a step has
    linear = [event for event in ours.events("profile") if event["operation"].startswith("linear_")]
    shapes = sorted(f"{event['operation']}:{event['shape']}:{event['calls']}" for event in linear)
    library = bench.peer("PyTorch", "products", f"--steps={bench.steps}", *shapes)
    finished = race([library, *[ours, library] * (bench.rounds - 1)], 1)
    print_products(f"GFLOP/s in a step of {B}x{T}", ours, library)
    return finished


def sampling(bench: Bench, model: Config) -> bool:
    tokens = min(SAMPLE_TOKENS, model.context - 1)
    peer = bench.peer("Transformers", "sampling", f"--model={model.descriptor}", f"--tokens={tokens}")
    return bench.race_samples(f"A sample of {tokens}", tokens, [bench.sampler(model, tokens), peer])


def open_bench(options: argparse.Namespace, scratch: Path) -> Bench:
    trainer = find_trainer(options.trainer)
    bench = Bench(trainer, scratch, options.device, options.threads, options.rounds, options.precision)

    # One step of a toy model shows which device the trainer chooses.
    toy = Config(layers=1, channels=8, heads=1, vocab=8, context=1)
    start = select(run_events(bench.ours(toy, 1, 1, 1).command), "start")[0]
    on_gpu = not start["device"].startswith("CPU")
    torch_device = options.torch_device or ("cuda" + options.device.partition("gpu")[2] if on_gpu else "cpu")
    print(
        options.model.descriptor,
        *[options.pretrained] * (not set(options.parts) <= set(GPT2_PARTS)),
        sep="; ",
    )
    print(f"{OURS} on {start['device']}, {start['precision']}; PyTorch on {torch_device}")
    if (load := os.getloadavg()[0]) > BUSY_LOAD and not on_gpu:
        print(f"The load average is {load:.1f}. Figures from a busy machine mislead, mostly against PyTorch.")
    steps = options.steps or (20 if on_gpu else 3)
    bench = replace(
        bench, steps=steps, on_gpu=on_gpu, torch_device=torch_device, precision=start["precision"]
    )
    return with_fastest_peers(bench)


def run_parts(bench: Bench, options: argparse.Namespace) -> Iterator[bool]:
    modes = [mode for mode in options.modes if mode != "autocast" or bench.precision == "bf16"]
    encoder = Pretrained(replace(bench, scratch=Path(tempfile.mkdtemp(dir=bench.scratch))), options.encoder)
    job = Job(bench, options.model, Pretrained(bench, options.pretrained), encoder, modes)
    for part in (PARTS[name] for name in PARTS if name in options.parts):
        shapes = options.shapes or (GPU_SHAPES if bench.on_gpu else part.cpu_shapes)
        yield from (part.run(job, B, T) for B, T in shapes) if part.cpu_shapes else [part.run(job)]


def main() -> None:
    options = parse_options()
    try:
        with tempfile.TemporaryDirectory(prefix="llmhip-") as scratch:
            finished = list(run_parts(open_bench(options, Path(scratch)), options))
        sys.exit(0 if all(finished) else 1)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.status)


if __name__ == "__main__":
    main()
