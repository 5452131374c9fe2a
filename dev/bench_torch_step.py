"""Times PyTorch's training step, written as its users would write it."""

import argparse
import math
import sys
from dataclasses import replace

import torch

from dev.bench import model_config
from dev.bench_torch import emit, end, milliseconds, start
from llmhip._formats.model import Tensor
from llmhip._parity.torch_model import Optimizer, forward, token_losses


def initial_value(tensor: Tensor, device: torch.device) -> torch.Tensor:
    if len(tensor.shape) == 2:
        return 0.02 * torch.randn(tensor.shape, device=device)
    return torch.full(tensor.shape, 1.0 if tensor.kind.endswith("w") else 0.0, device=device)


def main() -> None:
    parser = argparse.ArgumentParser("python -m dev.bench_torch_step", description=__doc__)
    parser.add_argument("--model", type=model_config, required=True)
    for name in ("--batch-size", "--seq-len", "--steps"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--mode", choices=["eager", "compiled"], required=True)
    options = start(parser)

    device, on_gpu = options.device, options.device.type != "cpu"
    # The trainer multiplies by a padded vocabulary. PyTorch would be slower without the same.
    config = replace(options.model, vocab=options.model.padded_vocab)
    weights = {tensor.name: initial_value(tensor, device).requires_grad_() for tensor in config.tensors()}
    optimizer = Optimizer(weights, learning_rate=1e-4, weight_decay=0.0)

    def eager_loss(tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            return token_losses(forward(config, weights, tokens[:, :-1]), tokens[:, 1:]).mean()

    loss_of = torch.compile(eager_loss) if options.mode == "compiled" else eager_loss
    for _ in range(options.steps):
        tokens = torch.randint(config.vocab, (options.batch_size, options.seq_len + 1))
        before = milliseconds(device)
        loss = loss_of(tokens.to(device))
        torch.autograd.backward(loss)
        norm = optimizer.step().item()
        emit("step", ms=milliseconds(device) - before, loss=loss.item(), norm=norm)
        if not math.isfinite(norm):  # as when code cached for one instruction set is built for another
            sys.exit(f"the gradient norm is {norm}. Try an empty TORCHINDUCTOR_CACHE_DIR.")
    end(device)


if __name__ == "__main__":
    main()
