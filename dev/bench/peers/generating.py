"""Times Transformers' greedy generate on a batch of prompts, with the faster of its two caches."""

import argparse
from typing import Any

import numpy as np
import torch
import transformers

from dev.bench.peers.common import dtype_of, emit, end, milliseconds, start

WARM_UP_TOKENS = 4


def main() -> None:
    parser = argparse.ArgumentParser("python -m dev.bench.peers.generating", description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--prompts", required=True, help="a file with a line of ids for each, all as long")
    parser.add_argument("--tokens", type=int, required=True)
    options = start(parser)

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype_of(options))
    model.to(options.device).eval()
    model.generation_config.eos_token_id = None  # like the trainer, it goes on past the end of a text
    prompts = torch.tensor(np.loadtxt(options.prompts, np.int64, delimiter=","), device=options.device)

    def time_with(cache: str, tokens: int) -> float:
        before, mask = milliseconds(options.device), torch.ones_like(prompts)
        model.generate(
            prompts, attention_mask=mask, max_new_tokens=tokens, do_sample=False, cache_implementation=cache
        )
        return milliseconds(options.device) - before

    time_with("dynamic", WARM_UP_TOKENS)
    emit("sample", ms=min(time_with(cache, options.tokens) for cache in ("dynamic", "static")))
    end(options.device)


if __name__ == "__main__":
    main()
