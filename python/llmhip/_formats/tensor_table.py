"""What the trainer makes of a descriptor. The table of tensors, and each key's default, stand only in C."""

import json
import subprocess
from functools import lru_cache
from typing import NamedTuple

from llmhip._base.errors import UserError

ALL_LINEAR = "all-linear"  # as targets of LoRA: all that a model has


class Tensor(NamedTuple):
    kind: str
    layer: int | None
    shape: tuple[int, ...]  # matrices are (out, in)
    experts: int = 1  # whose matrices it holds, one under the other

    @property
    def name(self) -> str:
        return self.kind if self.layer is None else f"{self.kind}[{self.layer}]"


class Table(NamedTuple):
    features: dict[str, str]  # the value of every key
    unusual: list[str]  # the keys of the shape, and those that differ from GPT-2's
    padded_vocab: int
    padded_rows: dict[str, int]  # of each tensor, on the device
    tensors: dict[str, Tensor]  # by name, in the order of files; with a rank, only the adapters
    projections: set[str]  # the matrices that a 4-bit base holds in NF4
    # For each `up` adapter: the names of its matrix and its `down`, and the target of each of its blocks
    adapted: dict[str, tuple[str, str, list[str]]]
    adapter_values: int  # less the zeros that they keep


class Impossible(UserError):
    """A descriptor that the trainer refuses."""


@lru_cache(maxsize=64)
def table_of(descriptor: str, rank: int = 0, targets: str = ALL_LINEAR) -> Table:
    from llmhip._build import any_trainer  # here, as it brings all that reads the machine

    command = [str(any_trainer()), "--tensors", "-e", descriptor, *(["--lora", str(rank)] if rank else [])]
    command += ["--lora-targets", targets] if targets != ALL_LINEAR else []
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace"
    )
    said = result.stderr.strip()
    if result.returncode in (1, 2) and said.startswith("error: ") and "--tensors" not in said:
        raise Impossible(said.removeprefix("error: "))
    try:
        answer = json.loads(result.stdout.splitlines()[-1])  # a GPU's runtime may print lines of its own
        entries = answer["tensors"]
        return Table(
            keys_of(answer["features"]),
            list(keys_of(answer["descriptor"])),
            answer["padded_vocab"],
            {each["name"]: each["rows"] for each in entries},
            {
                each["name"]: Tensor(each["series"], each["layer"], tuple(each["shape"]), each["experts"])
                for each in entries
            },
            {each["name"] for each in entries if each["is_projection"]},
            {
                each["name"]: (each["adapts"], each["down"], each["targets"].split(","))
                for each in entries
                if "adapts" in each
            },
            answer["adapter_values"],
        )
    except (ValueError, LookupError, TypeError) as error:
        fault = f"{command[0]}: did not list a model's tensors. Build it again, or unset LLMHIP_TRAINER."
        raise UserError(f"{fault}\n{said}".strip()) from error


def keys_of(descriptor: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in descriptor.split(","))
