"""The models in a run folder."""

import sys
from pathlib import Path

from llmhip._base.errors import UserError
from llmhip._base.terminal import printable
from llmhip._formats.adapters import holds_adapters, read_adapters
from llmhip._formats.model_file import SUFFIXES, has_blown_up, read_model, require_undamaged


def numbered_models(run: Path) -> list[Path]:
    """From the earliest step to the latest."""
    return sorted(path for suffix in SUFFIXES for path in run.glob(f"model_{'[0-9]' * 8}{suffix}"))


def model_named(stem: Path) -> Path:
    """In whichever format it is there."""
    paths = [stem.with_name(stem.name + suffix) for suffix in SUFFIXES]
    return next((path for path in paths if path.exists()), paths[0])


def checkpoint_steps(run: Path) -> list[int]:
    """Of those that are marked as whole."""
    return sorted(int(path.name[-8:]) for path in run.glob(f"DONE_{'[0-9]' * 8}"))


def model_of_run(run: Path) -> Path | None:
    """The best. Without validation, the latest that is whole and had not diverged."""
    best, latest_first = model_named(run / "best"), numbered_models(run)[::-1]
    if best.exists():
        return best
    chosen = next(filter(_is_sound, latest_first), None) if latest_first[1:] else None
    if chosen and chosen != latest_first[0]:
        warning = f"warning: {latest_first[0]}: is damaged or had diverged. Going back to {chosen.name}."
        print(printable(warning), file=sys.stderr)
    return chosen or next(iter(latest_first), None)


def _is_sound(path: Path) -> bool:
    try:
        (read_adapters if holds_adapters(path) else read_model)(path)
        require_undamaged(path)
        return not has_blown_up(path)
    except UserError:
        return False
