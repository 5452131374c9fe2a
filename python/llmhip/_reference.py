"""GPT-2 and its training step in plain PyTorch: what the trainer is measured against."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from llmhip._model import Config

Weights = Mapping[str, Tensor]  # by the names of Config.tensors


def forward(config: Config, weights: Weights, tokens: Tensor) -> Tensor:
    """Tokens (B, T) to logits (B, T, V), in the weights' type."""
    B, T = tokens.shape
    C, NH = config.channels, config.heads

    def layernorm(x: Tensor, kind: str, layer: str = "") -> Tensor:
        return F.layer_norm(x, (C,), weights[f"{kind}w{layer}"], weights[f"{kind}b{layer}"], eps=1e-5)

    def linear(x: Tensor, kind: str, layer: str) -> Tensor:
        return F.linear(x, weights[f"{kind}w{layer}"], weights[f"{kind}b{layer}"])

    def attention(qkv: Tensor) -> Tensor:
        q, k, v = (part.view(B, T, NH, C // NH).transpose(1, 2) for part in qkv.chunk(3, dim=-1))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(B, T, C)

    x = F.embedding(tokens, weights["wte"]) + weights["wpe"][:T]
    for index in range(config.layers):
        layer = f"[{index}]"
        x = x + linear(attention(linear(layernorm(x, "ln1", layer), "qkv", layer)), "attproj", layer)
        hidden = F.gelu(linear(layernorm(x, "ln2", layer), "fc", layer), approximate="tanh")
        x = x + linear(hidden, "fcproj", layer)
    return F.linear(layernorm(x, "lnf"), weights["wte"])


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide.flatten(0, 1), targets.flatten(), reduction="none")


class Optimizer:
    """llm.c's recipe: clip the global norm to 1, then AdamW that decays only the matrices."""

    def __init__(self, weights: Weights, learning_rate: float, weight_decay: float) -> None:
        self.weights = list(weights.values())
        groups = [
            {"params": [w for w in self.weights if w.ndim == 2], "weight_decay": weight_decay},
            {"params": [w for w in self.weights if w.ndim == 1], "weight_decay": 0.0},
        ]
        self.adamw = torch.optim.AdamW(groups, learning_rate, betas=(0.9, 0.95), eps=1e-8, fused=True)

    def step(self) -> Tensor:
        """Uses up the gradients, and returns their norm before clipping."""
        # PyTorch divides by norm + 1e-6: a uniform scale, which AdamW all but cancels.
        norm = torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.adamw.step()
        self.adamw.zero_grad()
        return norm
