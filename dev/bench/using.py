"""The benchmark's parts for using a model: answering several prompts, and scoring a text."""

import importlib.util
import shlex

import numpy as np

import llmhip
from dev.bench.pretrained import Pretrained
from dev.bench.race import OURS, Contender, print_rates, race
from llmhip._formats.shards import write_shard
from llmhip._parity.synthetic import random_tokens
from llmhip._trainer import select

PROMPTS, PROMPT_TOKENS, REPLY_TOKENS = 16, 40, 128
SCORED_WINDOWS, WINDOW = 32, 1024


def generate(model: Pretrained, modes: list[str]) -> bool:
    """From the first prompt to the last token, so no contender's loading counts."""
    bench, context = model.bench, model.config.context
    given, tokens = min(PROMPT_TOKENS, context // 4), min(REPLY_TOKENS, context // 2)
    prompts = bench.scratch / "prompts.txt"
    np.savetxt(prompts, random_tokens(model.config.vocab, PROMPTS * given).reshape(PROMPTS, -1), "%d", ",")
    file = llmhip.convert(model.name, bench.scratch / "as_released.safetensors")

    def ours(name: str, at_a_time: int) -> Contender:
        flags = {"-e": file, "-x": 0, "-b": 1, "-t": given + tokens, "-g": tokens + 1, "--temperature": 0}
        command = shlex.join([*bench.command(flags | {"--prompts": at_a_time}), "--converse"])
        return Contender(name, ["sh", "-c", f"exec {command} < {shlex.quote(str(prompts))}"])

    batched, single = ours(OURS, PROMPTS), ours(f"{OURS}, one by one", 1)
    run = f"--model={model.name}", f"--prompts={prompts}", f"--tokens={tokens}"
    peers = _transformers(model, "generating", run, modes)
    if importlib.util.find_spec("llama_cpp") and not bench.on_gpu:
        peers += [model.llama_cpp(precision, tokens, prompts) for precision in ("fp16", "bf16")]
    else:
        print("\nLeaving out llama.cpp, which needs a CPU and llama-cpp-python.")
    finished = race([batched, single, *peers], bench.rounds)
    times = [
        (batched, [max(reply["ms"] for reply in select(turn, "reply")) for turn in batched.turns]),
        (single, [sum(reply["ms"] for reply in select(turn, "reply")) for turn in single.turns]),
        *((peer, [sample["ms"] for sample in peer.events("sample")]) for peer in peers),
    ]
    print_rates(f"{PROMPTS} replies of {tokens}", PROMPTS * tokens, times, bench.on_gpu)
    return finished


def score(model: Pretrained, modes: list[str]) -> bool:
    """Ours is all of `llmhip eval`, with loading the model. The peer's is its forward passes alone."""
    bench, T = model.bench, min(WINDOW, model.config.context)
    write_shard(
        shard := bench.scratch / "text.bin", random_tokens(model.config.vocab, SCORED_WINDOWS * T + 1)
    )
    machine = f"--device={bench.device}", f"--threads={bench.threads}", f"--precision={bench.precision}"
    ours = bench.timed_command("eval", model.name, str(shard), f"--seq-len={T}", *machine)
    run = f"--model={model.name}", f"--seq-len={T}", f"--windows={SCORED_WINDOWS}"
    peers = _transformers(model, "scoring", run, modes)
    return bench.race_samples(f"Scoring {SCORED_WINDOWS}x{T}", SCORED_WINDOWS * T, [ours, *peers])


def _transformers(model: Pretrained, job: str, run: tuple[str, ...], modes: list[str]) -> list[Contender]:
    """Autocast is for training."""
    return [
        model.bench.peer(f"Transformers {mode}", job, f"--mode={mode}", *run)
        for mode in modes
        if mode != "autocast"
    ]
