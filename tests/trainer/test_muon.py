"""--optimizer muon against torch.optim.Muon, on every back end."""

import numpy as np
import pytest
import torch

from llmhip._formats.model import Config
from llmhip._formats.model_file import read_model, write_model
from llmhip._formats.shards import write_shard
from llmhip._parity import torch_model
from llmhip._parity.synthetic import random_model, random_tokens
from tests.conftest import FAMILIES
from tests.support.helpers import train

B, T, STEPS, RATE, DECAY = 3, 32, 3, 0.02, 0.3
MATRICES = ("qkvw", "attprojw", "fcw", "fcprojw")


def pytorch_weights(model, tokens, dtype):
    """After training with weights and activations in `dtype`."""
    master = {
        name: torch.tensor(values.astype(np.float64), requires_grad=True)
        for name, values in model.weights.items()
    }
    matrices = [weight for name, weight in master.items() if name.startswith(MATRICES)]
    muon = torch.optim.Muon(matrices, RATE, DECAY, adjust_lr_fn="match_rms_adamw")
    groups = [
        {"params": [master["wte"], master["wpe"]], "weight_decay": DECAY},
        {"params": [weight for weight in master.values() if weight.ndim == 1], "weight_decay": 0},
    ]
    adamw = torch.optim.AdamW(groups, RATE, betas=(0.9, 0.95))
    batch = torch.tensor(tokens.astype(np.int64))
    for _ in range(STEPS):
        logits = torch_model.forward(
            model.config, {n: w.to(dtype) for n, w in master.items()}, batch[:-1].view(B, T)
        )
        torch_model.token_losses(logits, batch[1:]).mean().backward()
        torch.nn.utils.clip_grad_norm_(master.values(), 1)
        for optimizer in (muon, adamw):
            optimizer.step()
            optimizer.zero_grad()
    return {name: weight.detach().to(dtype).double().numpy() for name, weight in master.items()}


@pytest.mark.parametrize("channels", [18, 40])
@pytest.mark.parametrize(
    "target", ["cpu-fp32", "gfx906-fp32", "gfx1100-fp32", *(f"{family}-bf16" for family in FAMILIES)]
)
def test_updates_are_pytorchs(make, tmp_path, monkeypatch, target, channels):
    family, precision = target.split("-")
    monkeypatch.setenv("LLMHIP_EMU_ARCH", family)
    write_model(tmp_path / "model.bin", random_model(Config(2, channels, 1, 65, T)), "bf16")
    model, tokens = read_model(tmp_path / "model.bin"), random_tokens(65, B * T + 1)
    write_shard(tmp_path / "data.bin", tokens)
    flags = [
        "-e",
        "model.bin",
        "-j",
        "data.bin",
        "-a",
        1,
        "-b",
        B,
        "-x",
        STEPS,
        "-l",
        RATE,
        "-c",
        DECAY,
        "-o",
        "run",
    ]
    flags += ["-m", 0, "-s", 0, "--optimizer", "muon", "--precision", precision]
    train(make("train_gpt2" if family == "cpu" else "train_gpt2emu"), *flags, cwd=tmp_path)
    ours = read_model(tmp_path / f"run/model_{STEPS:08}.bin").weights

    rival = pytorch_weights(model, tokens, torch.bfloat16)
    # PyTorch's Muon always iterates in bf16. Without that one cast, it is the exact reference.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    exact = pytorch_weights(model, tokens, torch.float64)
    for name in (name for name in exact if name.startswith(MATRICES)):
        update = np.linalg.norm(exact[name] - model.weights[name].astype(np.float64))
        limit = 1e-4 * update if precision == "fp32" else 2 * np.linalg.norm(rival[name] - exact[name])
        assert np.linalg.norm(ours[name].astype(np.float64) - exact[name]) < limit < update / 2, name
