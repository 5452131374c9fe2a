"""Settings that are given in terms of others. Each is worked out once those are known, and not kept."""

import math
from collections.abc import Sequence
from fractions import Fraction

from llmhip._train import recipe
from llmhip._train.flags import Settings
from llmhip._train.stages import Stage


def settle_accumulation(settings: Settings, chosen: Settings) -> None:
    """`chosen` has the batch, if `settings` leave it open."""
    if "accumulate" in settings:
        settings["tokens_per_step"] = settings.pop("accumulate") * recipe.batch_tokens(chosen | settings)


def settle_steps(settings: Settings, train: recipe.Size, past: Sequence[Stage] = ()) -> None:
    """A run that is made longer does not warm up again."""
    if "warmup_ratio" in settings:
        steps = (past[0].values if past else settings)["steps"]
        settings["warmup"] = math.ceil(Fraction(str(settings.pop("warmup_ratio"))) * steps)
    if "val_epochs" in settings:
        settings["val_every"] = recipe.steps_for_epochs(
            {**settings, "epochs": settings.pop("val_epochs")}, train
        )
