"""Reasons with what a log says about the job: its memory, size, speed and packages."""

import re

from llmhip._diagnose.explain.phrases import fields, pattern
from llmhip._diagnose.explain.scanning import Seen, Sighting

MIB, GIB = 1 << 20, 1 << 30

# The parts of an out-of-memory message, in the words of PyTorch 2.1 on, of older PyTorch, and of others.
_AMOUNTS = {
    "request": (
        "Tried to allocate {size}",
        "allocating {size}",
        "Cannot allocate {size}",
        "Requested : {size}",
    ),
    "total": (
        "total capacity of {size}",
        "total capacty of {size}",
        "{size} total capacity",
        "Device limit : {size}",
    ),
    "free": ("of which {size} is free", "; {size} free"),
    "used": ("{size} is allocated by PyTorch", "{size} already allocated"),
    "idle": ("{size} is reserved by PyTorch but unallocated",),
    "reserved": ("{size} reserved in total",),
}
# The ROCm release whose library has this number after .so.
_RELEASES = {
    **{f"libamdhip64.so.{release}": release for release in (4, 5, 6, 7)},
    **{"libhipblas.so.2": 6, "libhipblas.so.3": 7, "librocblas.so.4": 6, "librocblas.so.5": 7},
}


def memory_facts(seen: Seen) -> dict[str, str]:
    messages = [_amounts(sighting.onwards) for sighting in seen["out-of-memory"]]
    amounts = max(messages, key=len) if messages else {}
    request, total, free, used, idle = (
        amounts.get(n, 0) for n in ("request", "total", "free", "used", "idle")
    )
    if "reserved" in amounts:
        idle = max(0, amounts["reserved"] - used)
    elsewhere = max(0, total - free - used - idle) if {"total", "free", "used"} <= amounts.keys() else 0

    parts = {
        "{} was asked for": request,
        "the GPU has {}": total,
        "{} is free": free,
        "tensors hold {}": used,
        "{} is reserved but unused": idle,
        "{} is held outside PyTorch": elsewhere,
    }
    told = [words.format(_size(amount)) for words, amount in parts.items() if amount]
    # A tenth of the card idle, or a quarter taken, is more than an allocator or a desktop ordinarily costs.
    fragmented = idle + free >= request and idle > total / 10 > 0
    return {
        "accounts": f"By the log, {', '.join(told)}." if told else "",
        "oversized": _size(request) if request > total > 0 else "",
        "large_request": _size(request) if request > max(GIB, total / 8) else "",
        "refused": _size(free) if free > 2 * request + GIB and request else "",
        "fragmented": _size(idle) if fragmented and idle >= elsewhere else "",
        "unfragmented": "It is not fragmentation." if used and not fragmented else "",
        "held_elsewhere": _size(elsewhere) if elsewhere > total / 4 and elsewhere + free > request else "",
        "small_gpu": _size(total) if 0 < total < 3 * GIB else "",
        "capped": _size(total) if 15 * GIB < total < 16 * GIB else "",
    }


def workload_facts(seen: Seen) -> dict[str, str]:
    batch, length, hours = (_number(seen[name]) for name in ("batch-size", "sequence-length", "hours-left"))
    activations = (
        f"Activations grow with the batch, here up to {batch} x {length} = {batch * length:,} tokens."
    )
    context = _number(seen["context-length"])
    missing = "".join(sighting.quote for sighting in seen["versioned-library"])
    releases = [f"{name} belongs to ROCm {n}." for name, n in _RELEASES.items() if f"{name}:" in missing]
    return {
        "library_release": " ".join(releases),
        "activations": activations if batch and length else "",
        "context": f"The context is {context:,} tokens." if context else "",
        "duration": f"At this rate it needs about {hours / 24:.0f} days." if hours >= 48 else "",
    }


def _number(sightings: list[Sighting]) -> int:
    return int(sightings[-1].fields["number"]) if sightings else 0


def _amounts(message: bytes) -> dict[str, float]:
    amounts = {}
    for name, phrases in _AMOUNTS.items():
        if matches := [match for phrase in phrases if (match := pattern(phrase).search(message))]:
            amounts[name] = _bytes(fields(min(matches, key=lambda match: match.start()))["size"])
    return amounts


def _bytes(size: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*)\s*([bkmgt])[a-z]+", size.lower())
    return float(match[1]) * (1 << 10 * "bkmgt".index(match[2])) if match else 0


def _size(amount: float) -> str:
    return f"{amount / GIB:.1f} GiB" if amount >= GIB else f"{max(1, amount / MIB):.0f} MiB"
