"""Chats: their replies alone, packed into rows, or with --chat-template the whole of each as a text."""

from pathlib import Path
from statistics import median_low
from textwrap import indent

from llmhip._base.errors import UserError
from llmhip._chat.named_templates import to_train_on
from llmhip._chat.tokenizer import for_chats
from llmhip._formats.record_shards import read_record_shard
from llmhip._formats.tokenizer import Tokenizer, read_tokenizer
from llmhip._prepare.chat_splitting import ChatSplitter
from llmhip._prepare.chats import first_record
from llmhip._prepare.written_chats import WrittenChatSplitter
from llmhip._settings import Settings
from llmhip._tasks.rows import Lengths, count_rows, tight_seq_len, tokens_in
from llmhip._tasks.task import BATCH_SIZE, SEQ_LEN, Data, Reading, Size, Start, Task, row_tokens
from llmhip._tasks.text import Text

_MOST_CHATS_PER_STEP, _STEPS_PER_EPOCH = 16, 32
_ENOUGH_STEPS, _MOST_EPOCHS = 300, 15


class OfChats(Task[Size]):
    holds_out_chats = True
    use, export = ("chat", "chat {path}{device}"), "my-model.gguf"

    def data_tokenizer(self, tokenizer: Tokenizer, reading: Reading, longest: int) -> Tokenizer:
        return for_chats(to_train_on(tokenizer, reading.chat_template, reading.frozen_model)[0]).tokenizer


class WholeChats(OfChats[int], Text):
    splitter = WrittenChatSplitter


class Chat(OfChats[Lengths]):
    name = "chat"
    splitter = ChatSplitter

    def check_reading(self, reading: Reading) -> None:
        if reading.template is not None:
            raise UserError("--template makes plain text, not chats. Leave out --template or --task.")

    def misfit(self, data: Data, seq_len: int) -> str:
        if seq_len < (longest := max(self.size(data.train + data.val))):
            return f"it has a chat that needs --seq-len {longest}"
        return f"its chats were cut or left out to fit --seq-len {data.cut_at}" * (0 < data.cut_at < seq_len)

    def example(self, data: Data) -> str:
        text = first_record(read_record_shard(data.train[0]), read_tokenizer(data.tokenizer).pieces)
        return (
            f"A chat as the model reads it. Only what is between « and » is scored.\n{indent(text, '    ')}"
        )

    def size(self, shards: list[Path]) -> Lengths:
        lengths = Lengths()
        for shard in shards:
            lengths.update((read_record_shard(shard).lengths - 1).tolist())
        return lengths

    def batch(self, given: Settings, start: Start, train: Lengths, val: Lengths) -> Settings:
        """Rows that hold the longest chat and are nearly full, and enough of them for a few chats."""
        chats = min(max(train.total() // _STEPS_PER_EPOCH, 1), _MOST_CHATS_PER_STEP)
        wanted, longest = chats * tokens_in(train) / train.total(), max(train | val)
        room = int(wanted) // given.get("gpus", 1)
        usual = max(min(room // given.get("batch_size", 1), SEQ_LEN), median_low(train.elements()))
        has_outliers = longest > 2 * usual  # rows of that length would make the steps too few
        least = usual if has_outliers else max(longest, usual)
        length = given.get("seq_len") or tight_seq_len(train, least, self.longest(given, start))
        batch = {"batch_size": min(max(round(room / length), 1), BATCH_SIZE), "seq_len": max(length, longest)}
        batch |= {"pack": length} if length < longest else {}
        return self._accumulated(given, batch, tokens_in(train), wanted / 2)

    def steps_per_epoch(self, settings: Settings, size: Lengths) -> int:
        return self._steps_for(settings, count_rows(size, row_tokens(settings)) * settings["seq_len"])

    def steps_worth(self, settings: Settings, val: Lengths) -> int:
        return self._steps_within(settings, tokens_in(val))

    def least_steps(self, per_epoch: int) -> int:
        """A few chats need many epochs."""
        return max(per_epoch, min(_MOST_EPOCHS * per_epoch, _ENOUGH_STEPS))
