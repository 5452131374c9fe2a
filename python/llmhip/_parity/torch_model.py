"""The model and its training step in plain PyTorch: what the trainer is measured against."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from llmhip._formats.model import ATTENTION, BOTH, DENSE, EXPERTS, MAMBA2, Config
from llmhip._parity.torch_scans import deltanet, mamba2, wide

Weights = Mapping[str, Tensor]  # by the names of Config.tensors


def forward(config: Config, weights: Weights, tokens: Tensor) -> Tensor:
    """Tokens (B, T) to logits (B, T, V), in the weights' type."""
    B, T = tokens.shape
    latest: dict[int, tuple[Tensor, Tensor]] = {}  # keys and values, by window

    def norm(x: Tensor, kind: str, layer: str = "") -> Tensor:
        weight, bias = weights.get(f"{kind}w{layer}"), weights.get(f"{kind}b{layer}")
        if weight is None:
            return x
        if config.norm == "layer" and kind not in ("qnorm", "knorm"):
            return F.layer_norm(
                x, x.shape[-1:], weight + 1 if config.norm_offset else weight, bias, config.norm_eps
            )
        return (unit(x) * (wide(weight) + config.norm_offset)).to(x)

    def unit(x: Tensor) -> Tensor:
        return F.rms_norm(wide(x), x.shape[-1:], eps=config.norm_eps)

    def embedding(name: str) -> Tensor:
        x = F.embedding(tokens, weights[name], config.pad_token if config.pad_token >= 0 else None)
        return x * torch.tensor(x.shape[-1] ** 0.5).to(x) if config.scale_embedding else x

    def linear(x: Tensor, kind: str, layer: str) -> Tensor:
        return F.linear(x, weights[f"{kind}w{layer}"], weights.get(f"{kind}b{layer}"))

    def attention(x: Tensor, index: int, layer: str) -> Tensor:
        rows = linear(x, "qkv", layer).view(B, T, -1, config.head_size_of(index)).transpose(1, 2)
        kv_heads = [config.kv_heads_of(index) for _ in config.projections_of(index)[1:]]
        gate, q, *own = torch.split(rows, [config.heads * config.output_gate, config.heads, *kv_heads], 1)
        if own:
            k, v = _rotate(config, index, norm(own[0], "knorm", layer)), own[-1]
            latest[config.window_of(index)] = k, unit(v).to(v) if config.value_norm else v
        q = _rotate(config, index, norm(q, "qnorm", layer))
        y = _attend(config, index, q, *latest[config.window_of(index)])
        y = y * gate.sigmoid() if config.output_gate else y
        return linear(y.transpose(1, 2).flatten(2), "attproj", layer)

    def recurrence(x: Tensor, index: int, layer: str) -> Tensor:
        shared = (
            config,
            lambda kind: weights[kind + layer],
            weights.get(f"convb{layer}"),
            linear(x, "scanin", layer),
        )
        is_mamba = config.mixer_of(index) == MAMBA2
        y = mamba2(*shared) if is_mamba else deltanet(*shared, linear(x, "scangates", layer))
        return linear(y, "scanout", layer)

    def activate(x: Tensor) -> Tensor:
        form = "none" if config.activation == "exact_gelu" else "tanh"
        return F.silu(x) if config.activation == "silu" else F.gelu(x, approximate=form)

    def mlp(x: Tensor, layer: str) -> Tensor:
        hidden = activate(linear(x, "gate" if config.gated else "fc", layer))
        return linear(hidden * linear(x, "fc", layer) if config.gated else hidden, "fcproj", layer)

    def experts(x: Tensor, layer: str, routed_by: Tensor | None = None) -> Tensor:
        logits, y = linear(x if routed_by is None else routed_by, "router", layer), torch.zeros_like(x)
        shares, chosen = wide(logits[..., : config.experts]).softmax(-1).topk(config.active_experts)
        shares = (shares / shares.sum(-1, keepdim=True) if config.renormalize else shares).to(x)
        if (scales := weights.get(f"expertscale{layer}")) is not None:
            shares = shares * scales[chosen]
        matrices = (weights[f"expert{kind}w{layer}"].chunk(config.experts) for kind in ("gate", "fc", "proj"))
        for expert, (gate, up, down) in enumerate(zip(*matrices, strict=True)):
            b, t, choice = torch.where(chosen == expert)
            hidden = activate(F.linear(x[b, t], gate)) * F.linear(x[b, t], up)
            y = y.index_put((b, t), F.linear(hidden, down) * shares[b, t, choice, None], accumulate=True)
        if config.shared_expert == "none":
            return y
        return y + mlp(x, layer) * (logits[..., -1:].sigmoid() if config.shared_expert == "gated" else 1)

    def both(x: Tensor, layer: str) -> Tensor:
        routed_by = norm(x, "routernorm", layer) * config.channels**-0.5
        mixed = experts(norm(x, "ln2expert", layer), layer, routed_by)
        return norm(mlp(norm(x, "ln2", layer), layer), "ln2mlp", layer) + norm(mixed, "ln2expertpost", layer)

    def layer_input(x: Tensor, layer: str) -> Tensor:
        projected = norm(linear(embedded, "inputembed", layer) * config.channels**-0.5, "inputnorm")
        own = (projected + embedding(f"inputtable{layer}")) * 0.5**0.5
        return linear(activate(linear(x, "inputgate", layer)) * own, "inputproj", layer)

    def added(x: Tensor, normed: Tensor, branch: Tensor) -> Tensor:
        return (normed if config.normed_residual else x) + _scaled(branch, config.branch_scale)

    x = embedded = _scaled(embedding("wte"), config.embedding_scale)
    if not config.rope:
        x = embedded = x + weights["wpe"][config.first_position :][:T]
    if config.token_types:
        x = embedded = x + weights["wtt"][0]
    for index in range(config.layers):
        layer = f"[{index}]"
        mixer = attention if config.mixer_of(index) == ATTENTION else recurrence
        normed = norm(x, "ln1", layer)
        x = added(x, normed, norm(mixer(normed, index, layer), "ln1post", layer))
        if second := {DENSE: mlp, EXPERTS: experts}.get(config.mlp_of(index)):
            normed = norm(x, "ln2", layer)
            x = added(x, normed, norm(second(normed, layer), "ln2post", layer))
        if config.mlp_of(index) == BOTH:
            x = x + norm(both(x, layer), "ln2post", layer)
        if config.layer_input:
            x = x + norm(layer_input(x, layer), "ln3post", layer)
        if config.layer_scales:
            x = x * weights[f"layerscale{layer}"].detach()
    logits = F.linear(norm(x, "lnf"), weights["wte" if config.tied else "headw"])
    return _capped(_scaled(logits, 1 / config.logit_divisor), config.logit_cap)


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale  # the benchmarks time this model


def _capped(x: Tensor, cap: float) -> Tensor:
    return torch.tanh(x / cap) * cap if cap else x


def _rotate(config: Config, layer: int, x: Tensor) -> Tensor:
    """The angles are fp32 in any precision, as in Transformers."""
    if not config.is_rotated(layer):
        return x
    is_local = config.window_rope and config.window_of(layer)
    theta, factor = (
        (config.window_rope, config.window_rope_factor) if is_local else (config.rope, config.rope_factor)
    )
    turning = config.rope_channels or x.shape[-1]
    plain = 1 / theta ** (torch.arange(0, turning, 2) / turning)
    frequencies, gain = plain / factor, 1 if is_local else config.rope_gain
    if config.rope_divisors and not is_local:
        frequencies = frequencies / torch.tensor(config.rope_divisors)
    if config.rope_context and not is_local:
        turns = config.rope_context * plain / (2 * math.pi)
        frequencies = frequencies.lerp(
            plain, ((turns - config.rope_low) / (config.rope_high - config.rope_low)).clamp(0, 1)
        )
    if config.rope_pairs and not is_local:
        frequencies = frequencies[: config.rope_pairs]
    angles = torch.arange(x.shape[-2]).outer(frequencies)
    still = 0, x.shape[-1] // 2 - len(frequencies)  # the last channels of each half
    cos, sin = F.pad(gain * angles.cos(), still, value=1).to(x), F.pad(gain * angles.sin(), still).to(x)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _attend(config: Config, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scale, window, T = config.score_divisor**-0.5, config.window_of(layer), q.shape[-2]
    if k.shape[1] < config.heads:
        k, v = (each.repeat_interleave(config.heads // k.shape[1], 1) for each in (k, v))
    if not window and not config.attention_cap:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    seen = torch.ones(T, T, dtype=torch.bool, device=q.device).tril().triu(1 - (window or T))
    scores = _capped(q @ k.mT * scale, config.attention_cap).masked_fill(~seen, -math.inf)
    return wide(scores).softmax(-1).to(v) @ v


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(wide(logits).flatten(0, 1), targets.flatten(), reduction="none")


class Optimizer:
    """llm.c's recipe: clip the global norm to 1, then AdamW that decays only the matrices."""

    def __init__(self, weights: Weights, learning_rate: float, weight_decay: float) -> None:
        self.weights = list(weights.values())
        groups = [
            {"params": [w for w in self.weights if w.ndim > 1], "weight_decay": weight_decay},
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
