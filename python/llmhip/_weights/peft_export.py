"""Writes adapters as a PEFT folder."""

import re
from pathlib import Path

import numpy as np

from llmhip._base.hub import HubName, write_json
from llmhip._formats.adapters import Adapted, Adapters, by_expert
from llmhip._formats.model import Array, Precision, storage_type
from llmhip._formats.safetensors_file import as_stored, write_safetensors
from llmhip._weights.fingerprint import fingerprint
from llmhip._weights.lora_targets import Targets
from llmhip._weights.names import Names
from llmhip._weights.peft_blocks import blocks_of, in_wrappers, is_of_experts, module_of
from llmhip._weights.peft_folder import CONFIG, PREFIX, WEIGHTS


def as_pefts(adapters: Adapters, names: Names) -> dict[str, Array]:
    """Each module's A and B, under keys with no prefix."""
    state, rank = {}, adapters.settings.lora
    experts = _adapted_experts(adapters, names)
    for pair in adapters.pairs:
        down, up = (adapters.weights[tensor.name] for tensor in pair.halves)
        for block in blocks_of(names, pair, rank):
            key = block.part.key
            module = in_wrappers(key, experts) if key in experts else module_of(block.part)
            a, b = (f"{module}.lora_{half}.weight" for half in "AB")
            state[a] = by_expert(down, pair.down)[:, block.ranks].reshape(-1, down.shape[1])
            height, E = block.part.shape[-2], pair.matrix.experts
            whole = state.setdefault(b, np.zeros((height, rank * E), up.dtype))
            owners, rows = np.divmod(np.arange(E * height)[block.part.rows], height)
            whole.reshape(height, rank, E)[rows, :, owners] = up[block.rows, block.ranks]
    return state


def _adapted_experts(adapters: Adapters, names: Names) -> set[str]:
    parts = (share.part for pair in adapters.pairs for share in names.shares_of(pair.matrix))
    return {part.key for part in parts if is_of_experts(part)}


def write_peft_folder(folder: Path, model: Adapted, base: str, precision: Precision, has_head: bool) -> None:
    """An embedder is loaded with no head, and its modules then have shorter names."""
    adapters = model.adapters
    config, (rank, alpha, base_bits, chosen) = adapters.config, adapters.settings
    names = Names(config, model.origin)
    if names.wrapper:
        prefix = f"{names.wrapper.loaded_body}." if has_head else "language_model."
    else:
        prefix = f"{names.body}." if has_head else ""
    state = {
        PREFIX + prefix + key: values.astype(storage_type(precision))
        for key, values in as_pefts(adapters, names).items()
    }
    targets = Targets(names).for_peft(chosen)
    # By whole names, PEFT leaves a vision tower alone, and refuses a class that it would not adapt.
    whole_names = rf"{re.escape(prefix)}(layers\..*\.)?({'|'.join(map(re.escape, targets))})"
    experts = _adapted_experts(adapters, names)
    parameters = sorted({prefix + key if names.wrapper else key.split(".", 2)[-1] for key in experts})
    metadata = {"format": "pt", "base_bits": str(base_bits), "base": fingerprint(model.base)}
    write_safetensors(folder / WEIGHTS, as_stored(state), metadata)
    repository, revision, commit = HubName.parse(base)
    options = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if has_head else "FEATURE_EXTRACTION",
        "base_model_name_or_path": repository,
        "revision": commit or revision,  # AutoPeftModel uses it, but Transformers' from_pretrained does not
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": whole_names if names.wrapper and targets else targets,
        **({"target_parameters": parameters} if parameters else {}),
        "fan_in_fan_out": config.is_gpt2,
        "inference_mode": True,
    }
    write_json(folder / CONFIG, options)
