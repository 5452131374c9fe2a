"""The benchmark's parts for a sentence-transformers encoder: an epoch of training it, and embedding texts."""

import numpy as np

import llmhip
from dev.bench.pretrained import PAIR_WORDS, Pretrained, random_text, write_pairs
from dev.bench.race import OURS, Contender

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PAIRS, BATCH = 1024, 32
# Of texts in a forward pass of the peer, which is timed with each. A GPU minds padding less than many passes.
CPU_GROUPS, GPU_GROUPS = (8, 16, 32), (16, 32, 2 * BATCH)
TEXTS = 4096
TEXT_BATCHES = (32, 128)  # likewise


def epoch(model: Pretrained) -> bool:
    bench, T = model.bench, min(model.config.context, 256)
    write_pairs(pairs := bench.scratch / "encoder_pairs.jsonl", PAIRS)
    data, task = bench.scratch / "encoder_pairs", "pair-score"
    tokens, _ = llmhip.prepare(pairs, data, task=task, tokenizer=model.name, seq_len=T, val_fraction=0)
    flags = {"-e": model.file, "-i": data / "train_*.bin", "--task": task, "-b": BATCH, "-t": T}
    run = f"--model={model.name}", f"--pairs={pairs}", f"--batch-size={BATCH}"
    groups = GPU_GROUPS if bench.on_gpu else CPU_GROUPS
    peers = [bench.peer(f"in groups of {size}", "pairs", *run, f"--group={size}") for size in groups]
    print("\nAn encoder against sentence-transformers", end="")
    ours = Contender(OURS, bench.command(flags))
    return model.race_epochs(f"An epoch of {PAIRS} pairs", tokens, [ours, *peers])


def embed(model: Pretrained) -> bool:
    """Ours is all of `llmhip embed`, with loading the model and printing. The peer's is `encode` alone."""
    bench, generator = model.bench, np.random.default_rng(0)
    lines = "".join(random_text(generator, PAIR_WORDS) + "\n" for _ in range(TEXTS))
    (texts := bench.scratch / "texts.txt").write_text(lines, "utf-8")
    machine = f"--device={bench.device}", f"--threads={bench.threads}", f"--precision={bench.precision}"
    ours = bench.timed_command("embed", model.name, str(texts), *machine)
    run = f"--model={model.name}", f"--texts={texts}"
    peers = [bench.peer(f"encode, {n} a batch", "encoding", *run, f"--batch-size={n}") for n in TEXT_BATCHES]
    print("\nAn encoder against sentence-transformers, with texts for tokens", end="")
    return bench.race_samples(f"Embedding {TEXTS} texts", TEXTS, [ours, *peers])
