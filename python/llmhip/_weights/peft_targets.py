"""Which modules an adapter_config.json targets. PEFT adapts just those, whatever tensors there are."""

import re
from typing import Any

from llmhip._formats.tensor_table import ALL_LINEAR

Options = dict[str, Any]


def is_target(options: Options, module: str, layer: int) -> bool:
    """For a matrix of a block, by its whole name. Raises TypeError or re.error for malformed options."""
    targets = options.get("target_modules")
    if targets is None:
        targets = ["q_proj", "v_proj", "c_attn"]  # the last is GPT-2's
    if (excluded := options.get("exclude_modules")) and _matches(excluded, module):
        return False
    if isinstance(targets, str):
        return targets.lower() == ALL_LINEAR or _matches(targets, module)
    # A module that is listed by its whole name is taken in any layer.
    return module in targets or (_matches(targets, module) and _is_in_chosen_layer(options, module, layer))


def is_target_parameter(options: Options, parameter: str) -> bool:
    return _matches(_as_list(options.get("target_parameters") or []), parameter)


def _matches(names: str | list[str], module: str) -> bool:
    """A text is a regular expression for the whole name. A list has the ends of names."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith("." + name) for name in names)


def _is_in_chosen_layer(options: Options, module: str, layer: int) -> bool:
    layers, patterns = options.get("layers_to_transform"), options.get("layers_pattern") or "[^.]*"
    if layers in (None, []):
        return True
    return layer in _as_list(layers) and any(
        re.search(rf"(^|\.){pattern}\.{layer}\.", module) for pattern in _as_list(patterns)
    )


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]
