"""What `llmhip.train` returns."""

from pathlib import Path
from typing import NamedTuple


class Run(NamedTuple):
    """It stands for its folder wherever a path can."""

    folder: Path
    model: Path  # the one that other commands take for the folder
    step: int  # the last that was done
    val_loss: float | None  # of `model`

    def __fspath__(self) -> str:
        return str(self.folder)
