"""What a run can learn."""

from typing import Literal

TaskName = Literal["text", "chat", "pair-score", "pair", "dpo", "orpo"]

PAIR_TASKS = ("pair-score", "pair")  # which make an embedder
PREFERENCE_TASKS = ("dpo", "orpo")
# The keys under which a validation reports more than its loss, with their names for the user.
MEASURES = {"spearman": "Spearman correlation", "accuracy": "accuracy"}
