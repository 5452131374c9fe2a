"""Encoders and bidirectional decoders, against Transformers and sentence-transformers in float64."""

import copy

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling

from llmhip._formats.model_file import write_model
from llmhip._models.sources import load
from llmhip._parity.comparison import BF16_FACTOR, FP32_LIMIT
from llmhip._weights.names import Names
from tests.support import pairs
from tests.support.adapters import errors
from tests.support.encoders import POOLINGS, encoder_model
from tests.support.families import HYBRIDS, SETTINGS, family_model

# RoBERTa gives a padding token in a text no position, so there is none.
RECORDS = [[text + 2 for text in record] for record in pairs.random_pairs(7, width=3)]
FLAGS = "--task pair -e model.safetensors -i pairs.bin -t 16 -b 7 -a 1 -j pairs.bin"


class Body(torch.nn.Module):
    """Takes each text alone, as padding that sees nothing would be NaN in float64."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, features, **_):
        texts = zip(features["input_ids"], features["attention_mask"].bool(), strict=True)
        rows = [self.model(ids[mask][None]).last_hidden_state[0] for ids, mask in texts]
        return features | {"token_embeddings": torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)}


def theirs(model, pooling, dtype):
    """The loss and its gradients. Softmax ignores the keys' bias, so its gradient is only rounding."""
    model = copy.deepcopy(model).to(dtype)
    modules = [Body(model), Pooling(model.config.hidden_size, POOLINGS[pooling])]
    loss = pairs.loss_of(SentenceTransformer(modules=modules, device="cpu").eval(), RECORDS, None)
    loss.backward()
    weights = model.named_parameters()
    return loss.item(), {
        name: x.grad.double().numpy() for name, x in weights if x.grad is not None and "key.bias" not in name
    }


def dumped_gradients(path, model, names):
    tensors = [tensor for tensor in model.config.padded_tensors() if tensor.kind != "headw"]
    values = np.fromfile(path, np.float32, offset=1028)
    pieces = np.split(values, np.cumsum([np.prod(tensor.shape) for tensor in tensors])[:-1])
    ours = {
        tensor.name: piece.reshape(tensor.shape)[: len(model.weights[tensor.name])]
        for tensor, piece in zip(tensors, pieces, strict=True)
    }
    return {name: Names(model.config, model.origin).theirs(name, ours, np.concatenate) for name in names}


def store(folder, model):
    model.config.tie_word_embeddings = True  # as it has no head
    model.save_pretrained(folder / "theirs")
    write_model(folder / "model.safetensors", ours := load(str(folder / "theirs")).model, "fp32")
    pairs.write_pairs(folder / "pairs.bin", RECORDS)
    return ours


@pytest.mark.parametrize(
    ("target", "family", "pooling", "flags"),
    [
        ("cpu-fp32", "bert", "mean", ""),
        ("cpu-fp32", "bert", "first", "--slice 2 -r 2"),
        ("cpu-fp32", "roberta", "last", "--slice 3 -r 3"),
        ("cpu-fp32", "gemma3_text", "mean", "--slice 5"),
        ("cpu-fp32", "qwen2", "last", ""),
        ("gfx1100-fp32", "xlm-roberta", "first", "--slice 5 -r 3"),
        ("gfx1100-bf16", "gemma3_text", "mean", ""),
        ("gfx942-bf16", "bert", "mean", ""),
    ],
)
def test_the_loss_and_its_gradients(tiny, make, monkeypatch, target, family, pooling, flags):
    gpu, precision = target.split("-")
    ours = store(tiny.folder, model := encoder_model(family, "aligned" if precision == "bf16" else "odd"))
    monkeypatch.setenv("LLMHIP_EMU_ARCH", gpu)
    monkeypatch.setenv("LLMHIP_SKIP_SELF_TEST", "1")
    result = tiny(
        f"{FLAGS} {flags} --pooling {pooling} --precision {precision} -x 1 -m 0 --dump-state state.bin",
        trainer=make("build/train_gpt2" if gpu == "cpu" else "build/train_gpt2emu"),
    )
    loss, exact = theirs(model, pooling, torch.float64)
    found = errors(dumped_gradients(tiny.folder / "state.bin", ours, exact), exact)
    if precision == "fp32":
        assert result.losses[0] == pytest.approx(loss, rel=FP32_LIMIT)
        assert all(error < FP32_LIMIT for error in found.values()), found
    else:
        rival = errors(theirs(model, pooling, torch.bfloat16)[1], exact)
        assert all(found[kind] < BF16_FACTOR * rival[kind] for kind in found), (found, rival)


@pytest.mark.parametrize(
    "family", [family for family in SETTINGS if family not in [*HYBRIDS, "qwen3_5_moe_text"]]
)
def test_any_family_of_attention_can_be_bidirectional(tiny, family):
    store(tiny.folder, model := family_model(family, is_causal=False).model)
    result = tiny(f"{FLAGS} -x 0 -m 1")
    assert result.of("val", "loss") == pytest.approx(
        [theirs(model, "mean", torch.float64)[0]], rel=FP32_LIMIT
    )


def test_one_and_two_ranks_agree_where_positions_start_late(require_tool, tiny):
    require_tool("mpirun")
    store(tiny.folder, encoder_model("roberta"))
    one, two = (tiny(f"{FLAGS} -x 2 -m 0", ranks=ranks) for ranks in (1, 2))
    assert two.of("step", "norm") == pytest.approx(one.of("step", "norm"), rel=1e-5)
