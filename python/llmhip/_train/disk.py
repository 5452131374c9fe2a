"""Whether a run's checkpoints will fit on its disk, which is better known now than hours into training."""

import math
import shutil

from llmhip._settings import Settings
from llmhip._train.folder import RunFolder
from llmhip._trainer import Event

_CHECKPOINT_BYTES = 16  # for each trained parameter: the model, its master copy and Adam's two moments
_GIB = 2**30


def shortage(run: RunFolder, start: Event, settings: Settings) -> str | None:
    each = _CHECKPOINT_BYTES * start["trained_parameters"]
    count = math.ceil(start["steps"] / (settings.get("checkpoint_every") or math.inf)) or 1
    if kept := settings.get("keep_checkpoints"):
        count = min(count, kept + 1)  # the oldest goes only once the newest is whole
    saved = sum(file.stat().st_size for name in ("model_*", "state_*") for file in run.path.glob(name))
    needed, free = count * each - saved, shutil.disk_usage(run.path).free
    if needed <= free:
        return None
    return (
        f"warning: {run.path}: checkpoints of {each / _GIB:.1f} GiB each will take {needed / _GIB:.1f} GiB "
        f"more, but the disk has {free / _GIB:.1f} GiB free, and training stops when it is full. Free some "
        "space, or choose another -o, a lower --keep-checkpoints or --lora."
    )
