"""Where a model's tensors lie in a GGUF file: Transformers' own, under other names and with a few changes."""

import math
from typing import NamedTuple

import numpy as np

from llmhip._formats.model import DELTANET, EXPERTS, Array, Config, Tensor
from llmhip._gguf import bert
from llmhip._gguf.architectures import Architecture
from llmhip._weights.names import Names, Share

_WITH_BIASES = {
    "ln1": "attn_norm", "qkv": "attn_q attn_k attn_v", "qnorm": "attn_q_norm", "knorm": "attn_k_norm",
    "attproj": "attn_output", "ln1post": "post_attention_norm", "ln2": "ffn_norm", "gate": "ffn_gate",
    "fc": "ffn_up", "fcproj": "ffn_down", "ln2post": "post_ffw_norm", "lnf": "output_norm", "head": "output",
    "scanin": "ssm_in", "scangates": "ssm_alpha ssm_beta", "conv": "ssm_conv1d", "scannorm": "ssm_norm",
    "scanout": "ssm_out", "ln2mlp": "post_ffw_norm_1", "ln2expert": "pre_ffw_norm_2",
    "ln2expertpost": "post_ffw_norm_2", "inputembed": "per_layer_model_proj", "inputgate": "inp_gate",
    "inputnorm": "per_layer_proj_norm", "inputproj": "proj", "ln3post": "post_norm",
}  # fmt: skip
# For each of our tensors, a name for each of its parts.
_NAMES = {
    f"{kind}{field[0]}": tuple(f"{module}.{field}" for module in modules.split())
    for kind, modules in _WITH_BIASES.items()
    for field in ("weight", "bias")
} | {
    "wte": ("token_embd.weight",), "wpe": ("position_embd.weight",),
    "decay": ("ssm_a",), "skip": ("ssm_d",), "stepb": ("ssm_dt.bias",),
    "routerw": ("ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight"), "routernormw": ("ffn_gate_inp.scale",),
    "expertscale": ("ffn_down_exps.scale",), "layerscale": ("layer_output_scale.weight",),
}  # fmt: skip
_MLP = {"gate": "ffn_gate", "fc": "ffn_up", "fcproj": "ffn_down"}
_SHARED_EXPERT = {f"{kind}w": (f"{name}_shexp.weight",) for kind, name in _MLP.items()}
EXPERT_MODULES = {"expertgatew": "ffn_gate_exps", "expertfcw": "ffn_up_exps", "expertprojw": "ffn_down_exps"}
_FUSED_QKV = {"qkvw": ("attn_qkv.weight",), "qkvb": ("attn_qkv.bias",)}
# DeltaNet's tensors that end in some rows for each value head, and whether in one or in a head's size.
_BY_VALUE_HEAD = {"scaninw": True, "convw": True, "scangatesw": False, "decay": False, "stepb": False}
# llama.cpp's kernels read them as fp32, or its quantizer leaves them as they are.
_NEVER_NARROWED = ("wpe", "wtt", "convw", "decay", "skip", "scannormw", "routerw", "inputembedw")
LAYER_INPUTS = "per_layer_token_embd.weight"


class Place(NamedTuple):
    """A tensor of the file, and how it is made from Transformers'."""

    name: str
    shape: tuple[int, ...]
    needs_fp32: bool = False
    rows: Array | None = None  # for each of the file's, which of theirs it is
    columns: Array | None = None
    offset: float = 0
    scale: float = 1
    is_decay: bool = False  # they keep its logarithm

    def to_file(self, values: Array) -> Array:
        """Some rows, in fp32, which it may overwrite."""
        if self.offset:
            values += self.offset
        if self.scale != 1:
            values *= self.scale
        values = values if self.columns is None else values[:, self.columns]
        return -np.exp(values) if self.is_decay else values

    def from_file(self, values: Array) -> Array:
        values = np.log(-values) if self.is_decay else values
        values = values if self.columns is None else values[:, np.argsort(self.columns)]
        return values / self.scale - self.offset if self.offset or self.scale != 1 else values


class Layout:
    def __init__(self, config: Config, architecture: Architecture) -> None:
        if not config.is_gpt2:
            fused = {key: int(key in architecture.fuses) for key in ("fused_qkv", "fused_mlp")}
            config = config.changed(**fused)
        self.names, self._config, self._architecture = Names(config), config, architecture
        self._table = _NAMES | (_FUSED_QKV if "fused_qkv" in architecture.fuses else {})
        self._table |= dict(architecture.modules) | (_SHARED_EXPERT if EXPERTS in config.mlps else {})

    def place_of(self, share: Share) -> Place:
        """For any tensor but the experts'."""
        config, tensor, shape = self._config, share.tensor, _shape_of(share, self._config)
        if tensor.kind == "inputtable":
            return Place(LAYER_INPUTS, share.part.shape)
        if config.normed_residual and (norm := bert.name_of_norm(tensor, config.layers)):
            return Place(norm, shape, needs_fp32=True)
        keys = [each.part.key for each in self.names.shares_of(tensor)]
        name = self._table[tensor.kind][keys.index(share.part.key)]
        module = name.split(".")[0]
        block = "" if tensor.layer is None or tensor.kind == "inputembedw" else f"blk.{tensor.layer}."
        scales_queries = module == ("attn_q_norm" if config.qk_norm else "attn_q")
        is_delta_out = tensor.kind == "scanoutw" and _is_delta(share, config)
        return Place(
            block + name,
            shape,
            needs_fp32=len(shape) == 1 or tensor.kind in _NEVER_NARROWED,
            rows=self._order_of_rows(share, module),
            columns=_value_heads_tiled(shape[1], config.scan_head_size, config) if is_delta_out else None,
            offset=config.norm_offset if module.endswith("norm") and module != "ssm_norm" else 0,
            scale=_scale_of_queries(config, self._architecture) if scales_queries else 1,
            is_decay=module == "ssm_a",
        )

    def _order_of_rows(self, share: Share, module: str) -> Array | None:
        config, kind, rows = self._config, share.tensor.kind, share.part.shape[0]
        if module in ("attn_q", "attn_k") and self._architecture.pairs_neighbours:
            halves: Array = np.arange(rows).reshape(-1, 2, config.head_size // 2)
            return np.ravel(halves.swapaxes(1, 2))
        if _is_delta(share, config) and kind in _BY_VALUE_HEAD:
            return _value_heads_tiled(rows, config.scan_head_size if _BY_VALUE_HEAD[kind] else 1, config)
        return None


def place_of_experts(tensor: Tensor) -> Place:
    """The file has each of our tensors of experts as it is."""
    shape = tensor.experts, tensor.shape[0] // tensor.experts, tensor.shape[1]
    return Place(f"blk.{tensor.layer}.{EXPERT_MODULES[tensor.kind]}.weight", shape)


def _scale_of_queries(config: Config, architecture: Architecture) -> float:
    """They make up for any difference between our scale of the scores and llama.cpp's."""
    if "attention.scale" in architecture.settings(config):
        return 1
    return math.sqrt(architecture.score_divisor(config) / config.score_divisor)


def _is_delta(share: Share, config: Config) -> bool:
    return share.tensor.layer is not None and config.mixer_of(share.tensor.layer) == DELTANET


def _shape_of(share: Share, config: Config) -> tuple[int, ...]:
    kind, rows = share.tensor.kind, share.part.shape[0]
    if kind in ("decay", "skip", "scannormw") and not _is_delta(share, config):
        groups = config.scan_groups if kind == "scannormw" else rows
        return groups, rows // groups
    return rows, *share.tensor.shape[1:]


def _value_heads_tiled(count: int, each: int, config: Config) -> Array:
    """Our neighbouring value heads share a key head. llama.cpp's take the key heads in turn."""
    others, heads = np.split(np.arange(count), [count - config.scan_heads * each])
    return np.concatenate([others, heads.reshape(config.scan_groups, -1, each).swapaxes(0, 1).ravel()])
