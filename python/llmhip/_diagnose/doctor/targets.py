"""Facts about GPU targets: which code runs on which chip."""

from collections.abc import Collection

# sysfs has no flag for it. A test holds this list to the trainer's.
INTEGRATED = {
    *("gfx902", "gfx909", "gfx90c", "gfx1013", "gfx1033", "gfx1035", "gfx1036"),
    *("gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"),
}
GENERIC = {
    "gfx9-generic": {"gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c"},
    "gfx9-4-generic": {"gfx942", "gfx950"},
    "gfx10-1-generic": {f"gfx101{step}" for step in range(4)},
    "gfx10-3-generic": {f"gfx103{step}" for step in range(7)},
    "gfx11-generic": {f"gfx11{minor}{step}" for minor in (0, 5) for step in range(4)},
    "gfx12-generic": {"gfx1200", "gfx1201"},
}
SPIRV = "amdgcnspirv"  # compiled at load time, by runtimes that can


def target_name(major: int, minor: int, step: int) -> str:
    return f"gfx{major}{minor:x}{step:x}"


def target_version(target: str) -> str:
    """As HSA_OVERRIDE_GFX_VERSION spells it: gfx90a is 9.0.10."""
    return f"{target[3:-2]}.{int(target[-2], 16)}.{int(target[-1], 16)}"


def is_for(built: str, target: str) -> bool:
    processor = built.partition(":")[0]
    return processor == target or target in GENERIC.get(processor, ())


def has_code(built: Collection[str], target: str) -> bool | None:
    """None if it depends on the runtime, or on the GPU's xnack and sramecc settings."""
    demands = {each.partition(":")[2] for each in built if is_for(each, target)}
    if "" in demands or {"xnack+", "xnack-"} <= demands or {"sramecc+", "sramecc-"} <= demands:
        return True
    return None if demands or SPIRV in built else False
