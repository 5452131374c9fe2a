"""Shards of preferences, written from their description, and what TRL's own trainers make of them."""

import copy
import functools
import struct
import tempfile
from types import SimpleNamespace

import datasets
import numpy as np
import tokenizers
import torch
import transformers
from trl import DPOConfig, DPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from llmhip._parity import torch_model
from tests.support.adapters import random_records
from tests.support.helpers import transformers_model

BETA = 0.3


def random_preferences(count, longest=14, seed=0):
    """Each is two chats. Their scored tokens are scattered, as in a reply that calls a tool."""
    lengths = np.random.default_rng(seed).permutation(np.arange(2 * count) * 5 % (longest - 1) + 2)
    chats = random_records(lengths, seed=seed)
    return list(zip(chats[::2], chats[1::2], strict=True))


def write_preferences(path, pairs):
    chats = [chat for pair in pairs for chat in pair]
    words = np.concatenate([ids | scored.astype(np.int64) << 31 for ids, scored in chats])
    header = struct.pack("<5i1004x", 20261230, 1, len(words), len(pairs), 2)
    path.write_bytes(header + np.r_[words, [len(ids) for ids, _ in chats]].astype(np.uint32).tobytes())


@functools.cache
def _trainer(task):
    """Only its loss is used, on other models."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="a", pad_token="a")
    data = datasets.Dataset.from_list([dict.fromkeys(["prompt", "chosen", "rejected"], "a")])
    given = {"train_dataset": data, "processing_class": tokenizer}
    with tempfile.TemporaryDirectory() as folder:
        usual = {"output_dir": folder, "beta": BETA, "use_cpu": True, "bf16": False, "report_to": "none"}
        if task == "orpo":
            return ORPOTrainer(transformers_model(), ORPOConfig(**usual), **given)
        trainer = DPOTrainer(transformers_model(), transformers_model(), DPOConfig(**usual), **given)
    trainer.precompute_ref_logps = True
    return trainer


def _padded(chats, part):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(part(*chat)) for chat in chats], batch_first=True)


def _outputs(model, input_ids, labels=None, **_):
    """TRL's fused head rounds to fp32. Padding comes last, so no token sees it, and it needs no mask."""
    logits = model(input_ids=input_ids, use_cache=False).logits
    logits = logits.float() if logits.dtype == torch.bfloat16 else logits
    if labels is None:
        return SimpleNamespace(logits=logits)
    log_probs = -torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")
    only_logged = dict.fromkeys(["entropy", "mean_logits", "is_top1"], torch.zeros_like(log_probs).bool())
    return SimpleNamespace(log_probs=log_probs, **only_logged)


def loss_and_accuracy(task, model, reference, pairs):
    trainer, forward = _trainer(task), functools.partial(_outputs, model)
    chats = [chat for side in zip(*pairs, strict=True) for chat in side]
    ids, scored = _padded(chats, lambda ids, _: ids), _padded(chats, lambda _, scored: scored)
    batch = {"input_ids": ids, "attention_mask": _padded(chats, lambda ids, _: np.ones_like(ids))}
    labels = ids.masked_fill(~scored, -100)
    if task == "orpo":
        sides = {
            f"{side}_{key}": half
            for key, whole in (batch | {"labels": labels}).items()
            for side, half in zip(("chosen", "rejected"), whole.chunk(2), strict=True)
        }
        loss, metrics = trainer.get_batch_loss_metrics(forward, sides)
        return loss, metrics["rewards/accuracies"]
    with torch.no_grad():
        chosen, rejected = _outputs(reference, ids, labels).log_probs.sum(1).chunk(2)
    batch |= {"completion_mask": scored.long(), "ref_chosen_logps": chosen, "ref_rejected_logps": rejected}
    loss = trainer._compute_loss(forward, batch, return_outputs=False)
    return loss, trainer._metrics["train" if trainer.model.training else "eval"]["rewards/accuracies"][-1]


def train_in_trl(task, model, pairs, held_out, steps, dtype=torch.float64):
    """Each step's loss and norm, the first one's gradients, and the loss and accuracy at the end."""
    model, reference = (copy.deepcopy(model).to(dtype) for _ in range(2))
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer, results, gradients = torch_model.Optimizer(weights, 1e-3, 0.0), [], {}
    for _ in range(steps):
        loss, _ = loss_and_accuracy(task, model, reference, pairs)
        loss.backward()
        gradients = gradients or {name: each.grad.double().numpy().copy() for name, each in weights.items()}
        results.append((loss.item(), optimizer.step().item()))
    loss, accuracy = loss_and_accuracy(task, model, reference, held_out)
    return *zip(*results, strict=True), gradients, (loss.item(), accuracy)
