"""Works out from a log which GPUs there are, what they pose as, and what the program was built for."""

import re

from llmhip._diagnose.doctor.override import verdict
from llmhip._diagnose.doctor.targets import DESCRIBED, INTEGRATED, target_name, target_version
from llmhip._diagnose.explain.scanning import Seen

# By model number, as in ROCm's docs/reference/gpu-arch-specs.rst, with their siblings.
_CARDS = {
    "gfx803": r"[45][5-9]0",
    "gfx900": r"MI25",
    "gfx906": r"MI[56]0|VII",
    "gfx908": r"MI100",
    "gfx90a": r"MI2[15]0",
    "gfx942": r"MI3(00|08|25)",
    "gfx950": r"MI35[05]",
    "gfx1010": r"5[67]00M?",
    "gfx1012": r"5[35]00M?",
    "gfx1030": r"6[89][05]0",
    "gfx1031": r"67[05]0M?|68[05]0M",
    "gfx1032": r"66[05]0M?|6[78]00S",
    "gfx1034": r"6[45]00M?",
    "gfx1035": r"6[68]0M",
    "gfx1100": r"7900M?|W7800",
    "gfx1101": r"7[78]00",
    "gfx1102": r"76[05]0[MS]?|7700S|W7500",
    "gfx1103": r"7[468]0M",
    "gfx1150": r"8[89]0M",
    "gfx1151": r"80[456]0S",
    "gfx1200": r"9060",
    "gfx1201": r"9070|R9700",
}
# Targets that builds often leave out, and a commonly shipped one whose code they can run.
_STAND_INS = {
    **{f"gfx103{step}": "gfx1030" for step in range(1, 7)},
    **{"gfx1011": "gfx1010", "gfx1012": "gfx1010", "gfx90c": "gfx900"},
    **{"gfx1101": "gfx1100", "gfx1103": "gfx1102", "gfx1151": "gfx1100", "gfx1152": "gfx1150"},
}
_ALWAYS_SHIPPED = ("gfx908", "gfx90a", "gfx942", "gfx1030", "gfx1100")  # in pytorch.org's ROCm wheels
_DESKTOP_INTEGRATED = "gfx1036"  # two compute units, in every Ryzen 7000 and 9000: nobody means to use it


def gpu_facts(seen: Seen) -> dict[str, str]:
    named = list(dict.fromkeys(filter(None, map(_card_target, _values(seen, "card", "card")))))
    reported = _values(seen, "reported-target", "target")
    built = [t for text in _values(seen, "built-target", "targets") for t in re.findall(r"gfx\w+", text)]
    posed = _posed(seen, named, reported)
    real = list(dict.fromkeys(named + [target for target in reported if target != posed]))
    if not real and not posed:
        mentioned = _values(seen, "any-target", "target")
        real = mentioned if len(mentioned) == 1 and not built else []

    discrete = [target for target in real if target not in INTEGRATED]
    target = next(iter(discrete + real), "")
    blamed = [s.fields["target"].lower() for s in seen["blamed-target"]]
    strays = [t for t in real if t in INTEGRATED and (discrete or t == _DESKTOP_INTEGRATED)]
    stray = strays[0] if strays and not set(blamed) & set(discrete) else ""
    if blamed and blamed[0] in discrete:
        target = blamed[0]
    mismatched = [t for t in real if posed and verdict(t, posed) in ("unsafe", "risky")]
    listed = _values(seen, "listed-target", "target")
    lacking = target and built and (posed or target) not in built
    return {
        "on_nvidia": "yes" if _is_nvidias(seen) else "",
        "target": target or "gfxNNNN",
        "gpu": f"this GPU ({target})" if target else "this GPU",
        "way_out": _way_out(target, built),
        "real_target": target,
        "false_target": posed if target in mismatched else "",
        "stray_integrated": stray,
        "built_for_others": ", ".join(dict.fromkeys(built)) if lacking else "",
        "dropped_target": target if re.fullmatch(r"gfx[678]..|gfx90[02]", target) else "",
        "rarely_shipped": target
        if target in _STAND_INS.keys() - {"gfx1101", "gfx1151"} and not posed
        else "",
        "always_shipped": target if target in _ALWAYS_SHIPPED and not posed else "",
        "mixed_targets": " and ".join(listed) if len(listed) > 1 and not stray else "",
        "rdna4": target if target.startswith("gfx120") else "",
        "apu": target if target in INTEGRATED else "",
        "rdna3_apu": target if target in INTEGRATED and target.startswith("gfx11") else "",
        "strix_halo": target if target == "gfx1151" else "",
    }


def _is_nvidias(seen: Seen) -> bool:
    """Some ROCm builds say CUDA too, so any sign of AMD outweighs that word."""
    signs = [sign for sign in seen["amd"] + seen["card"] if not any(map(sign.shares_line, seen["amd-probe"]))]
    return not signs and any(seen[clue] for clue in ("nvidia", "cuda-torch", "cuda-words"))


def _values(seen: Seen, clue: str, field: str) -> list[str]:
    return list(dict.fromkeys(sighting.fields[field].lower() for sighting in seen[clue]))


def _card_target(card: str) -> str | None:
    model = re.sub(r"RADEON|PRO|RX|XT|GRE|\s", "", card.upper())
    matching = (
        target
        for spelling in (model, model.removeprefix("W"))
        for target, models in _CARDS.items()
        if re.fullmatch(models, spelling)
    )
    return next(matching, None)


def _posed(seen: Seen, named: list[str], reported: list[str]) -> str:
    """The target of an override: set in the log, or betrayed by a card that reports another's target."""
    if versions := _values(seen, "override", "version"):
        return target_name(*map(int, versions[-1].split(".")))
    if len(named) == len(reported) == 1 and named != reported and reported[0] in _STAND_INS.values():
        return reported[0]
    return ""


def _way_out(target: str, built: list[str]) -> str:
    name = target or "gfxNNNN"
    ours = f" or make AMDGPU_TARGETS={name} (llmhip)" if not target or target in DESCRIBED else ""
    rebuild = (
        f"Install a build that includes {target or 'its target (rocminfo | grep gfx)'}, which for a new card "
        f"means a newer ROCm, or rebuild with -DAMDGPU_TARGETS={name} (CMake), PYTORCH_ROCM_ARCH={name} "
        f"(PyTorch, vLLM){ours}."
    )
    if not target:
        return f"{rebuild}\nRX 6400 to 6750 cards can run gfx1030 code: HSA_OVERRIDE_GFX_VERSION=10.3.0"
    if target not in _STAND_INS:
        return rebuild
    stand_in = _STAND_INS[target]
    override = f"export HSA_OVERRIDE_GFX_VERSION={target_version(stand_in)}"
    advice = f"On Linux, {target} can run {stand_in} code. Where the program runs, set: {override}"
    # A short list may be the one file that is missing, rather than all that were shipped.
    return rebuild if len(set(built)) > 3 and stand_in not in built else f"{advice}\n{rebuild}"
