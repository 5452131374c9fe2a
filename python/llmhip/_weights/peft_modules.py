"""The modules of a model that PEFT could adapt, and what an adapter_config.json makes of each."""

import re
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from llmhip._base.errors import UserError
from llmhip._formats.adapters import MAX_RANK, Lora, pairs_of
from llmhip._weights.expert_layouts import PARTS
from llmhip._weights.names import Names, Part
from llmhip._weights.peft_blocks import in_wrappers, is_of_experts, module_of
from llmhip._weights.peft_folder import CONFIG, MERGE, at_rank, rank_and_scale
from llmhip._weights.peft_targets import Options, is_target, is_target_parameter

TARGETING = "target_modules, target_parameters, exclude_modules or layers_to_transform"


class Module(NamedTuple):
    """An nn.Linear or a parameter."""

    name: str  # in the model
    keys: tuple[str, str]  # of A and B, with no prefix
    is_targeted: bool
    rank: int
    scale: float
    # What it covers of the adapter of one of the checkpoint's tensors
    experts: slice
    rows: slice
    first_rank: int = 0
    is_router: bool = False

    @property
    def ranks(self) -> slice:
        return slice(self.first_rank, self.first_rank + self.rank)

    @property
    def height(self) -> int:
        return int(self.rows.stop - self.rows.start)

    def is_in(self, keys: Container[str]) -> bool:
        return any(key in keys for key in self.keys)


class Modules:
    """`prefix` starts each one's name."""

    def __init__(self, source: str, options: Options, names: Names, prefix: str) -> None:
        self.names, self._options, self._prefix = names, options, prefix
        config, path = names.config, Path(source, CONFIG)
        adapted = [share for pair in pairs_of(config, 1) for share in names.shares_of(pair.matrix)]
        self.routers = [
            x for each in config.tensors() if each.kind == "routerw" for x in names.shares_of(each)
        ]
        try:
            self._by_key = {x.part.key: self._of_matrix(x.part, x.tensor.layer or 0) for x in adapted}
            self._by_key |= {x.part.key: [self._of_router(x.part, x.tensor.layer or 0)] for x in self.routers}
        except (TypeError, re.error) as error:
            raise UserError(f"{path}: its {TARGETING} cannot be read ({error}). Correct it.") from error
        self.all = [module for modules in self._by_key.values() for module in modules]
        kept = [module for module in self.all if module.is_targeted and not module.is_router]
        usual_rank, self.scale = rank_and_scale(options)
        rank = max((module.ranks.stop for module in kept), default=usual_rank)
        if rank > MAX_RANK:
            raise UserError(
                f"{path}: gives each expert's gate_proj and up_proj ranks that add up to {rank:,}, and "
                f"llmhip takes {MAX_RANK:,} at most. {MERGE}"
            )
        self.settings: Lora = at_rank(options, rank)  # that hold them all
        self.are_alike = all((x.rank, x.scale) == (rank, self.scale) for x in kept)

    def targeted(self, part: Part) -> list[Module]:
        return [module for module in self._by_key[part.key] if module.is_targeted]

    def _module(self, name: str, stored_as: str, is_targeted: bool, experts: slice, rows: slice) -> Module:
        keys, name = (f"{stored_as}.lora_A.weight", f"{stored_as}.lora_B.weight"), self._prefix + name
        return Module(name, keys, is_targeted, *rank_and_scale(self._options, name), experts, rows)

    def _linear(self, name: str, layer: int, expert: int, rows: slice) -> Module:
        is_targeted = is_target(self._options, self._prefix + name, layer)
        return self._module(name, name, is_targeted, slice(expert, expert + 1), rows)

    def _is_target_parameter(self, name: str) -> bool:
        return is_target_parameter(self._options, self._prefix + name)

    def _of_matrix(self, part: Part, layer: int) -> list[Module]:
        rows = slice(0, part.shape[-2])
        if not is_of_experts(part):
            return [self._linear(module_of(part), layer, 0, rows)]
        experts = part.key.rpartition(".")[0]
        wrapped = list(filter(self._is_target_parameter, (f"{experts}.{name}" for name in PARTS)))
        is_targeted, stored_as = part.key in wrapped, in_wrappers(part.key, wrapped)
        fused = self._module(part.key, stored_as, is_targeted, slice(0, part.shape[0]), rows)
        if not self.names.text or self.names.text.family.expert_layout != "per expert":
            return [fused]
        return [
            fused,
            *(x._replace(is_targeted=False) if is_targeted else x for x in self._per_expert(part, layer)),
        ]

    def _per_expert(self, part: Part, layer: int) -> list[Module]:
        """As under Transformers 4. gate_proj and up_proj each have an A, so they take their own ranks."""
        experts, _, name = part.key.rpartition(".")
        height, modules = part.shape[1] // len(PARTS[name]), []
        for expert in range(part.shape[0]):
            first_rank = 0
            for index, matrix in enumerate(PARTS[name]):
                rows = slice(index * height, (index + 1) * height)
                module = self._linear(f"{experts}.{expert}.{matrix}", layer, expert, rows)
                modules.append(module._replace(first_rank=first_rank))
                first_rank += module.rank * module.is_targeted
        return modules

    def _of_router(self, part: Part, layer: int) -> Module:
        """Or of a shared expert's gate. Some are an nn.Linear, and others a parameter."""
        module = self._linear(module_of(part), layer, 0, slice(0, part.shape[0]))
        if self._is_target_parameter(part.key):
            module = self._module(part.key, module_of(part), True, module.experts, module.rows)
        return module._replace(is_router=True)
