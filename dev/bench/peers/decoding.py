"""Times llama.cpp's greedy decoding, through llama-cpp-python, which compiles it for this CPU.

Builds that are made for any CPU, such as conda-forge's, are far slower.
Arguments: a GGUF file, the tokens of a reply, the threads, and any file with a line of ids for each prompt.
"""

import json
import sys
import time

import llama_cpp as llama
import numpy as np

WARM_UP_TOKENS = 8


def main() -> None:
    path, tokens, threads = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    prompts = np.loadtxt(sys.argv[4], int, delimiter=",").tolist() if sys.argv[4:] else [[0]]
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    batch = llama.llama_batch_init(len(prompts) * len(prompts[0]), 0, 1)

    def next_tokens(context: object, new: list[list[int]], cached: int) -> list[list[int]]:
        length = len(new[0])
        batch.n_tokens = len(new) * length
        for row in range(batch.n_tokens):
            sequence, index = divmod(row, length)
            batch.token[row], batch.pos[row], batch.logits[row] = (
                new[sequence][index],
                cached + index,
                index == length - 1,
            )
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
        if llama.llama_decode(context, batch):
            sys.exit("llama_decode failed")
        logits = np.ctypeslib.as_array(llama.llama_get_logits(context), (len(new), vocab))
        return [[int(token)] for token in logits.argmax(1)]

    def milliseconds_for(context: object, count: int) -> float:
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        new, cached, before = prompts, 0, time.perf_counter()
        for _ in range(count):
            new, cached = next_tokens(context, new, cached), cached + len(new[0])
        return 1e3 * (time.perf_counter() - before)

    def time_with(flash_attention: bool) -> float:
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = len(prompts) * (len(prompts[0]) + tokens), len(prompts)
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash_attention)
        context = llama.llama_init_from_model(model, settings)
        milliseconds_for(context, min(WARM_UP_TOKENS, tokens))
        taken = milliseconds_for(context, tokens)
        llama.llama_free(context)
        return taken

    print(json.dumps({"event": "start"}))
    print(json.dumps({"event": "sample", "ms": min(time_with(False), time_with(True))}))


if __name__ == "__main__":
    main()
