"""Times Transformers' greedy generate on a batch of prompts: eager, or compiled with a static cache."""

import argparse
from typing import Any

import numpy as np
import torch
import transformers

from dev.bench.peers.common import dtype_of, emit, end, milliseconds, start


def main() -> None:
    parser = argparse.ArgumentParser("python -m dev.bench.peers.generating", description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--prompts", required=True, help="a file with a line of ids for each, all as long")
    parser.add_argument("--tokens", type=int, required=True)
    parser.add_argument("--mode", choices=["eager", "compiled"], required=True)
    options = start(parser)

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype_of(options))
    model.to(options.device).eval()
    model.generation_config.eos_token_id = None  # like the trainer, it goes on past the end of a text
    prompts = torch.tensor(np.loadtxt(options.prompts, np.int64, delimiter=","), device=options.device)

    settings = {
        "attention_mask": torch.ones_like(prompts),
        "max_new_tokens": options.tokens,
        "do_sample": False,
    }
    if options.mode == "compiled":
        everywhere: Any = transformers.CompileConfig()
        everywhere._compile_all_devices = True  # or it compiles only for a GPU
        settings |= {"cache_implementation": "static", "compile_config": everywhere}
    model.generate(prompts, **settings)
    before = milliseconds(options.device)
    model.generate(prompts, **settings)
    emit("sample", ms=milliseconds(options.device) - before)
    end(options.device)


if __name__ == "__main__":
    main()
