"""--roofline, against work that is counted by hand, and the table that the docs make of it."""

import ctypes
import struct
import subprocess

import pytest

from llmhip._formats.model import Config
from tests.conftest import ROOT
from tests.support.helpers import train

GPT2 = "-e d12 -d 524288"
LLAMA_8B = Config(32, 4096, 32, 128256, 131072, kv_heads=8, mlp=14336, norm="rms", activation="silu", gated=1,
                  qkv_bias=0, out_bias=0, mlp_bias=0, rope=5e5, tied=0)  # fmt: skip
LORA = f"-e {LLAMA_8B} --lora 16 --base-bits 4 -b 2 -t 2048 -r 3"


@pytest.fixture
def rooflines(make, tmp_path):
    def estimate(job):
        return {
            row["card"]: row
            for row in train(make("build/train_gpt2"), "--roofline", *job.split(), cwd=tmp_path)
        }

    return estimate


def test_gpt2s_products_and_attention_are_bound_by_arithmetic(rooflines):
    card, tokens, peak = rooflines(GPT2)["RX 7900 XTX"], 524288, 123e9
    weights = 12 * 12 * 768**2 + 50304 * 768
    assert card["products_ms"] == pytest.approx(6 * weights * tokens / peak, rel=1e-4)
    assert card["attention_ms"] == pytest.approx(7 * 12 * 768 * 1025 * tokens / peak, rel=1e-4)
    logits = 2 * 2 * 50304 * tokens / 960e6
    assert logits < card["other_ms"] < 2.5 * logits
    total = card["products_ms"] + card["attention_ms"] + card["other_ms"]
    assert card["tokens_per_second"] == pytest.approx(1e3 * tokens / total, rel=1e-4)


def test_one_token_is_bound_by_reading_the_weights(rooflines):
    """A frozen weight is read forward and backward."""
    job = f"-e {LLAMA_8B.descriptor} --lora 1 -b 1 -t 1"
    plain, coded = (rooflines(f"{job} --base-bits {bits}")["MI300X"]["products_ms"] for bits in (16, 4))
    blocks, head = 6_979_321_856, 128256 * 4096
    assert [plain, coded] == pytest.approx(
        [2 * (size * blocks + 2 * head) / 5300e6 for size in (2, 4.5 / 8)], rel=0.02
    )


def test_cards_with_the_same_chip_are_told_apart_by_name(tmp_path):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "llmc/machine/cards.c", "-o", tmp_path / "cards.so"], cwd=ROOT, check=True
    )
    card_of = ctypes.CDLL(tmp_path / "cards.so").card_of
    card_of.restype = ctypes.POINTER(ctypes.c_char_p)
    for name, target, units, card in [
        (b"AMD Instinct MI300X VF", b"gfx942", 304, b"MI300X"),
        (b"AMD Instinct MI325X", b"gfx942", 304, b"MI325X"),
        (b"AMD Radeon Graphics", b"gfx942", 304, b"MI300X"),
        (b"AMD Instinct MI350X", b"gfx950", 256, b"MI350X"),
        (b"AMD Instinct MI355X", b"gfx950", 256, b"MI355X"),
        (b"NVIDIA H200", b"sm_90", 132, b"H200"),
    ]:
        assert card_of(struct.pack("256s32si", name, target, units))[0] == card
    assert not card_of(struct.pack("256s32si", b"AMD Instinct MI300X", b"gfx942", 38))  # one chiplet of it


def test_the_docs_have_todays_estimates(rooflines):
    gpt2, lora = rooflines(GPT2), rooflines(LORA)
    table = [
        f"| {name} | {row['products_ms']:,.0f} | {row['attention_ms']:,.0f} | {row['other_ms']:,.0f} | "
        f"{row['tokens_per_second']:,} | {lora[name]['tokens_per_second']:,} |"
        for name, row in gpt2.items()
    ]
    page = (ROOT / "docs/performance.md").read_text("utf-8")
    shown = page.rpartition("---|\n")[2].splitlines()
    assert shown
    assert set(shown) <= set(table)
