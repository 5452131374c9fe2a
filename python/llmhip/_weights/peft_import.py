"""Reads the tensors of a PEFT folder as our adapters."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llmhip._base.errors import UserError
from llmhip._base.hub import fetch_folder
from llmhip._formats.adapters import Adapters, Lora, by_expert, pairs_of
from llmhip._formats.model import MAMBA2, Array, LazyWeights, Model, require_finite
from llmhip._formats.safetensors_file import Stored, as_stored, read_safetensors
from llmhip._tokenizers.embedder_folder import read_layout
from llmhip._weights.fingerprint import fingerprint
from llmhip._weights.names import Names, Part, unwrapped
from llmhip._weights.peft_blocks import blocks_of
from llmhip._weights.peft_folder import CONFIG, MERGE, PREFIX, WEIGHTS, Described
from llmhip._weights.peft_modules import TARGETING, Module, Modules
from llmhip._weights.pickled import as_arrays, read_pickled
from llmhip._weights.state_dict import FLOATS

State = dict[str, Stored]
_PICKLED = "adapter_model.bin"


class Imported(NamedTuple):
    adapters: Adapters
    changed_base: Model | None  # if the folder adapts routers, which llmhip keeps frozen
    caveats: list[str]


def read_peft_folder(source: str, base: Model, described: Described) -> Imported:
    state, metadata = _read_state(source)
    if "base" in metadata and metadata["base"] != fingerprint(base):
        raise UserError(
            f"{source}: was trained on other weights than its base now has. Set base_model_name_or_path in "
            f"{CONFIG} to a copy of the right model, such as the one in its run."
        )
    names = Names(base.config, base.origin)
    state = _without_idle_adapters(source, names, {key.removeprefix(PREFIX): x for key, x in state.items()})
    if not state:
        raise UserError(f"{source}: has no tensors for the text model. Check that the right model was saved.")
    modules = Modules(source, described.options, names, _prefix(source, described, names, min(state)))
    state = {unwrapped(key): tensor for key, tensor in state.items()}
    _require_targets(source, modules, state)
    settings = modules.settings._replace(base_bits=4 if metadata.get("base_bits") == "4" else 16)
    reader = _Reader(source, modules, state)
    routers = reader.updated_routers(base)
    require_finite(routers, source)
    caveats = []
    if not modules.are_alike:
        caveats.append(
            f"Its adapters differ in rank or scale, so each is padded to rank {settings.lora} and scaled to "
            f"alpha {settings.lora_alpha:g}. That does not change the model."
        )
    if routers:
        caveats.append(
            "It adapts the experts' routing, which llmhip keeps frozen, so those adapters are merged into a "
            "copy of the base."
        )
    adapters = Adapters(base.config, settings, reader.weights(settings))
    return Imported(adapters, _with_weights(base, routers) if routers else None, caveats)


class _Reader:
    def __init__(self, source: str, modules: Modules, state: State) -> None:
        self._source, self._modules, self._state = source, modules, state

    def weights(self, settings: Lora) -> dict[str, Array]:
        """Ranks that no module fills start as in a new adapter, and change nothing until they are trained."""
        names, rank = self._modules.names, settings.lora
        generator = np.random.default_rng(0)
        weights: dict[str, Array] = {}
        for pair in pairs_of(names.config, rank):
            down, up = pair.new_halves(generator)
            for part, rows, ranks, _ in blocks_of(names, pair, rank):
                whole = np.zeros((pair.matrix.experts, part.shape[-2], rank), np.float32)
                for module in self._modules.targeted(part):
                    a, b = self._halves(module, part)
                    by_expert(down, pair.down)[:, ranks][module.experts, module.ranks] = a
                    whole[module.experts, module.rows, module.ranks] = b * (
                        module.scale / self._modules.scale
                    )
                up[rows, ranks] = whole.reshape(-1, rank)[part.rows]
            weights |= {pair.down.name: down, pair.up.name: up}
        return weights

    def updated_routers(self, base: Model) -> dict[str, Array]:
        """Those that the folder changes. In bf16 they stay so, as one in fp32 would double a model file."""
        updated: dict[str, Array] = {}
        for tensor, rows, part in self._modules.routers:
            for module in self._modules.targeted(part):
                if not module.is_in(self._state):
                    continue
                a, b = self._halves(module, part)
                if b.any():
                    old = updated.get(tensor.name, base.weights[tensor.name])
                    values = old.astype(np.float32)
                    values[rows] += module.scale * (b @ a)[0]
                    updated[tensor.name] = (
                        values.astype(old.dtype) if old.dtype.name == "bfloat16" else values
                    )
        return updated

    def _halves(self, module: Module, part: Part) -> tuple[Array, Array]:
        """A and B, each expert by expert."""
        count, height, rank = module.experts.stop - module.experts.start, module.height, module.rank
        a = self._take(module.keys[0], (count * rank, part.shape[-1]))
        b = self._take(module.keys[1], (height, rank * count))
        return a.reshape(count, rank, -1), b.reshape(height, rank, count).transpose(2, 0, 1)

    def _take(self, key: str, shape: tuple[int, int]) -> Array:
        found = self._state.get(key)
        if not found or found.shape != shape or found.type not in FLOATS:
            raise UserError(
                f"{self._source}: {key} is missing, or is not {shape[0]} x {shape[1]}. "
                f"Check that {CONFIG} names the right base model and r."
            )
        return found.read().astype(np.float32)


def _with_weights(base: Model, changed: dict[str, Array]) -> Model:
    def reader(name: str) -> Callable[[], Array]:
        return partial((changed if name in changed else base.weights).__getitem__, name)

    return replace(base, weights=LazyWeights({name: reader(name) for name in base.weights}))


def _read_state(source: str) -> tuple[State, dict[str, str]]:
    if (path := fetch_folder(source, WEIGHTS, show_progress=True) / WEIGHTS).exists():
        return read_safetensors(path)[:2]
    if (path := fetch_folder(source, _PICKLED, show_progress=True) / _PICKLED).exists():
        return as_stored(as_arrays(path, read_pickled(path))), {}
    raise UserError(f"{source}: has neither {WEIGHTS} nor {_PICKLED}. Copy the whole folder.")


def _without_idle_adapters(source: str, names: Names, state: State) -> State:
    """A target such as q_proj also reaches a vision tower. Text alone leaves its B at zero, to no effect."""
    outside = [key for key in state if names.passes_through(key)]
    for key in outside:
        if ".lora_A." not in key and not (state[key].type in FLOATS and not state[key].read().any()):
            raise UserError(
                f"{source}: has trained {key[:100]!r}, but llmhip adapts only the text model. {MERGE}"
            )
    return {key: tensor for key, tensor in state.items() if key not in outside}


def _prefix(source: str, described: Described, names: Names, key: str) -> str:
    """Of the modules' whole names, which depends on the class that the adapters were made for."""
    prefix = key.removesuffix(unwrapped(key))
    has_head = prefix or (described.options.get("task_type") == "CAUSAL_LM" and not read_layout(source))
    return f"{names.body}." if has_head and not names.wrapper else prefix


def _require_targets(source: str, modules: Modules, state: State) -> None:
    """The config must target just the modules that have tensors."""
    known = {key for module in modules.all for key in module.keys}
    if stray := next((key for key in state if key not in known), None):
        of_mamba = ", and of Mamba-2 only in_proj" if MAMBA2 in modules.names.config.mixers else ""
        raise UserError(
            f"{source}: has {stray[:80]!r}, but llmhip adapts only the matrices of the base's blocks, as "
            f"Transformers 5 names them{of_mamba}. {MERGE}"
        )
    for module in modules.all:
        has_tensors = module.is_in(state)
        if has_tensors and not module.is_targeted:
            fault = f"does not target {module.name}, so PEFT would ignore its adapter's tensors"
        elif module.is_targeted and not has_tensors and not module.is_router:
            fault = f"targets {module.name}, which has no adapter's tensors"
        else:
            continue
        raise UserError(
            f"{Path(source, CONFIG)}: {fault}. Correct its {TARGETING}, "
            "and check that the files belong together."
        )
