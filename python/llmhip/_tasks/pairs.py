"""Pairs of texts, which make an embedder. A split's size is its number of pairs."""

from pathlib import Path

from llmhip._base.errors import UserError
from llmhip._base.tasks import TaskName
from llmhip._formats.pair_shards import read_pair_shard
from llmhip._formats.tokenizer import Tokenizer, read_tokenizer
from llmhip._holdout.pair_groups import USUAL_VAL_PAIRS
from llmhip._prepare.pair_splitting import PairSplitter, for_pairs
from llmhip._records.pair_columns import PairColumns
from llmhip._settings import Settings
from llmhip._tasks.in_pairs import InPairs
from llmhip._tasks.task import LEAST_STEPS_PER_EPOCH, Data, Reading, Start, power_of_two_within
from llmhip._tokenizers.embedders import LONGEST_TEXT, Embedder, embedder_of

_LEAST_BATCH = 8


class Pairs(InPairs):
    """With scores, or else pairs that match."""

    splitter = PairSplitter
    usual_batch = 32
    use, export = ("embed", "embed {path} texts.txt{device}"), "my-embedder"

    def __init__(self, name: TaskName, is_scored: bool) -> None:
        self.name, self.flags, self._is_scored = name, ("--task", name), is_scored
        self.columns = ("first_column", "second_column", "score_column" if is_scored else "negative_column")

    def check_reading(self, reading: Reading) -> None:
        if reading.names_columns:
            raise UserError(
                "--column and --template make plain text, not pairs. Use --first-column and --second-column."
            )
        if reading.first_column is not None and reading.first_column == reading.second_column:
            raise UserError("--first-column and --second-column name the same column. Change one of them.")
        if reading.chat_template:
            raise UserError(
                "--chat-template is only for chats. Leave it out, or leave out --task and --template."
            )

    def pair_columns(self, reading: Reading) -> PairColumns:
        return PairColumns(reading, self._is_scored)

    def take_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer

    def changes_to(self, tokenizer: Tokenizer | None) -> list[str]:
        embedder = embedder_of(tokenizer) or Embedder()
        embedder.require_supported("--init")
        return embedder.changes_in_training()

    def data_tokenizer(self, tokenizer: Tokenizer, reading: Reading, longest: int) -> Tokenizer:
        return for_pairs(tokenizer, reading, longest)

    def longest(self, settings: Settings, start: Start) -> int:
        return int(settings.get("seq_len", min(start.context, start.longest_text or LONGEST_TEXT)))

    def misfit(self, data: Data, seq_len: int) -> str:
        own = (embedder_of(read_tokenizer(data.tokenizer)) or Embedder()).max_length
        return f"its texts were made to fit --seq-len {own}" * (seq_len != own)

    def check(self, settings: Settings, data: Data | None = None) -> None:
        super().check(settings, data)
        self._refuse_what_is_for_text(settings, "date")
        if settings.get("batch_size") != 1:
            return
        # Only the data tells whether a pair has hard negatives of its own.
        if self._is_scored or (data and read_pair_shard(data.train[0]).lengths.shape[1] == 2):
            raise UserError(
                "--batch-size 1: the loss compares a batch's pairs, so it would always be 0. Raise it.", 2
            )

    def size(self, shards: list[Path]) -> int:
        return sum(len(read_pair_shard(shard).lengths) for shard in shards)

    def batch(self, given: Settings, start: Start, train: int, val: int) -> Settings:
        """The loss compares a batch's pairs, so a small one teaches little, however many steps it makes."""
        size = max(power_of_two_within(train // LEAST_STEPS_PER_EPOCH), _LEAST_BATCH)
        return {"batch_size": min(size, self.usual_batch), "seq_len": self.longest(given, start)}

    def steps_worth(self, settings: Settings, val: int) -> int:
        return self.steps_per_epoch(settings, val) if val > USUAL_VAL_PAIRS else 0
