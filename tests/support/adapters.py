"""PEFT's adapters on small models, records to train them on, and what PyTorch makes of both."""

import copy
import re
import struct

import bitsandbytes
import numpy as np
import peft
import torch
from transformers.pytorch_utils import Conv1D

from llmhip._families import config_from
from llmhip._formats.adapters import Adapters, Lora, adapters_of
from llmhip._parity import torch_model
from llmhip._weights.names import Names
from llmhip._weights.peft_export import as_pefts
from tests.support.families import GEMMA4_MIXTURE, SETTINGS, family_model
from tests.support.helpers import transformers_model

FAMILIES = ["gpt2", *SETTINGS]
_NEVER_IN_NF4 = "lora_|lm_head|expert_gate|router"
SOME_TARGETS = [
    ("llama", "q_proj,v_proj"),
    ("qwen3", "k_proj,up_proj"),
    ("gpt2", "c_attn,mlp.c_proj"),
    ("phi3", "gate_up_proj"),
    ("granitemoehybrid", "in_proj,output_linear"),
    ("qwen3_5_text", "in_proj_b,in_proj_qkv,v_proj"),
    ("qwen3_moe", "o_proj,q_proj"),
    ("qwen3_5_moe_text", "down_proj,experts.gate_up_proj"),
    ("gemma4_text", "per_layer_input_gate,v_proj"),
]


def targeting(names):
    """--lora-targets, as options of PEFT's LoraConfig."""
    experts = [name for name in names.split(",") if name.startswith("experts.")]
    modules = [name for name in names.split(",") if name not in experts]
    return {"target_modules": modules, "target_parameters": experts or None}


def base_model(family, size="aligned"):
    if family == "gemma4_mixture":
        return family_model("gemma4_text", size, **GEMMA4_MIXTURE)
    if family != "gpt2":
        return family_model(family, size)
    model = transformers_model(n_embd=64 if size == "aligned" else 66, n_head=2, n_positions=64)
    for weight in model.parameters():
        weight.data *= 0.4
    return model


def with_adapters(base, **options):
    """Both halves of each matter."""
    torch.manual_seed(1)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    usual["fan_in_fan_out"] = base.config.model_type == "gpt2"
    if base.config.model_type in ("mamba2", "granitemoehybrid"):  # PEFT refuses out_proj in the first
        usual["target_modules"] = r".*\.(in_proj|[qkvo]_proj|(in|out)put_linear)"
    if any(".experts." in name for name, _ in base.named_parameters()):
        usual["target_modules"] = (
            r".*\.(in_proj\w*|[qkvo]_proj|shared\w*\.\w*_(proj|linear)|linear_attn\.out_proj)"
        )
        if base.config.model_type.startswith("gemma4"):
            usual["target_modules"] = r".*\.(self_attn|mlp)\.\w*_proj"
        usual["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**usual | options))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    return model.eval()


def round_to_nf4(model):
    """The blocks' matrices, by bitsandbytes, in place."""
    matrices = [
        weight.data for name, weight in model.named_parameters() if weight.ndim == 3 and ".experts." in name
    ]
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and not re.search(_NEVER_IN_NF4, name):
            matrices.append(module.weight.data.T if isinstance(module, Conv1D) else module.weight.data)
    for matrix in matrices:
        coded = bitsandbytes.functional.quantize_4bit(matrix.contiguous(), blocksize=64, quant_type="nf4")
        matrix.copy_(bitsandbytes.functional.dequantize_4bit(*coded))
    return model


def random_records(lengths, vocab=65, seed=0):
    """Each is its ids, and which of them are scored."""
    generator, records = np.random.default_rng(seed), []
    for length in lengths:
        scored = generator.random(length) < 0.4
        scored[0], scored[generator.integers(1, length)] = False, True
        records.append((generator.integers(vocab, size=length), scored))
    return records


def write_records(path, records):
    words = np.concatenate([ids | scored.astype(np.int64) << 31 for ids, scored in records]).astype(np.uint32)
    lengths = np.array([len(ids) for ids, _ in records], np.uint32)
    header = struct.pack("<4i1008x", 20261230, 1, len(words), len(records))
    path.write_bytes(header + words.tobytes() + lengths.tobytes())


def loss_of(model, records):
    """One record at a time, with no packing: the sum over targets, divided by their count."""
    losses = []
    for ids, scored in records:
        tokens = torch.tensor(ids)
        logits = model(input_ids=tokens[None, :-1], use_cache=False).logits[0]
        logits = logits.float() if logits.dtype == torch.bfloat16 else logits
        losses.append(torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")[scored[1:]])
    return torch.cat(losses).mean()


def train_in_pytorch(model, records, steps, dtype=torch.float64, rate=1e-2, decay=0.1):
    """Each step's loss, and the first one's gradients."""
    model = copy.deepcopy(model).to(dtype)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer, losses, gradients = torch_model.Optimizer(weights, rate, decay), [], {}
    for _ in range(steps):
        losses.append(loss_of(model, records))
        losses[-1].backward()
        gradients = gradients or {
            name: weight.grad.double().numpy().copy() for name, weight in weights.items()
        }
        optimizer.step()
    return [loss.item() for loss in losses], gradients


def errors(gradients, exact):
    """For each kind of tensor, over all layers."""
    assert gradients.keys() == exact.keys()
    kinds = {name: re.sub(r"\d+", "", name) for name in exact}
    return {
        kind: np.linalg.norm([np.linalg.norm(gradients[name] - exact[name]) for name in names])
        / np.linalg.norm([np.linalg.norm(exact[name]) for name in names])
        for kind in kinds.values()
        if (names := [name for name in exact if kinds[name] == kind])
    }


def dumped_gradients(path, model, batch_tokens, targets="all-linear"):
    """Of adapters, from --dump-state."""
    vocab = config_from("", model.config.to_dict()).vocab
    return by_pefts_names(
        np.fromfile(path, np.float32, offset=1024 + 4 * (batch_tokens * (2 + vocab) + 1)), model, targets
    )


def by_pefts_names(values, model, targets="all-linear"):
    """From a value for each of the trainer's parameters. Those of its padding must be zero."""
    settings, rank = model.config.to_dict(), model.peft_config["default"].r
    names, stored = Names(config_from("", settings), settings), {}
    lora = Lora(rank, rank, lora_targets=targets)
    nonzero = np.count_nonzero(values)
    for tensor in adapters_of(names.config, lora):
        rows, columns = tensor.shape
        padded = -(-rows // 8) * 8 if tensor.kind.endswith("down") else rows
        piece, values = np.split(values, [padded * columns])
        stored[tensor.name] = piece.reshape(padded, columns)
    gradients = as_pefts(Adapters(names.config, lora, stored), names)
    assert (len(values), nonzero) == (0, sum(map(np.count_nonzero, gradients.values())))
    return {
        f"base_model.model.{names.body}.{key.removesuffix('weight')}default.weight": gradient
        for key, gradient in gradients.items()
    }
