"""Whole models over several steps against float64 PyTorch, on the CPU and on every emulated GPU family."""

import pytest

from llmhip._formats.model import Config
from llmhip._parity.check import Recipe, check_parity
from llmhip._parity.synthetic import EVERY_FEATURE, random_model, random_tokens
from tests.conftest import TARGETS

ODD = Config(layers=2, channels=18, heads=3, vocab=65, context=9)


@pytest.fixture
def assert_parity(make, monkeypatch):
    def check(target, config, **settings):
        family, precision = target.split("-")
        device, trainer = ("cpu", "train_gpt2") if family == "cpu" else ("gpu", "train_gpt2emu")
        monkeypatch.setenv("LLMHIP_EMU_ARCH", family)
        monkeypatch.setenv("LLMHIP_SKIP_SELF_TEST", "1")  # which takes as long as these models
        recipe = Recipe(**settings, device=device, precision=precision)
        tokens = random_tokens(config.vocab, recipe.tokens)
        report = check_parity(make(trainer), random_model(config), tokens, recipe)
        assert family in report.title.lower()
        assert not report.failures, str(report)

    return check


@pytest.mark.parametrize("target", TARGETS)
def test_sizes_that_fill_no_tile(assert_parity, target):
    assert_parity(target, ODD, batch_size=3, seq_len=7, steps=5)


@pytest.mark.parametrize("target", TARGETS)
def test_every_feature_at_once(assert_parity, target):
    assert_parity(target, EVERY_FEATURE, batch_size=2, seq_len=80, steps=2)


@pytest.mark.parametrize(
    "features", ["gated=1", "rope=100,kv_heads=1", "qk_norm=1,window=3", "norm=rms,tied=0"]
)
@pytest.mark.parametrize("target", ["cpu-fp32", "gfx1201-bf16"])
def test_features_that_no_family_combines(assert_parity, target, features):
    config = Config.from_descriptor(f"layers=2,channels=132,heads=2,vocab=65,context=9,{features}")
    assert_parity(target, config, batch_size=3, seq_len=7, steps=2)


@pytest.mark.parametrize("head_size", [64, 80, 96, 128])
@pytest.mark.parametrize("target", TARGETS)
def test_head_sizes(assert_parity, target, head_size):
    config = Config(layers=1, channels=2 * head_size, heads=2, vocab=130, context=40)
    assert_parity(target, config, batch_size=2, seq_len=33, steps=2)


@pytest.mark.parametrize("target", TARGETS)
def test_a_sequence_across_several_attention_tiles(assert_parity, target):
    config = Config(layers=1, channels=64, heads=1, vocab=130, context=300)
    assert_parity(target, config, batch_size=1, seq_len=300, steps=3)


@pytest.mark.parametrize("target", ["cpu-fp32", "gfx942-bf16"])
@pytest.mark.slow
def test_the_width_of_gpt2_xl(assert_parity, target):
    config = Config(layers=1, channels=1600, heads=25, vocab=65, context=16)
    assert_parity(target, config, batch_size=1, seq_len=16, steps=1)


@pytest.mark.parametrize("recompute", [0, 1, 2])
@pytest.mark.parametrize("target", ["cpu-fp32", "gfx906-fp32", "gfx1100-bf16"])
def test_accumulation_decay_and_recomputation(assert_parity, target, recompute):
    # Enough decay to move the losses well past their limits, were it applied to the wrong tensors.
    update = {"accumulate": 3, "weight_decay": 30.0, "recompute": recompute}
    assert_parity(target, ODD, batch_size=3, seq_len=7, steps=4, **update)
