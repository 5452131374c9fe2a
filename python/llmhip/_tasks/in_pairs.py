"""What the tasks share whose batches are counted in pairs. A split's size is its number of pairs."""

from llmhip._base.errors import UserError
from llmhip._settings import Settings, flag
from llmhip._tasks.task import Task

_FOR_TEXT = (
    "pack", "hellaswag", "sample_every", "sample_length", "prompt", "prompt_tokens", "temperature", "top_k",
    "top_p",
)  # fmt: skip


class InPairs(Task[int]):
    cuts_texts = True

    def steps_per_epoch(self, settings: Settings, size: int) -> int:
        return -(-size // int(self._step_tokens(settings) // settings["seq_len"]))

    def batch_tokens(self, settings: Settings) -> int:
        """The ranks share a batch."""
        return int(settings["batch_size"] * settings["seq_len"])

    def step_in_words(self, tokens: int, seq_len: int) -> str:
        return f"{tokens // seq_len:,} pairs"

    def _refuse_what_is_for_text(self, settings: Settings, *more: str) -> None:
        for name in filter(settings.get, (*_FOR_TEXT, *more)):
            raise UserError(
                f"{flag(name)} is for texts and chats, not for --task {self.name}. Leave it out.", 2
            )
