"""Texts, of which every token is learned. A split's size is its number of tokens."""

from collections.abc import Callable
from pathlib import Path

from llmhip._formats.shards import read_shard
from llmhip._prepare import Splitter
from llmhip._settings import Settings
from llmhip._tasks.task import (
    BATCH_SIZE,
    LEAST_STEPS_PER_EPOCH,
    SEQ_LEN,
    Start,
    Task,
    power_of_two_within,
)

_SHORTEST_SEQUENCE = 64  # below this, small data gets fewer sequences rather than shorter ones


class Text(Task[int]):
    name = "text"
    splitter = Splitter
    limits_validation = True

    def most_held(self, settings: Settings, start: Start) -> Callable[[int], int]:
        """A limit settles the batch."""

        def limit(total: int) -> int:
            if (batches := int(settings.get("val_batches", -1))) < 0:
                return total
            settings.update(_batch(settings, start.context, total * 9 // 10) | settings)
            return batches * self.batch_tokens(settings)

        return limit

    def size(self, shards: list[Path]) -> int:
        return sum(len(read_shard(shard)) for shard in shards)

    def batch(self, given: Settings, start: Start, train: int, val: int) -> Settings:
        return self._accumulated(given, _batch(given, start.context, train), train)

    def steps_per_epoch(self, settings: Settings, size: int) -> int:
        return self._steps_for(settings, size - 1)

    def steps_worth(self, settings: Settings, val: int) -> int:
        return self._steps_within(settings, val)


def _batch(given: Settings, context: int, train_tokens: int) -> Settings:
    """The usual batch, or one that leaves an epoch enough steps."""
    room = train_tokens // LEAST_STEPS_PER_EPOCH // given.get("gpus", 1)
    longest = min(context, SEQ_LEN)
    length = given.get("seq_len", min(longest, _SHORTEST_SEQUENCE))
    size = min(power_of_two_within(room // length), BATCH_SIZE)
    each = max(room // given.get("batch_size", size), min(room, _SHORTEST_SEQUENCE))
    length = min(power_of_two_within(each), longest)
    return {"batch_size": size, "seq_len": length}
