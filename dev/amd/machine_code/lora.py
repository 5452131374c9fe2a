"""A few steps of LoRA over a 4-bit base with 8-bit moments, against the same trainer on the CPU."""

import tempfile
from pathlib import Path

import numpy as np

from llmhip._formats.header import HEADER_BYTES
from llmhip._formats.model import Array, Model, Precision
from llmhip._formats.model_file import suffix_for, write_model
from llmhip._formats.shards import write_shard
from llmhip._parity.comparison import FP32_LIMIT, Check
from llmhip._parity.synthetic import random_tokens
from llmhip._trainer import run_events, select, trainer_command

B, T, STEPS = 2, 80, 3  # the last step is the first to show what decoded moments have done
BF16_LOSS_LIMIT = 2**-7
JOB = {"-i": "tokens.bin", "-j": "tokens.bin", "-b": B, "-t": T, "-x": STEPS, "-k": "constant", "-l": 3e-3}
JOB |= {"--lora": 8, "--base-bits": 4, "--optimizer": "adamw8", "--dump-state": "state.bin"}


def check_lora(trainer: Path, model: Model, precision: Precision, gradient_limit: float) -> list[Check]:
    with tempfile.TemporaryDirectory(prefix="llmhip-") as scratch:
        folder, base = Path(scratch), f"model{suffix_for(model.config)}"
        write_model(folder / base, model, "bf16")
        write_shard(folder / "tokens.bin", random_tokens(model.config.vocab, STEPS * B * T + 1))

        def train(flags: dict[str, object]) -> tuple[list[float], Array]:
            events = run_events(trainer_command(trainer, JOB | flags), folder)
            batch_and_loss = 4 * (B * T * (2 + model.config.vocab) + 1)
            gradients = np.fromfile(folder / "state.bin", np.float32, offset=HEADER_BYTES + batch_and_loss)
            (folder / "state.bin").unlink()
            return [step["loss"] for step in select(events, "step")], gradients

        # Fresh adapters add nothing, and half of their gradients are 0.
        train({"-e": base, "--device": "cpu", "-o": "run", "-n": STEPS})
        adapters = f"run/model_{STEPS:08}.safetensors"
        true_losses, truth = train({"-e": adapters, "--device": "cpu"})
        losses, gradients = train({"-e": adapters, "--device": "gpu", "--precision": precision})

    error = float(np.linalg.norm(gradients - truth) / np.linalg.norm(truth))
    loss_limit = BF16_LOSS_LIMIT if precision == "bf16" else FP32_LIMIT
    return [Check("gradients", error, gradient_limit)] + [
        Check(f"loss at step {step}", abs(loss / true - 1), loss_limit, (loss, true))
        for step, (loss, true) in enumerate(zip(losses, true_losses, strict=True), 1)
    ]
