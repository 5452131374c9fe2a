"""A GGUF file's model, as features: from its settings, its tensors, and what its architecture fixes."""

import math
from typing import Any, NamedTuple

from llmhip._base.errors import UserError
from llmhip._families import settings_for as family_settings_for
from llmhip._families.reader import Reader, Settings
from llmhip._formats.model import ATTENTION, BOTH, DELTANET, EXPERTS, LIMITS, MAMBA2, Config, Model
from llmhip._gguf.architectures import ARCHITECTURES, GRANITE_SCALES, SCAN_SIZES, Architecture, Features
from llmhip._gguf.container import USE_THE_ORIGINAL, Container
from llmhip._gguf.model import settings_for
from llmhip._gguf.read_rope import stretched

_SAME_TENSORS = {"mistral3": "llama"}  # names that llama.cpp's converter gives, and that we do not
# A file cannot show these, as they change only how a family stores its weights.
_CONVENTIONS: tuple[Features, ...] = ({}, {"norm_offset": 1}, {"fused_mlp": 1})
_NO_ATTENTION = {"heads": 1, "head_size": 2, "rope": 1e4}
_WITH_LAYER_NORMS = ("gpt2", "bert")  # and with learned positions, and no gate
_USUAL_ROPE = 1e4
# Settings that the tokenizer takes, that the tensors show as well, or that only some models need.
_ELSEWHERE = (
    "pooling_type", "attention.recurrent_layers", "expert_shared_feed_forward_length", "expert_used_count",
    "rope.scaling.original_context_length",
)  # fmt: skip


class Described(NamedTuple):
    architecture: Architecture
    config: Config
    origin: Settings | None  # a config.json, where the features alone do not give one
    unused: list[str]  # of the architecture's settings


class _Noted(dict[str, Any]):
    """Settings that remember which of them were asked for."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.asked = {*_ELSEWHERE}

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)


def read_config(container: Container) -> Described:
    name, architecture = _architecture_of(container)
    settings = _Noted(container.under(f"{name}."))
    read = Reader(str(container.path), settings, f"{name}.")
    stated = {key: x for key, x in _Features(container, read, architecture).all().items() if x is not None}

    draft = _possible(container, stated)
    fixed = architecture.unmet_by(draft)
    if conflicts := [f"{key}={stated[key]}" for key in fixed if key in stated]:
        raise UserError(
            f"{container.path}: has {', '.join(conflicts)}, which llmhip's {architecture.name} cannot have. "
            f"{USE_THE_ORIGINAL}"
        )
    if ATTENTION in draft.mixers and "score_divisor" not in stated:
        fixed = {"score_divisor": architecture.score_divisor(draft)} | fixed
    config = _as_a_family_has_it(_possible(container, stated | fixed))

    tables = [container.tensors.get(f"{table}.weight") for table in architecture.rope_tensors]
    origin = None
    if config.rope and config.rotated != "0":
        config, origin = stretched(config, read, [table.decoded() for table in tables if table])
    known = settings.asked | settings_for(Model(config, {}, origin), architecture).keys()
    return Described(architecture, config, origin, [x for x in settings if x not in known and settings[x]])


def _architecture_of(container: Container) -> tuple[str, Architecture]:
    path, name = container.path, str(container.settings.get("general.architecture"))
    kind = str(container.settings.get("general.type", "model"))
    if kind == "adapter":
        raise UserError(
            f"{path}: holds LoRA adapters, and no model. Give the PEFT folder that they were made from, or "
            "merge them with their base first: llama-export-lora -m BASE.gguf --lora ADAPTERS.gguf"
        )
    if kind == "imatrix" or name == "clip":
        what = "an importance matrix" if kind == "imatrix" else "a multimodal model's projector (mmproj)"
        raise UserError(f"{path}: holds {what}, and no language model. Give the model's own GGUF file.")
    if container.under("prism.hadamard."):
        raise UserError(
            f"{path}: its weights are stored rotated (prism.hadamard), which llmhip cannot undo. "
            f"{USE_THE_ORIGINAL}"
        )
    named = [each for each in ARCHITECTURES if each.name == _SAME_TENSORS.get(name, name)]
    if not named:
        names = ", ".join(dict.fromkeys([*(each.name for each in ARCHITECTURES), *_SAME_TENSORS]))
        raise UserError(
            f"{path}: its architecture is {name[:60]!r}, which llmhip cannot run. "
            f"Choose a model of one of these: {names}."
        )
    has_experts = container.settings.get(f"{name}.expert_count")
    return name, named[-1 if has_experts else 0]  # where a name has both, the mixture comes last


def _as_a_family_has_it(config: Config) -> Config:
    """So that it can be exported to Transformers."""
    forms = (config.changed(**each) for each in _CONVENTIONS)
    return next(
        (each for each in forms if each.is_gpt2 or (not each.fault and family_settings_for(each, None))),
        config,
    )


def _possible(container: Container, features: Features) -> Config:
    config = Config(**features)
    if config.fault:
        raise UserError(f"{container.path}: is past the trainer's limits: {config.fault}")
    return config


def _pattern(by_layer: list[int]) -> str:
    return "".join("1" if each else "0" for each in by_layer)


class _Features:
    """Those that a file states. None leaves one out."""

    def __init__(self, container: Container, read: Reader, architecture: Architecture) -> None:
        self._tensors, self._read, self._architecture = container.tensors, read, architecture
        blocks = read.count("block_count", LIMITS["layers"])
        self._layers = range(blocks - read.count("nextn_predict_layers", blocks - 1, otherwise=0, least=0))

    def all(self) -> Features:
        read, is_rms = self._read, self._architecture.name not in _WITH_LAYER_NORMS
        embedding = self._tensors.get("token_embd.weight")
        if not embedding:
            raise UserError(
                f"{read.source}: holds no weights for its tokens. Give a whole model's GGUF file."
            )
        types = self._tensors.get("token_types.weight")
        mixers = "".join(map(self._mixer_of, self._layers))
        features: Features = {
            "layers": len(self._layers),
            "channels": read.count("embedding_length", LIMITS["channels"]),
            "vocab": embedding.shape[0],
            "context": min(read.count("context_length", 2**63), LIMITS["context"]),
            "norm": "rms" if is_rms else "layer",
            "norm_eps": read.number(f"attention.layer_norm{'_rms' if is_rms else ''}_epsilon"),
            "tied": int("output.weight" not in self._tensors),
            "mixers": mixers,
            "bidirectional": read.choice("attention.causal", {False: 1, True: None, None: None}),
            "token_types": math.prod(types.shape[:-1]) if types else None,
        }
        features |= self._scan() if set(mixers) != {ATTENTION} else {}
        if self._architecture.name == "mamba2":
            return features | _NO_ATTENTION
        features |= self._attention(features["channels"]) | self._mlps()
        features |= self._rope(features["head_size"]) if is_rms else {}
        features |= self._windows(features) if self._architecture.has_windows else {}
        return features | (self._granite() if self._architecture.name.startswith("granite") else {})

    def _has(self, *endings: str) -> int:
        return int(any(f"blk.{layer}.{x}" in self._tensors for layer in self._layers for x in endings))

    def _width(self, module: str, layer: int = 0) -> int | None:
        """Of a matrix's input."""
        found = self._tensors.get(f"blk.{layer}.{module}.weight")
        return found.shape[-1] if found else None

    def _mixer_of(self, layer: int) -> str:
        return (
            MAMBA2
            if self._width("ssm_in", layer)
            else DELTANET
            if self._width("ssm_out", layer)
            else ATTENTION
        )

    def _by_layer(self, key: str, otherwise: int | None = None) -> list[int]:
        """A count for all layers, or one for each."""
        listed = self._read.settings.get(key)
        if not isinstance(listed, list):
            return [self._read.count(key, otherwise=otherwise)] * len(self._layers)
        if len(listed) < len(self._layers) or not all(isinstance(each, int) for each in listed):
            raise self._read.refuse(key, "a whole number for each layer")
        return list(map(int, listed[: len(self._layers)]))

    def _attention(self, channels: int) -> Features:
        heads = max(*self._by_layer("attention.head_count"), 1)
        return {
            "heads": heads,
            "kv_heads": max(self._by_layer("attention.head_count_kv", heads)),
            "head_size": self._read.count("attention.key_length", otherwise=channels // heads),
            "qkv_bias": self._has("attn_q.bias", "attn_qkv.bias"),
            "out_bias": self._has("attn_output.bias"),
        }

    def _mlps(self) -> Features:
        experts = self._read.count("expert_count", LIMITS["experts"], otherwise=0, least=0)
        features = {
            "mlp": self._width("ffn_down") or self._width("ffn_down_shexp"),
            "mlp_bias": self._has("ffn_down.bias"),
            "gated": int(self._architecture.name not in _WITH_LAYER_NORMS),
        }
        return features | {
            "mlps": BOTH if self._width("ffn_down") else EXPERTS,
            "experts": experts,
            "active_experts": self._read.count("expert_used_count", LIMITS["active_experts"]),
            "expert_mlp": self._width("ffn_down_exps"),
        } if experts else features  # fmt: skip

    def _scan(self) -> Features:
        sizes = {name: self._read.count(key) for name, key in SCAN_SIZES.items()}
        size = self._read.count("ssm.inner_size") // sizes["scan_heads"]
        return sizes | {"scan_head_size": size, "conv_bias": self._has("ssm_conv1d.bias")}

    def _rope(self, head_size: int) -> Features:
        read = self._read
        kinds = {None: True, "linear": True, "none": False, "yarn": False, "longrope": False}
        factor = read.settings.get("rope.scaling.factor") or read.settings.get("rope.scale_linear")
        channels = read.count("rope.dimension_count", head_size, otherwise=head_size)
        return {
            "rope": read.number("rope.freq_base", _USUAL_ROPE),
            "rotated": _pattern(self._by_layer("attention.rope_pattern", 0))
            if "attention.rope_pattern" in read.settings
            else None,
            "rope_channels": channels if channels < head_size else None,
            "rope_factor": factor if read.choice("rope.scaling.type", kinds) and factor else None,
        }

    def _granite(self) -> Features:
        """A scale of 0 means none."""
        settings = self._read.settings
        scores = settings.get("attention.scale")
        features = {name: settings.get(key) or None for name, key in GRANITE_SCALES.items()}
        features["score_divisor"] = self._read.number("attention.scale") ** -2 if scores else None
        if settings.get("rope.scaling.finetuned", True):
            return features
        return features | {"rope": _USUAL_ROPE, "rope_factor": None, "rotated": "0"}

    def _windows(self, features: Features) -> Features:
        """And the rest of what only Gemmas have."""
        read, is_gemma2 = self._read, self._architecture.name == "gemma2"
        window = read.count("attention.sliding_window", 2**63, otherwise=4096 if is_gemma2 else 0, least=0)
        if self._architecture.name == "gemma-embedding":  # whose window is that of both sides together
            window = window // 2 + 1
        pattern = self._by_layer("attention.sliding_window_pattern", 2 if is_gemma2 else 6)
        if not isinstance(read.settings.get("attention.sliding_window_pattern"), list):  # but its period
            pattern = [(layer + 1) % pattern[0] for layer in self._layers]
        window_rope = read.number("rope.freq_base_swa", features["rope"] if is_gemma2 else _USUAL_ROPE)
        own = {
            "post_norms": 1,
            "window": min(window, LIMITS["context"]) or None,
            "windowed": _pattern(pattern) if window else None,
            "window_rope": None if is_gemma2 and window_rope == features["rope"] else window_rope,
            "attention_cap": read.settings.get("attn_logit_softcapping") or None,
            "logit_cap": read.settings.get("final_logit_softcapping") or None,
        }
        return own | self._gemma4(features, pattern) if self._architecture.name == "gemma4" else own

    def _gemma4(self, features: Features, is_windowed: list[int]) -> Features:
        read, last = self._read, self._layers[-1]
        by_layer = self._by_layer("attention.head_count_kv", features["heads"])
        shared = read.count("attention.shared_kv_layers", last, otherwise=0, least=0)
        own_layers = self._layers[: last + 1 - shared]
        by_kind = dict(zip(map(bool, is_windowed), by_layer, strict=True))
        kv_heads = by_kind.get(False, features["kv_heads"])
        differing = {
            "window_kv_heads": (by_kind.get(True), kv_heads),
            "window_head_size": (read.count("attention.key_length_swa"), features["head_size"]),
            "shared_kv_mlp": (self._width("ffn_down", last), features["mlp"]),
        }
        return {name: own for name, (own, usual) in differing.items() if own != usual} | {
            "kv_heads": kv_heads,
            "keys_are_values": int(any(not self._width("attn_v", i) for i in own_layers)),
            "shared_kv_layers": shared or None,
            "layer_input": read.count("embedding_length_per_layer_input", otherwise=0, least=0) or None,
            "layer_scales": self._has("layer_output_scale.weight"),
        }
