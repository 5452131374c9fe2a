"""Keeps the trainer's events in the run folder, and as TensorBoard's scalars."""

import importlib.util
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from llmhip._base.errors import UserError
from llmhip._base.tasks import MEASURES
from llmhip._train.folder import RunFolder
from llmhip._trainer import Event

SCALARS = {
    "step": {
        "loss": "train/loss",
        "lr": "train/learning_rate",
        "norm": "train/gradient_norm",
        "tokens_per_second": "train/tokens_per_second",
    },
    "val": {key: f"val/{key}" for key in ("loss", *MEASURES)},
}


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboardX") is None:
        raise UserError("--tensorboard needs one more package: pip install tensorboardX")


@contextmanager
def logging_to(run: RunFolder, tensorboard: bool) -> Iterator[Callable[[Event], None]]:
    """Nothing is written until the trainer has started."""
    with ExitStack() as stack:
        events = writer = None
        waiting: list[Event] = []

        def log(event: Event) -> None:
            nonlocal events, writer
            waiting.append(event)
            if event["event"] == "start":
                events = stack.enter_context(run.events.open("a", buffering=1, encoding="utf-8"))
            while events and waiting:
                print(json.dumps(waiting.pop(0)), file=events)
            if tensorboard and event["event"] == "start":
                from tensorboardX import SummaryWriter

                lost_steps = event["first_step"] + 1  # those after the checkpoint are about to be done again
                writer = stack.enter_context(
                    SummaryWriter(str(run.tensorboard.absolute()), purge_step=lost_steps, flush_secs=10)
                )
            if writer:
                for key, tag in SCALARS.get(event["event"], {}).items():
                    if event.get(key) is not None:  # a skipped step has no norm, and a text no accuracy
                        writer.add_scalar(tag, event[key], event["step"])

        yield log
