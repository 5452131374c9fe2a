"""The settings that the user left out, from the sizes of the model and the data.

They do not depend on the device, so a command learns the same thing on any machine, but for rounding.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from llmhip._settings import Settings
from llmhip._settings.stages import Stage
from llmhip._tasks.task import Size, Start, Task

GPT2_PARAMETERS, GPT2_LEARNING_RATE = 124e6, 6e-4
LORA_RATE_FACTOR = 10
SET_BY_LORA = ("learning_rate", "weight_decay")  # whose values for all weights would not suit it


def defaults(task: Task[Size], given: Settings, start: Start, train: Size, val: Size) -> Settings:
    """`given` steers the other settings, but is not copied into the answer."""
    chosen = task.batch(given, start, train, val)
    per_epoch = task.steps_per_epoch(chosen | given, train)
    epochs, enough = (3, 1000) if start.pretrained else (20, 2000)
    usual = max(task.least_steps(per_epoch), min(epochs * per_epoch, enough))
    chosen["steps"] = _steps_for(task, given["epochs"], chosen | given, train) if "epochs" in given else usual
    steps: int = (chosen | given)["steps"]
    val_every = _steps_between_validations(steps)
    if "val_batches" not in given:
        val_every = max(val_every, task.steps_worth(chosen | given, val))
    is_lora = bool(given.get("lora"))
    return chosen | {
        "learning_rate": _learning_rate(start, task.rate_factor * (LORA_RATE_FACTOR if is_lora else 1)),
        "warmup": min(steps // 20, 700),
        "final_lr_fraction": 0.1,
        "weight_decay": 0.0 if is_lora else 0.1,
        "val_every": val_every,
        "val_batches": -1 if val else 0,
        "checkpoint_every": steps_between_checkpoints(steps),
        "keep_checkpoints": 2,  # a damaged one needs another to fall back on
        "sample_every": 0,
        "precision": "auto",
    }


def settle_accumulation(task: Task[Size], settings: Settings, chosen: Settings) -> None:
    """`chosen` has the batch, if `settings` leave it open."""
    if "accumulate" in settings:
        settings["tokens_per_step"] = settings.pop("accumulate") * task.batch_tokens(chosen | settings)


def settle_steps(task: Task[Size], settings: Settings, train: Size, past: Sequence[Stage] = ()) -> None:
    """Turns epochs and shares into steps. A run that is made longer does not warm up again."""
    if "epochs" in settings:
        settings["steps"] = _steps_for(task, settings.pop("epochs"), settings, train, past)
    if "warmup_ratio" in settings:
        steps = (past[0].values if past else settings)["steps"]
        settings["warmup"] = math.ceil(Fraction(str(settings.pop("warmup_ratio"))) * steps)
    if "val_epochs" in settings:
        settings["val_every"] = _steps_for(task, settings.pop("val_epochs"), settings, train)


def epoch_counter(
    task: Task[Size], settings: Settings, train: Size, past: Sequence[Stage] = ()
) -> Callable[[int], Fraction]:
    """How many epochs are done at a step after `past`, which may have had batches of other sizes."""
    done, first = Fraction(), 0
    for stage in past:
        done += Fraction(stage.until - first, task.steps_per_epoch(stage.values, train))
        first = stage.until
    per_epoch = task.steps_per_epoch(settings, train)
    return lambda step: done + Fraction(step - first, per_epoch)


def _steps_for(
    task: Task[Size], epochs: float, settings: Settings, train: Size, past: Sequence[Stage] = ()
) -> int:
    epochs_at = epoch_counter(task, settings, train, past)
    per_step = epochs_at(1) - epochs_at(0)
    return max(math.ceil((Fraction(str(epochs)) - epochs_at(0)) / per_step), 1)


def steps_between_checkpoints(steps: int) -> int:
    """At every second validation, and at least twice."""
    return max(min(2 * _steps_between_validations(steps), steps // 2), 1)


def _steps_between_validations(steps: int) -> int:
    return min(max(steps // 10, 5), 250)


def _learning_rate(start: Start, factor: float) -> float:
    """Smaller for a larger model, and a sixth of that for one that has something to lose."""
    rate = min(GPT2_LEARNING_RATE * (GPT2_PARAMETERS / start.parameters) ** 0.4, 3e-3)
    return float(f"{factor * (rate / 6 if start.pretrained else rate):.0e}")
