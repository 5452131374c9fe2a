"""--lora-targets: between a model's own names for its matrices, as PEFT takes them, and the trainer's."""

from collections.abc import Iterator
from string import digits

from llmhip._base.errors import UserError
from llmhip._formats.adapters import is_among, pairs_of
from llmhip._formats.model import Config
from llmhip._formats.tensor_table import ALL_LINEAR, table_of
from llmhip._weights.names import Names
from llmhip._weights.peft_blocks import blocks_of, is_of_experts, module_of

_HALVES = {"gate_proj", "up_proj"}  # of each expert's gate_up_proj, under Transformers 4
_TOO_SHORT = "dense"  # PEFT would also look for an adapter of BERT's pooler


class Targets:
    def __init__(self, names: Names) -> None:
        blocks = [block for pair in pairs_of(names.config, 1) for block in blocks_of(names, pair, 1)]
        self._target_of = {f"{names.body}.{module_of(block.part)}": block.target for block in blocks}
        self._experts = {f"{names.body}.{x.part.key}" for x in blocks if is_of_experts(x.part)}
        # As in PEFT, a name stands for the modules that end in it, and for experts only if no other does.
        linear, experts = _by_ending(self._target_of.keys() - self._experts), _by_ending(self._experts)
        self._named = experts | linear

    @classmethod
    def of_new_model(cls, descriptor: str) -> "Targets":
        table = table_of(descriptor)
        whole = ",".join(f"{key}={table.features[key]}" for key in table.unusual)
        return cls(Names(Config.from_descriptor(whole)))

    def for_trainer(self, given: str) -> str:
        """Both have commas between the names."""
        if given == ALL_LINEAR:
            return given
        asked = set(given.split(","))
        if self._experts and asked >= _HALVES and not _HALVES & self._named.keys():
            # PEFT doubles the rank here, as the halves share their A. We keep the rank that was asked for.
            asked = asked - _HALVES | {"experts.gate_up_proj"}
        if unknown := sorted(asked - self._named.keys()):
            raise UserError(
                f"--lora-targets: llmhip cannot adapt {' or '.join(map(repr, unknown))} in this model. "
                f"Choose from {self._choices()}.",
                2,
            )
        modules = {module for name in asked for module in self._named[name]}
        chosen = {self._target_of[module] for module in modules}
        if missed := [x for x, target in self._target_of.items() if target in chosen and x not in modules]:
            raise UserError(
                f"--lora-targets: leaves out {missed[0]}, but all layers get the same adapters. "
                f"Choose from {self._choices()}.",
                2,
            )
        return ALL_LINEAR if len(modules) == len(self._target_of) else ",".join(sorted(chosen))

    def for_user(self, targets: str) -> str:
        """The way back."""
        return targets if targets == ALL_LINEAR else ",".join(sorted(self._shortest(self._modules(targets))))

    def for_peft(self, targets: str) -> list[str]:
        """As target_modules, which does not hold experts."""
        return sorted(self._shortest(self._modules(targets) - self._experts))

    def _modules(self, targets: str) -> set[str]:
        return {x for x, target in self._target_of.items() if is_among(target, targets)}

    def _shortest(self, modules: set[str]) -> set[str]:
        """Names that stand for just these. Those of experts say so."""

        def name_of(module: str) -> str:
            endings = list(_endings(module))[module in self._experts or module.endswith(_TOO_SHORT) :]
            return next(name for name in endings if module in self._named[name] <= modules)

        return set(map(name_of, modules))

    def _choices(self) -> str:
        """Without layers' numbers, which alone tell BERT's output.dense from attention.output.dense."""
        names = (self.for_user(target) for target in dict.fromkeys(self._target_of.values()))
        each = (name.split(",")[0].lstrip(digits + ".") for name in names)
        return f"{', '.join(each)}, or give {ALL_LINEAR}"


def _endings(module: str) -> Iterator[str]:
    """The shortest first."""
    words = module.split(".")
    return (".".join(words[first:]) for first in reversed(range(len(words))))


def _by_ending(modules: set[str]) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for module in modules:
        for name in _endings(module):
            found.setdefault(name, set()).add(module)
    return found
