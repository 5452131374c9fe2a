"""Whether HSA_OVERRIDE_GFX_VERSION is safe. The verdicts follow from the targets' features in LLVM."""

import os
import re
from collections.abc import Iterator
from shlex import quote

from llmhip._diagnose.doctor.machine import Gpu, Machine
from llmhip._diagnose.doctor.targets import target_name
from llmhip._diagnose.findings import Finding, Severity

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
# Patterns for "real posed"; the first match counts. The safe ones are those of the trainer's may_pose_as().
VERDICTS = {
    r"(\w+) \1": "redundant",
    r"gfx101. gfx1010|gfx103. gfx103.|gfx120. gfx120.": "safe",
    r"gfx1101 gfx1100|gfx1103 gfx1102|gfx1151 gfx1100|gfx1152 gfx1150": "safe",
    r"gfx11(02|03|50|52) gfx11(00|01|51)": "risky",
    r"gfx101. gfx103.|gfx9(06|08|0a|42) gfx9(06|08|0a|42)": "unsafe",
    r"gfx(\d+).. gfx\1..": "unknown",
    r".*": "unsafe",  # another generation
}
MEANINGS: dict[str, tuple[Severity, str]] = {
    "redundant": ("note", "That is its real target, so the variable does nothing."),
    "safe": ("note", "That is safe: the card has all that such code needs. llmhip does not need it."),
    "risky": ("warning", "That is risky: such code assumes 50% more vector registers than the card has."),
    "unknown": ("warning", "Could not tell whether that is safe."),
    "unsafe": ("error", "That is unsafe: the instructions differ, so it can hang or give wrong numbers."),
}


def verdict(real: str | None, posed: str) -> str:
    if real is None:
        return "unknown"
    return next(name for pair, name in VERDICTS.items() if re.fullmatch(pair, f"{real} {posed}"))


def variable_for(gpu: Gpu) -> str:
    own = f"{OVERRIDE}_{gpu.node}"
    return own if own in os.environ else OVERRIDE


def effective_target(gpu: Gpu) -> str | None:
    """The target whose code the runtime loads."""
    return _posed_target(variable_for(gpu)) or gpu.target


def check_overrides(machine: Machine, visible: list[Gpu], training: list[Gpu]) -> Iterator[Finding]:
    in_force = {OVERRIDE} if machine.wsl2 else set(map(variable_for, machine.gpus))
    for name in sorted(in_force & os.environ.keys()):
        if not _posed_target(name):
            cause = f"{name} must be three numbers, like 10.3.0. With anything else the runtime finds no GPU."
            yield Finding("override-malformed", "error", cause, _setting(name), f"unset {name}")

    # Like cards get one finding.
    for name, real, matters in dict.fromkeys((variable_for(g), g.target, g in training) for g in visible):
        if posed := _posed_target(name):
            outcome = verdict(real, posed)
            severity, meaning = MEANINGS[outcome]
            yield Finding(
                f"override-{outcome}",
                "warning" if severity == "error" and not matters else severity,
                f"{name} makes the {'' if matters else 'integrated '}{real or 'GPU'} pose as {posed}. "
                + meaning,
                f"{_setting(name)}, and the driver reports {real or 'no target'}",
                f"unset {name}",
            )


def _posed_target(name: str) -> str | None:
    match = re.fullmatch(r"\s*([0-9]{1,3})\.([0-9]{1,3})\.([0-9]{1,3})", os.environ.get(name, ""))
    return target_name(*map(int, match.groups())) if match else None


def _setting(name: str) -> str:
    return f"{name}={quote(os.environ[name])}"
