"""What a run can learn."""

from typing import Literal

TaskName = Literal["text", "chat", "pair-score", "pair", "dpo", "orpo"]

PAIR_TASKS = ("pair-score", "pair")  # which make an embedder
PREFERENCE_TASKS = ("dpo", "orpo")
# The keys under which a validation reports more than its loss, with their names for the user.
MEASURES = {"spearman": "Spearman correlation", "accuracy": "accuracy"}


def is_void_at_start(task: str | None, measure: str) -> bool:
    """DPO's first accuracy is 0 only because every pair ties with the reference, which is the same model."""
    return (task, measure) == ("dpo", "accuracy")
