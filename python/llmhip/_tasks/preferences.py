"""Prompts with a chosen and a rejected reply, for DPO and ORPO."""

from pathlib import Path
from textwrap import indent

from llmhip._base.errors import UserError
from llmhip._base.tasks import TaskName
from llmhip._formats.record_shards import RecordShard, read_record_shard
from llmhip._formats.tokenizer import Tokenizer, read_tokenizer
from llmhip._prepare.chats import first_record
from llmhip._prepare.preferences import PreferenceSplitter
from llmhip._settings import Settings
from llmhip._tasks.chat import OfChats
from llmhip._tasks.in_pairs import InPairs
from llmhip._tasks.task import LEAST_STEPS_PER_EPOCH, Data, Reading, Start, power_of_two_within


class Preferences(InPairs, OfChats[int]):
    splitter = PreferenceSplitter
    columns = ("prompt_column", "chosen_column", "rejected_column")
    usual_batch = 16
    holds_out_chats = False  # their loss does tell the best model

    def __init__(self, name: TaskName, rate_factor: float) -> None:
        self.name, self.flags, self.rate_factor = name, ("--task", name), rate_factor

    def check_reading(self, reading: Reading) -> None:
        if reading.names_columns:
            raise UserError(
                "--column and --template make plain text, not preferences. Use --prompt-column, "
                "--chosen-column and --rejected-column."
            )

    def data_tokenizer(self, tokenizer: Tokenizer, reading: Reading, longest: int) -> Tokenizer:
        is_plain = reading.chat_template == "none"
        return tokenizer if is_plain else super().data_tokenizer(tokenizer, reading, longest)

    def check(self, settings: Settings, data: Data | None = None) -> None:
        self._refuse_what_is_for_text(settings)

    def misfit(self, data: Data, seq_len: int) -> str:
        longest = max(int(read_record_shard(shard).lengths.max()) for shard in data.train + data.val)
        if seq_len < longest:
            return f"it has a pair that needs --seq-len {longest}"
        return f"its pairs were cut or left out to fit --seq-len {data.cut_at}" * (0 < data.cut_at < seq_len)

    def example(self, data: Data) -> str:
        (tokens, lengths, _), pieces = read_record_shard(data.train[0]), read_tokenizer(data.tokenizer).pieces
        chosen, rejected = (
            indent(first_record(RecordShard(tokens[lengths[:side].sum() :], lengths[side:]), pieces), "    ")
            for side in range(2)
        )
        return (
            "A pair as the model reads it. Only what is between « and » is compared.\n"
            f"  Chosen:\n{chosen}\n  Rejected:\n{rejected}"
        )

    def size(self, shards: list[Path]) -> int:
        return sum(len(read_record_shard(shard).lengths) // 2 for shard in shards)

    def batch(self, given: Settings, start: Start, train: int, val: int) -> Settings:
        size = min(power_of_two_within(train // LEAST_STEPS_PER_EPOCH), self.usual_batch)
        return {"batch_size": size, "seq_len": self.longest(given, start)}

    def steps_worth(self, settings: Settings, val: int) -> int:
        return self.steps_per_epoch(settings, val)
