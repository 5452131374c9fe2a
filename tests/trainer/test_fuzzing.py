"""Seeded fuzzing of the trainer's readers. LLMHIP_FUZZ_FLAGS='-runs=-1 -max_total_time=600' goes further."""

import os
import random
import struct
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from llmhip._formats.adapters import Adapters, Lora, pairs_of, write_adapters
from llmhip._formats.model import Config
from llmhip._formats.model_file import write_model
from llmhip._formats.shards import stream_shard, write_shard
from llmhip._formats.tokenizer import byte_tokenizer, write_tokenizer
from llmhip._parity.synthetic import random_model
from tests.support.adapters import random_records, write_records
from tests.support.pairs import random_pairs, random_scores, write_pairs
from tests.support.preferences import random_preferences, write_preferences
from tests.support.tiny_run import DataOrder, eval_file, llm_c_state

EXAMPLES = [(2, [10, 11], [20], [21, 22], [23], [24]), (0, [1], [2], [3], [4], [5, 6])]


def write_seeds(tiny, folder):
    """For the model and the data that dev/fuzz_readers.c has in mind."""
    folder.mkdir()
    write_model(folder / "model", random_model(Config(1, 2, 1, 2, 2)), "bf16")
    modern = Config.from_descriptor("layers=1,channels=2,heads=1,vocab=2,context=2,norm=rms,rope=9,tied=0")
    write_model(
        folder / "a.safetensors", replace(random_model(modern), origin={"a": "é"}), "bf16", byte_tokenizer()
    )
    write_shard(folder / "wide", tiny.val[:50].astype(np.uint32))
    write_tokenizer(folder / "tokenizer", byte_tokenizer())
    write_tokenizer(
        folder / "added", replace(byte_tokenizer(), added={1: False, 256: True}, files={"a": b"b"})
    )
    write_records(folder / "records", random_records([3, 9, 3, 5, 2]))
    write_preferences(folder / "preferences", random_preferences(3, longest=5))
    write_pairs(folder / "scored", random_pairs(7, longest=8), random_scores(7))
    write_pairs(folder / "triplets", random_pairs(3, width=3, longest=4))
    adapters = {tensor.name: np.ones(tensor.shape) for pair in pairs_of(modern, 1) for tensor in pair.halves}
    write_adapters(folder / "b.safetensors", Adapters(modern, Lora(1, 2.0, 4), adapters), folder / "model")
    stream_shard(folder / "one text", [tiny.val[:50]], one_text=True)
    shard, arrays = (tiny.folder / "train_2.bin").read_bytes(), [[np.ones(86, np.float32)]] * 3
    state = llm_c_state(arrays, 3, DataOrder([range(40)], batch_tokens=8))
    settings, margins = b"-b=2\n-t=8\n", np.ones(5, np.float32).tobytes()
    ours = (
        state[:160]
        + struct.pack("<IIQQ", 1, len(settings), 0, 86)
        + state[184:212]
        + struct.pack("<4I", 7, 3, 7, 2)  # DPO's reference: a checksum and a count of pairs for each split
        + state[228:]
        + bytes(2072)
        + settings
        + margins
        + bytes(4)
    )
    zero = llm_c_state(arrays, 3, DataOrder([range(80)], 1, 2, 8), zero=True)
    for index, data in enumerate((shard, shard[1024:], eval_file(EXAMPLES), state, ours, zero)):
        (folder / str(index)).write_bytes(data)


@pytest.mark.slow
def test_libfuzzer_finds_nothing_under_the_sanitizers(make, require_tool, tiny):
    require_tool("clang-19")
    write_seeds(tiny, tiny.folder / "corpus")
    flags = ["-seed=1", "-runs=20000", "-max_len=8192", "-timeout=60", "-detect_leaks=0", "-close_fd_mask=1"]
    flags += ["-rss_limit_mb=0", "-malloc_limit_mb=2048"]  # a process inherits its parent's peak size
    flags += ["-print_coverage=1", *os.environ.get("LLMHIP_FUZZ_FLAGS", "").split()]
    result = subprocess.run(
        [make("build/fuzz_readers"), *flags, "corpus"],
        cwd=tiny.folder,
        capture_output=True,
        text=True,
        env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"},
    )
    assert result.returncode == 0, result.stderr[-5000:]
    covered = [line for line in result.stderr.splitlines() if line.startswith("COVERED_FUNC")]
    for reader in (
        "loader_next",
        "packed_record",
        "pairs_read",
        "loader_pair_numbers",
        "shard_read_scores",
        "take_value",  # of adapters, whose own reader is inlined
        "prompt_open",
        "model_file_read",
        "eval_file_read",
        "state_file_verify",
        "config_from_descriptor",
    ):
        assert any(f" {reader} " in line for line in covered), reader


def damaged(data, generator):
    place = generator.choice([4 * generator.randrange(12), generator.randrange(len(data))])
    word = generator.choice(
        [0, 1, -1, 2**31 - 1, -(2**31), generator.randrange(300), generator.getrandbits(31)]
    )
    return generator.choice(
        [data[:place], data[:place] + struct.pack("<i", word) + data[place + 4 :], data + data[:place]]
    )


@pytest.mark.parametrize(
    "name", ["model.bin", "model.safetensors", "train_0.bin", "tokenizer.bin", "eval.bin"]
)
def test_a_damaged_file_is_used_or_refused_by_name(tiny, name):
    write_tokenizer(tiny.folder / "tokenizer.bin", byte_tokenizer())
    (tiny.folder / "eval.bin").write_bytes(eval_file(EXAMPLES))
    write_model(tiny.folder / "model.safetensors", tiny.model, "fp32")
    model = f"-e {name}" * name.startswith("model")
    path, generator, refused = tiny.folder / name, random.Random(name), 0
    sound = path.read_bytes()
    for _ in range(60):
        path.write_bytes(damaged(sound, generator))
        result = tiny(f"{model} -x 25 -s 25 -g 5 -h 1 --hellaswag eval.bin --prompt ab", status=None)
        named = any(word in result.stderr for word in (name, "vocabulary", "diverged", "--prompt"))
        assert result.status == 0 or (result.status == 1 and named), result.stderr
        refused += result.status
    assert refused >= 30
