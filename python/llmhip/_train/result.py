"""What `llmhip.train` returns."""

from pathlib import Path
from typing import NamedTuple


class Run(NamedTuple):
    folder: Path
    model: Path  # the best, or with no validation the last
    step: int  # the last that was done
    val_loss: float | None  # of `model`
