"""Whether a run's checkpoints will fit on its disk, which is better known now than hours into training."""

import math
import shutil

from llmhip._settings import Settings
from llmhip._train.folder import RunFolder
from llmhip._trainer import Event

# For each trained parameter. A checkpoint is a model, its master copy and Adam's two moments.
_MODEL_BYTES, _CHECKPOINT_BYTES = 4, 16
_GIB = 2**30


def _most_checkpoints(steps: int, settings: Settings) -> int:
    count = math.ceil(steps / (settings.get("checkpoint_every") or math.inf)) or 1
    if not (latest := settings.get("keep_checkpoints")):
        return count
    for_good = steps // every if (every := settings.get("keep_every")) else 0
    return min(count, int(latest + for_good) + 1)  # the oldest goes only once the newest is whole


def room_for(run: RunFolder) -> int:
    """What is free, and what its checkpoints take already. Ask before the trainer starts to change those."""
    saved = (file for name in ("best.*", "model_*", "state_*") for file in run.path.glob(name))
    return shutil.disk_usage(run.path).free + sum(file.lstat().st_size for file in saved)


def shortage(run: RunFolder, room: int, start: Event, settings: Settings) -> str | None:
    each = _CHECKPOINT_BYTES * start["trained_parameters"]
    best = _MODEL_BYTES * start["trained_parameters"] if settings.get("val_batches") else 0
    needed = _most_checkpoints(start["steps"], settings) * each + best
    if needed <= room:
        return None
    return (
        f"warning: {run.path}: checkpoints of {each / _GIB:.1f} GiB each will take {needed / _GIB:.1f} GiB "
        f"in all, but the disk has room for {room / _GIB:.1f}, and training stops when it is full. Free some "
        "space, or choose another -o, a lower --keep-checkpoints or --lora."
    )
