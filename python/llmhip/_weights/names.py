"""Where our tensors lie in a PyTorch checkpoint."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from llmhip._families import TextModel, settings_for, text_model_in
from llmhip._formats.model import MAMBA2, Array, Config, Tensor

HEAD = "lm_head.weight"
# Transformers and nanoGPT share GPT-2's. A family may change some of the others.
_GPT2 = {
    "wte": "wte", "wpe": "wpe", "ln1": "ln_1", "qkv": "attn.c_attn", "attproj": "attn.c_proj", "ln2": "ln_2",
    "fc": "mlp.c_fc", "fcproj": "mlp.c_proj", "lnf": "ln_f", "layers": "h",
}  # fmt: skip
_USUAL = {
    "wte": "embed_tokens", "wpe": "embed_positions", "ln1": "input_layernorm", "qkv": "self_attn.qkv_proj",
    "qnorm": "self_attn.q_norm", "knorm": "self_attn.k_norm", "attproj": "self_attn.o_proj",
    "ln2": "post_attention_layernorm", "gate": "mlp.gate_proj", "fc": "mlp.up_proj",
    "gate_up": "mlp.gate_up_proj", "fcproj": "mlp.down_proj", "lnf": "norm", "head": "lm_head",
    "mamba2": "mamba", "deltanet": "linear_attn", "experts": "mlp.experts", "router": "mlp.gate",
    "shared_gate": "mlp.shared_expert_gate", "inputgate": "per_layer_input_gate",
    "inputproj": "per_layer_projection", "inputnorm": "per_layer_projection_norm",
    "q": "self_attn.q_proj", "k": "self_attn.k_proj", "v": "self_attn.v_proj", "wtt": "embed_token_types",
    "layers": "layers",
}  # fmt: skip
_WITH_POST_NORMS = {
    "ln1post": "post_attention_layernorm", "ln2": "pre_feedforward_layernorm",
    "ln2post": "post_feedforward_layernorm", "ln2mlp": "post_feedforward_layernorm_1",
    "ln2expert": "pre_feedforward_layernorm_2", "ln2expertpost": "post_feedforward_layernorm_2",
    "ln3post": "post_per_layer_input_norm",
}  # fmt: skip
_SCALES = {
    "layerscale": "layer_scalar",
    "routernormw": "router.scale",
    "expertscale": "router.per_expert_scale",
}
_IN_A_SCAN = {
    "scaninw": "in_proj.weight", "scaninb": "in_proj.bias", "convw": "conv1d.weight", "convb": "conv1d.bias",
    "decay": "A_log", "stepb": "dt_bias", "skip": "D", "scannormw": "norm.weight",
    "scanoutw": "out_proj.weight", "scanoutb": "out_proj.bias",
}  # fmt: skip
# Left by DistributedDataParallel, by torch.compile, and by the classes that add a head or a vision tower.
_PREFIXES = re.compile(r"^((module|_orig_mod|transformer|model|backbone|language_model|bert|roberta)\.)+")
_KEYS_AND_VALUES = re.compile(r"layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")


class Part(NamedTuple):
    """Some rows of a checkpoint's tensor. One of ours is its parts, one under the other."""

    key: str  # with no prefix
    shape: tuple[int, ...]  # of all of theirs, and as (out, in) or (experts, out, in)
    order: Array | None = None  # which of its rows, if not all as they stand
    columns: slice | None = None  # if not all. Then it has all the rows.

    @property
    def rows(self) -> Any:
        return slice(None) if self.order is None else self.order

    @property
    def height(self) -> int:
        return math.prod(self.shape[:-1] or self.shape) if self.order is None else len(self.order)


class Share(NamedTuple):
    """The rows of one of our tensors that are a part."""

    tensor: Tensor
    rows: slice
    part: Part


def unwrapped(key: str) -> str:
    return _PREFIXES.sub("", key)


class Names:
    """Of the family that `origin` names, or else of the one that would export the model."""

    def __init__(self, config: Config, origin: dict[str, Any] | None = None) -> None:
        settings = None if config.is_gpt2 else settings_for(config, origin)
        self.config = config
        self.text: TextModel | None = text_model_in("", settings) if settings else None
        self.wrapper = self.text.wrapper if self.text else None
        own = self.text.family.modules if self.text else {}
        others = {**_USUAL, **(_WITH_POST_NORMS if config.post_norms else {}), **own}
        self._modules = _GPT2 if config.is_gpt2 else others

    @property
    def body(self) -> str:
        """The text model's, in the class with the head."""
        return self.text.family.body if self.text else "transformer" if self.config.is_gpt2 else "model"

    def in_file(self, key: str) -> str:
        if self.wrapper:
            return f"{self.wrapper.head}.weight" if key == HEAD else f"{self.wrapper.body}.{key}"
        return key if key == HEAD or self._is_bare_encoder else f"{self.body}.{key}"

    @property
    def _is_bare_encoder(self) -> bool:
        """Unlike a language model, it is usually saved from the class that has no head."""
        if not self.text or not self.config.normed_residual:
            return False
        return self.text.read.settings.get("architectures") in (None, [self.text.family.architecture])

    def passes_through(self, key: str) -> bool:
        # Released models keep tensors for the keys and values of layers that read another layer's.
        if found := _KEYS_AND_VALUES.match(unwrapped(key)):
            return int(found[1]) < self.config.layers and self.config.projections_of(int(found[1])) == "q"
        starts = [each.passthrough for each in (self.text.family, self.wrapper) if each] if self.text else []
        return any(map(unwrapped(key).startswith, starts))

    def shares_of(self, tensor: Tensor) -> list[Share]:
        shares, first = [], 0
        for part in self._parts_of(tensor):
            shares.append(Share(tensor, slice(first, first + part.height), part))
            first += part.height
        return shares

    @cached_property
    def by_key(self) -> dict[str, list[Share]]:
        """What each of their tensors is made of."""
        shares: dict[str, list[Share]] = {}
        for tensor in self.config.tensors():
            for share in self.shares_of(tensor):
                shares.setdefault(share.part.key, []).append(share)
        return shares

    def theirs(
        self, key: str, weights: Mapping[str, Any], concatenate: Callable[[Sequence[Any], int], Any]
    ) -> Any:
        """One of their tensors, from our `weights`, which may be NumPy's or PyTorch's."""
        shares = self.by_key[key]
        pieces = [weights[share.tensor.name][share.rows] for share in shares]
        if shares[0].part.columns:
            return concatenate(pieces, 1)
        if shares[0].part.order is None:
            return pieces[0].reshape(shares[0].part.shape)
        order = np.argsort(np.concatenate([share.part.rows for share in shares]))
        return concatenate(pieces, 0)[order].reshape(shares[0].part.shape)

    def _parts_of(self, tensor: Tensor) -> list[Part]:
        config, (kind, layer, shape, _) = self.config, tensor
        block = "" if layer is None else self._block(layer)
        if layer is not None and kind in (*_IN_A_SCAN, "scangatesw"):
            return self._of_scan(tensor, block, config.mixer_of(layer) == MAMBA2)
        if kind in _SCALES:
            return [Part(block + _SCALES[kind], shape)]
        if layer is not None and kind in ("inputtable", "inputembedw"):
            return [self._of_layer_input(tensor, layer)]
        if kind.startswith(("expert", "router")):
            return self._of_experts(tensor, block)
        module = kind if kind in ("wte", "wpe", "wtt") else kind[:-1]
        field = "bias" if kind.endswith("b") else "weight"
        if module in ("gate", "fc") and config.fused_mlp:
            key, first = f"{block}{self._modules['gate_up']}.{field}", shape[0] if module == "fc" else 0
            return [Part(key, (2 * shape[0], *shape[1:]), first + np.arange(shape[0]))]
        if module in ("ln1", "lnf") and "output_norm" in self._modules:
            return [Part(f"{self._norm_before(config.layers if layer is None else layer)}.{field}", shape)]
        key = f"{block}{self._modules[module]}.{field}"
        if module == "qkv" and not config.is_gpt2:
            return self._of_attention(key, field, shape, layer or 0)
        is_of_head = module in ("qnorm", "knorm")
        return [Part(key, shape, _unless_plain(self._channels(shape[0])) if is_of_head else None)]

    def _block(self, layer: int) -> str:
        return f"{self._modules['layers']}.{layer}."

    def _norm_before(self, layer: int) -> str:
        """The norm that starts one of our layers ends the one before it in BERT."""
        return (
            self._block(layer - 1) + self._modules["output_norm"]
            if layer
            else self._modules["embedding_norm"]
        )

    def _of_attention(self, key: str, field: str, shape: tuple[int, ...], layer: int) -> list[Part]:
        """Ours has all gates and then all queries. Theirs has each head's gate after its query."""
        config, size, kv_heads = self.config, self.config.head_size_of(layer), self.config.kv_heads_of(layer)
        starts = np.arange(config.heads)[:, None] * size * (1 + config.output_gate)
        gates = [starts + size + np.arange(size)] if config.output_gate else []
        orders = {
            "q": np.concatenate([*gates, starts + self._channels(size)]).ravel(),
            "k": (np.arange(kv_heads)[:, None] * size + self._channels(size)).ravel(),
            "v": np.arange(kv_heads * size),
        }
        if config.fused_qkv:
            q, k, v = orders.values()
            return [Part(key, shape, _unless_plain(np.concatenate([q, len(q) + k, len(q) + len(k) + v])))]
        return [
            Part(
                f"{self._block(layer)}{self._modules[name]}.{field}",
                (len(order), *shape[1:]),
                _unless_plain(order),
            )
            for name, order in orders.items()
            if name in config.projections_of(layer)
        ]

    def _channels(self, head_size: int) -> Array:
        """Of a query or a key. RoPE pairs ours across the whole head, and theirs across what turns."""
        turning, still = np.split(np.arange(head_size), [self.config.rope_channels])
        halves = zip(np.array_split(turning, 2), np.array_split(still, 2), strict=True)
        return np.concatenate([channels for half in halves for channels in half])

    def _of_layer_input(self, tensor: Tensor, layer: int) -> Part:
        """Their table and their projection each serve all layers."""
        P, width = self.config.layer_input, self.config.layers * self.config.layer_input
        own = slice(layer * P, (layer + 1) * P)
        if tensor.kind == "inputtable":
            return Part("embed_tokens_per_layer.weight", (tensor.shape[0], width), columns=own)
        return Part("per_layer_model_projection.weight", (width, tensor.shape[1]), np.arange(width)[own])

    def _of_experts(self, tensor: Tensor, block: str) -> list[Part]:
        """As Transformers holds them. Files have other layouts too: see expert_layouts.py."""
        E, F, C = self.config.experts, self.config.expert_mlp, self.config.channels
        if tensor.kind == "routerw":
            heights = {"router": E, "shared_gate": tensor.shape[0] - E}
            return [Part(f"{block}{self._modules[name]}.weight", (n, C)) for name, n in heights.items() if n]
        prefix = block + self._modules["experts"]
        if tensor.kind == "expertprojw":
            return [Part(f"{prefix}.down_proj", (E, C, F))]
        rows = np.arange(E * 2 * F).reshape(E, 2, F)[:, int(tensor.kind == "expertfcw")]
        return [Part(f"{prefix}.gate_up_proj", (E, 2 * F, C), rows.ravel())]

    def _of_scan(self, tensor: Tensor, block: str, is_mamba: bool) -> list[Part]:
        prefix = f"{block}{self._modules['mamba2' if is_mamba else 'deltanet']}."
        (height, *rest), heads = tensor.shape, self.config.scan_heads
        if tensor.kind == "scangatesw":
            return [Part(f"{prefix}in_proj_{name}.weight", (heads, *rest)) for name in "ab"]
        key = prefix + _IN_A_SCAN[tensor.kind]
        if tensor.kind in ("scaninw", "scaninb") and not is_mamba:
            values = heads * self.config.scan_head_size
            heights = {"z": values, "qkv": height - values}
            return [
                Part(key.replace("in_proj", f"in_proj_{name}"), (n, *rest)) for name, n in heights.items()
            ]
        return [Part(key, (height, 1, *rest) if tensor.kind == "convw" else tensor.shape)]


def _unless_plain(order: Array) -> Array | None:
    """So that a tensor whose rows stand in order is not copied."""
    return None if np.array_equal(order, np.arange(len(order))) else order
