"""Which GPUs the *_VISIBLE_DEVICES variables leave, and in what order. Follows ROCm's two parsers."""

import re
from collections.abc import Iterator, Mapping
from shlex import quote

from llmhip._diagnose.doctor.machine import Gpu
from llmhip._diagnose.findings import Finding

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"


def apply_visibility(gpus: list[Gpu], environment: Mapping[str, str]) -> tuple[list[Gpu], list[Finding]]:
    """The GPUs in HIP's order. Each filter counts from 0 among those that the one before leaves."""
    findings: list[Finding] = []
    evidence = []
    for name in (ROCR, HIP if HIP in environment else CUDA):
        if name not in environment or not gpus:
            continue
        before = gpus
        gpus, rejected = _filter(name, environment[name], before)
        evidence.append(f"{name}={quote(environment[name])} leaves {_numbered(gpus) or 'nothing'}")
        if not gpus:
            cause = f"{name} hides every GPU."
            if len(evidence) > 1:
                cause += f" It counts from 0 among those that {ROCR} leaves."
            fix = f"unset {HIP} {CUDA}" if name == HIP and CUDA in environment else f"unset {name}"
            findings.append(Finding("gpus-hidden", "error", cause, "\n".join(evidence), fix))
        elif rejected is not None:
            cause = f"{name} is cut off at {rejected!r}, which has a space, is a repeat or is not a GPU."
            meant, _ = _filter(name, environment[name].replace(" ", ""), before)
            fix = f"export {name}={','.join(str(before.index(gpu)) for gpu in meant)}"
            findings.append(Finding("visibility-cut-short", "warning", cause, evidence[-1], fix))
    if gpus and HIP in environment and environment.get(CUDA, environment[HIP]) != environment[HIP]:
        cause = f"HIP ignores {CUDA} when {HIP} is set, and the two differ."
        both = " ".join(f"{name}={quote(environment[name])}" for name in (HIP, CUDA))
        findings.append(Finding("visibility-conflict", "warning", cause, both, f"unset {CUDA}"))
    return gpus, findings


def check_integrated(reachable: list[Gpu], visible: list[Gpu]) -> Iterator[Finding]:
    cards = [gpu for gpu in reachable if gpu.integrated is False]
    if not cards or not any(gpu.integrated for gpu in visible):
        return
    wanted = [gpu for gpu in visible if gpu in cards] or cards
    first = visible[0].integrated
    yield Finding(
        "integrated-gpu-visible",
        "warning" if first else "note",
        "GPU 0, which most programs take, is the integrated GPU and not the card."
        if first
        else "The integrated GPU is visible beside the card, and a program that uses every GPU takes it.",
        f"HIP sees {_numbered(visible)}",
        f"unset {HIP} {CUDA}; export {ROCR}={','.join(str(reachable.index(gpu)) for gpu in wanted)}",
    )


def _filter(name: str, value: str, gpus: list[Gpu]) -> tuple[list[Gpu], str | None]:
    """The GPUs chosen, and any token that ends the list early."""
    chosen: list[Gpu] = []
    for token in value.removesuffix(",").split(","):
        gpu = _rocr_gpu(token, gpus) if name == ROCR else _hip_gpu(token, gpus)
        if gpu is None or (name == ROCR and gpu in chosen):
            return chosen, token
        if gpu not in chosen:
            chosen.append(gpu)
    return chosen, None


def _rocr_gpu(token: str, gpus: list[Gpu]) -> Gpu | None:
    token = token.strip().upper()
    if re.fullmatch(r"GPU-[0-9A-F]+", token):
        matches = [gpu for gpu in gpus if gpu.uuid and gpu.uuid.upper().startswith(token)]
        return matches[0] if len(matches) == 1 else None
    return gpus[int(token)] if re.fullmatch(r"[0-9]{1,9}", token) and int(token) < len(gpus) else None


def _hip_gpu(token: str, gpus: list[Gpu]) -> Gpu | None:
    if token.startswith("GPU-"):
        return next((gpu for gpu in gpus if gpu.uuid and token in gpu.uuid), None)
    return {str(index): gpu for index, gpu in enumerate(gpus)}.get(token)


def _numbered(gpus: list[Gpu]) -> str:
    return ", ".join(f"{index}: {gpu}" for index, gpu in enumerate(gpus))
