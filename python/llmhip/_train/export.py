"""--export: a run folder that Transformers, PEFT or sentence-transformers loads as it is."""

import os
from pathlib import Path

from llmhip._base.errors import UserError
from llmhip._base.files import staging
from llmhip._base.own_files import OwnFiles
from llmhip._models.card import CARD
from llmhip._models.conversion import convert
from llmhip._train.folder import RunFolder

_MAIN_FILES = ("config.json", "model.safetensors", "adapter_config.json", "adapter_model.safetensors")


def require_room(run: Path) -> None:
    """Better now than after the training."""
    own = OwnFiles(run, "export")
    for path in (run / name for name in _MAIN_FILES):
        if os.path.lexists(path) and path not in own:
            raise UserError(
                f"{path}: --export would replace it, but llmhip did not write it, or it has changed since. "
                "Move that model, or choose another folder with -o."
            )


def export(run: RunFolder, model: Path, adapter: bool) -> str:
    """In place of the last export. Returns a summary for the user."""
    own = OwnFiles(run, "export")
    with staging(run.path) as scratch:
        summary = convert(str(model), scratch, adapter=adapter)
        if os.path.lexists(card := run.path / CARD) and card not in own:  # the user's own, or one they edited
            (scratch / CARD).unlink()
        for folder in [path for path in scratch.iterdir() if path.is_dir()]:
            with staging(run.path / folder.name) as inner:
                folder.replace(inner)
                own.add(inner)
        own.add(scratch, instead_of=own.inside(run.path))
    return summary.replace(str(scratch), str(run.path))
