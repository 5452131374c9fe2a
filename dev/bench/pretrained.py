"""The benchmark's parts for a pretrained model: fine-tuning it, epochs of chats and pairs, and decoding."""

import json
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

import llmhip
from dev.bench.race import OURS, ROOT, WARM_UP_STEPS, Bench, Contender, print_rates, race
from llmhip._formats.model import Config
from llmhip._formats.model_file import read_model

RANK = 16
CHATS, CHAT_WORDS, CHAT_BATCH = 64, 60, (2, 512)  # about eight chats, as in TRL's steps
PREFERENCES, PREFERENCE_BATCH = 64, 8
PAIRS, PAIR_WORDS, PAIR_BATCH = 64, 15, 16  # words in a text, at the median
DPO_WAYS = {  # TRL's, by the pairs in a micro-batch
    "by 1": "--at-once=1",
    "by 4": "--at-once=4",
    "by 2, precomputed": "--at-once=2 --precompute",
    "by 4, precomputed": "--at-once=4 --precompute",
}
DECODED_TOKENS = 128
GgufPrecision = Literal["fp32", "fp16", "bf16", "q8_0", "q4_0"]
# Our flags, and llama.cpp's files of about that size.
DECODINGS: dict[str, tuple[str, list[GgufPrecision]]] = {
    "32 bits": ("--precision fp32", ["fp32"]),
    "16 bits": ("--precision bf16", ["fp16", "bf16"]),
    "4 bits": ("--precision bf16 --base-bits 4", ["q4_0", "q8_0"]),
}


@dataclass(frozen=True)
class Pretrained:
    """As for a Bench. `name` is a hub name or a folder."""

    bench: Bench
    name: str

    @cached_property
    def file(self) -> Path:
        return llmhip.convert(self.name, self.bench.scratch / "model.safetensors", precision="fp32")

    @property
    def config(self) -> Config:
        return read_model(self.file).config

    def step(self, B: int, T: int, rank: int, modes: list[str]) -> bool:
        bench, steps = self.bench, WARM_UP_STEPS + self.bench.steps
        run = (
            f"--model={self.name}",
            f"--batch-size={B}",
            f"--seq-len={T}",
            f"--steps={steps}",
            f"--lora={rank}",
        )
        library = "PEFT" if rank else "Transformers"
        peers = [bench.peer(f"{library} {mode}", "tuning", f"--mode={mode}", *run) for mode in modes]
        ours = bench.ours(self.config, B, T, steps, "-e", str(self.file), "--lora", str(rank))
        return bench.race_steps(f"{'LoRA' if rank else 'All weights'}, {B}x{T}", B * T, [ours, *peers])

    def chats(self) -> bool:
        bench, (B, T) = self.bench, CHAT_BATCH
        write_chats(chats := bench.scratch / "chats.jsonl")
        tokens, _ = llmhip.prepare(chats, bench.scratch / "chats", tokenizer=self.name, val_fraction=0)
        flags = {"-e": self.file, "-i": bench.scratch / "chats/train_*.bin", "-b": B, "-t": T, "--lora": RANK}
        run = f"--model={self.name}", f"--chats={chats}", f"--lora={RANK}"
        peers = [
            bench.peer(f"TRL {way}", "chats", *run, f"--batching={way}") for way in ("grouped", "packed")
        ]
        contenders = [Contender(OURS, bench.command(flags)), *peers]
        return self.race_epochs(f"An epoch of {CHATS} chats", tokens, contenders)

    def preferences(self) -> bool:
        bench, data = self.bench, self.bench.scratch / "preferences"
        write_chats(pairs := bench.scratch / "preferences.jsonl", PREFERENCES, ("chosen", "rejected"))
        tokens, _ = llmhip.prepare(pairs, data, task="dpo", tokenizer=self.name, val_fraction=0)
        flags = {"-e": self.file, "-i": data / "train_*.bin", "--task": "dpo", "-b": PREFERENCE_BATCH}
        run = f"--model={self.name}", f"--pairs={pairs}", f"--lora={RANK}", f"--step={PREFERENCE_BATCH}"
        peers = [
            bench.peer(f"TRL {way}", "preferences", *run, *words.split()) for way, words in DPO_WAYS.items()
        ]
        contenders = [Contender(OURS, bench.command(flags | {"--lora": RANK})), *peers]
        return self.race_epochs(f"DPO on {PREFERENCES} pairs", tokens, contenders)

    def pairs(self) -> bool:
        bench, T = self.bench, min(self.config.context, 512)
        write_pairs(pairs := bench.scratch / "pairs.jsonl")
        data, task = bench.scratch / "pairs", "pair-score"
        tokens, _ = llmhip.prepare(pairs, data, task=task, tokenizer=self.name, seq_len=T, val_fraction=0)
        flags = {"-e": self.file, "-i": data / "train_*.bin", "--task": task, "-b": PAIR_BATCH, "-t": T}
        run = f"--model={self.name}", f"--pairs={pairs}", f"--batch-size={PAIR_BATCH}"
        contenders = [
            Contender(OURS, bench.command(flags)),
            bench.peer("sentence-transformers", "pairs", *run),
        ]
        return self.race_epochs(f"An epoch of {PAIRS} pairs", tokens, contenders)

    def race_epochs(self, title: str, tokens: int, contenders: list[Contender]) -> bool:
        finished = race(contenders, self.bench.rounds)
        times = [
            (each, [sum(e["ms"] for e in turn if e["event"] in ("reference", "step")) for turn in each.turns])
            for each in contenders
        ]
        print_rates(title, tokens, times, self.bench.on_gpu)
        return finished

    def decoding(self) -> bool:
        bench, tokens = self.bench, min(DECODED_TOKENS, self.config.context - 1)
        finished = True
        for size, (flags, precisions) in DECODINGS.items():
            ours = bench.sampler(self.config, tokens, "-e", str(self.file), *flags.split())
            peers = [self.llama_cpp(precision, tokens) for precision in precisions]
            finished &= bench.race_samples(f"Decoding {tokens}, {size}", tokens, [ours, *peers])
        return finished

    def llama_cpp(self, precision: GgufPrecision, tokens: int, *prompts: Path) -> Contender:
        if not (gguf := self.bench.scratch / f"{precision}.gguf").exists():
            llmhip.convert(self.file, gguf, precision=precision)
        arguments = map(str, (gguf, tokens, self.bench.threads, *prompts))
        return Contender(
            f"llama.cpp {precision}", [sys.executable, "-m", "dev.bench.peers.decoding", *arguments]
        )


def random_text(generator: np.random.Generator, median_words: float) -> str:
    count = np.clip(generator.lognormal(np.log(median_words), 0.7), 1, 4 * median_words)
    return " ".join(generator.choice((ROOT / "LICENSE").read_text("utf-8").lower().split(), int(count)))


def write_pairs(path: Path, count: int = PAIRS) -> None:
    generator = np.random.default_rng(0)
    texts = ({f"sentence{i}": random_text(generator, PAIR_WORDS) for i in (1, 2)} for _ in range(count))
    path.write_text(
        "".join(json.dumps(pair | {"score": generator.random()}) + "\n" for pair in texts), "utf-8"
    )


def write_chats(path: Path, count: int = CHATS, replies: tuple[str, ...] = ("completion",)) -> None:
    """Of one turn each, and as a prompt and its completion, for which TRL too scores only the reply."""
    generator = np.random.default_rng(0)

    def turn(role: str, share: float) -> list[dict[str, str]]:
        return [{"role": role, "content": random_text(generator, share * CHAT_WORDS)}]

    chats = (
        {"prompt": turn("user", 1 / 3), **{key: turn("assistant", 2 / 3) for key in replies}}
        for _ in range(count)
    )
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats), "utf-8")
