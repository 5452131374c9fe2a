"""Times the loss of a text in Transformers, a window at a time."""

import argparse
from typing import Any

import torch
import transformers

from dev.bench.peers.common import dtype_of, emit, end, milliseconds, start


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m dev.bench.peers.scoring", description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--mode", choices=["eager", "compiled"], required=True)
    for name in ("--seq-len", "--windows"):
        parser.add_argument(name, type=int, required=True)
    options = start(parser)

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype_of(options))
    model.to(options.device).eval()

    def loss_of(tokens: torch.Tensor) -> Any:
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    timed_loss = loss_of if options.mode == "eager" else torch.compile(loss_of)
    windows = torch.randint(
        model.config.vocab_size, (options.windows, 1, options.seq_len), device=options.device
    )
    timed_loss(windows[0])
    before = milliseconds(options.device)
    for window in windows:
        timed_loss(window)
    emit("sample", ms=milliseconds(options.device) - before)
    end(options.device)


if __name__ == "__main__":
    main()
