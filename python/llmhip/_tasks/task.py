"""What every task answers. Unless a task says otherwise, it predicts tokens, in rows of --seq-len."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from llmhip import _prepare
from llmhip._base.errors import UserError
from llmhip._base.tasks import TaskName
from llmhip._formats.tokenizer import Tokenizer
from llmhip._holdout.holding_out import USUAL_VAL_TOKENS
from llmhip._records.pair_columns import PairColumns
from llmhip._settings import Settings
from llmhip._tokenizers.embedders import marked

BATCH_SIZE, SEQ_LEN, LONGEST_RECORD = 4, 1024, 8192
LEAST_STEPS_PER_EPOCH, MOST_STEPS_PER_EPOCH = 8, 20_000
MOST_TOKENS_PER_STEP = 2**19

Reading = _prepare.Settings
Size = TypeVar("Size")  # of a split, in the task's own terms


class Start(NamedTuple):
    """The model that training starts from."""

    parameters: int
    context: int
    pretrained: bool
    longest_text: int = 0  # of one that is an embedder already


class Data(NamedTuple):
    """What a run has prepared."""

    train: list[Path]
    val: list[Path]
    tokenizer: Path
    cut_at: int  # the --seq-len that some record was too long for, or 0


class Task(ABC, Generic[Size]):
    name: TaskName
    splitter: type[_prepare.Splitter]  # which turns its records into shards
    columns: tuple[str, ...] = ()  # the settings that name its columns, which other tasks refuse
    flags: tuple[str, ...] = ()  # that tell the trainer the task, if its shards do not
    usual_batch = BATCH_SIZE
    rate_factor = 1.0  # of the usual learning rate
    cuts_texts = False  # to --seq-len, even in `prepare`
    limits_validation = False  # to what --val-batches would score
    holds_out_chats = False  # whose loss is lowest long before the model has learned what the others say
    # For the end of a run: a purpose and its command, and a name for the export.
    use, export = ("sample", 'sample {path}{device} --prompt "Once upon a time"'), "my-model"

    # ---- From records to shards

    def check_reading(self, reading: Reading) -> None:
        """Refuses what makes no sense for it."""

    def pair_columns(self, reading: Reading) -> PairColumns | None:
        return None

    def take_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        """From the first model, which may have been an embedder."""
        return marked(tokenizer, None)

    def changes_to(self, tokenizer: Tokenizer | None) -> list[str]:
        """For the user: how the trained model's use will differ from the first one's."""
        return []

    def data_tokenizer(self, tokenizer: Tokenizer, reading: Reading, longest: int) -> Tokenizer:
        """The one that its splitter would put beside the shards."""
        return tokenizer

    def longest(self, settings: Settings, start: Start) -> int:
        """The most tokens that a record may put in a row."""
        return int(settings.get("seq_len", min(start.context, LONGEST_RECORD)))

    def most_held(self, settings: Settings, start: Start) -> Callable[[int], int]:
        """From the number of all tokens to the most that validation may get."""
        return int

    def misfit(self, data: Data, seq_len: int) -> str:
        """Why these shards are not what that --seq-len would give, if they are not."""
        return ""

    def example(self, data: Data) -> str:
        """For the user, from the very tokens that the trainer gets."""
        return ""

    # ---- Defaults

    def check(self, settings: Settings, data: Data | None = None) -> None:
        """Refuses what makes no sense for it: before there is data, and again with it."""
        if "beta" in settings and (data or "task" in settings):
            raise UserError(f"--beta is for --task dpo or orpo, not for {self.name}. Leave it out.", 2)

    @abstractmethod
    def size(self, shards: list[Path]) -> Size: ...

    @abstractmethod
    def batch(self, given: Settings, start: Start, train: Size, val: Size) -> Settings:
        """The batch, and how many make a step."""

    @abstractmethod
    def steps_per_epoch(self, settings: Settings, size: Size) -> int: ...

    @abstractmethod
    def steps_worth(self, settings: Settings, val: Size) -> int:
        """Of a large validation split. With so many between, scoring takes a quarter of the time at most."""

    def least_steps(self, per_epoch: int) -> int:
        return per_epoch

    def batch_tokens(self, settings: Settings) -> int:
        return int(settings["batch_size"] * settings["seq_len"] * settings.get("gpus", 1))

    def step_in_words(self, tokens: int, seq_len: int) -> str:
        return f"{tokens:,} tokens"

    # ---- For the tasks that count tokens

    def _steps_for(self, settings: Settings, tokens: int) -> int:
        return max(-(-tokens // self._step_tokens(settings)), 1)

    def _steps_within(self, settings: Settings, val_tokens: int) -> int:
        return val_tokens // self._step_tokens(settings) if val_tokens > USUAL_VAL_TOKENS else 0

    def _step_tokens(self, settings: Settings) -> int:
        return max(int(settings.get("tokens_per_step", -1)), self.batch_tokens(settings))

    def _accumulated(self, given: Settings, batch: Settings, train_tokens: int, least: float = 0) -> Settings:
        """Doubles the step until it has `least` tokens, and an epoch has few enough steps."""
        settings = batch | given
        wanted = min(max(train_tokens / MOST_STEPS_PER_EPOCH, least), MOST_TOKENS_PER_STEP)
        filled = self.batch_tokens(settings) * row_tokens(settings) / settings["seq_len"]
        batches = 2 ** math.ceil(math.log2(max(wanted / filled, 1)))
        return batch | ({"tokens_per_step": batches * self.batch_tokens(settings)} if batches > 1 else {})


def row_tokens(settings: Settings) -> int:
    return int(min(settings.get("pack") or settings["seq_len"], settings["seq_len"]))


def power_of_two_within(limit: int) -> int:
    return 1 << (max(limit, 1).bit_length() - 1)
