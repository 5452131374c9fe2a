"""From pairs of texts to a training and a validation split, as pair shards in a folder."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from llmhip._base.errors import UserError
from llmhip._formats.pair_shards import write_pair_shard
from llmhip._formats.tokenizer import Tokenizer
from llmhip._holdout.groups import Rows
from llmhip._holdout.pair_groups import USUAL_VAL_PAIRS, pair_keys, ways_to_hold_out
from llmhip._holdout.spool import Spool, open_spool
from llmhip._prepare import splitting
from llmhip._prepare.pairs import PairReader, Pairs
from llmhip._prepare.splitting import Inputs, Splitter, Summary
from llmhip._records.settings import Settings
from llmhip._tokenizers.embedders import Embedder, embedder_of, marked
from llmhip._tokenizers.hf_tokenizer import with_files
from llmhip._tokenizers.text_encoder import TextEncoder

_LEAST_VAL_PAIRS = 4  # unless the user asks for fewer


def for_pairs(tokenizer: Tokenizer, settings: Settings, seq_len: int) -> Tokenizer:
    """That of the embedder which the pairs will make. The ids stay as they are."""
    embedder = embedder_of(tokenizer) or Embedder()
    return marked(with_files(tokenizer), embedder.trained(settings.task, seq_len, settings.markers == "text"))


class PairSplitter(Splitter):
    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        self.tokenizer = for_pairs(inputs.tokenizer, inputs.settings, inputs.seq_len)
        self._readers = [PairReader(corpus, inputs.settings) for corpus in inputs.corpora]

    def digest(self) -> str:
        for reader in self._readers:
            for _ in reader.pairs():
                pass
        return self._digest_so_far()

    def write(self, folder: Path, most_held: Callable[[int], int] = int) -> Summary:
        """Validation has no limit but its own."""
        names = self._names
        with open_spool(folder) as spool, open_spool(folder) as val_spool:
            given = self._read_pairs(1, val_spool, self._val_names) if self._has_val else None
            if given and not self._sides.train.sources:
                raise UserError(f"{names}: holds only the validation data. Add data to train on.")
            pairs = self._read_pairs(0, spool, names)
            held = self._also_in(given, pairs) if given else self._held_out(pairs)
            kept = np.delete(np.arange(len(pairs.keys)), held)
            if fault := _unlearnable(pairs, kept):
                raise UserError(f"{names}: {'apart from the validation data, ' * bool(len(held))}{fault}")
            val, held = (given, np.arange(len(given.keys))) if given else (pairs, held)
            tokens = (
                _write_split(folder, "train", pairs, kept),
                _write_split(folder, "val", val, _mixed(val, held)),
            )
        notes = tuple(dict.fromkeys(self._notes))
        return Summary(*tokens, notes, self._digest_so_far(), records=(len(kept), len(held)), record="pair")

    def write_all(self, folder: Path) -> Summary:
        """As the validation split, to be scored."""
        with open_spool(folder) as spool:
            pairs = self._read_pairs(0, spool, self._names)
            tokens = _write_split(folder, "val", pairs, _mixed(pairs, np.arange(len(pairs.keys))))
        return Summary(0, tokens, tuple(self._notes), "", records=(0, len(pairs.keys)), record="pair")

    def _read_pairs(self, side: int, spool: Spool, names: str) -> Pairs:
        pairs = self._readers[side].read(spool, TextEncoder(self.tokenizer, self._seq_len), names)
        self._notes += self._readers[side].notes
        if fault := _unlearnable(pairs, np.arange(len(pairs.keys))):
            raise UserError(f"{names}: {fault}")
        return pairs

    def _held_out(self, pairs: Pairs) -> Rows:
        count, fraction = len(pairs.keys), self._settings.val_fraction
        wanted = min(count // 10, USUAL_VAL_PAIRS) if fraction is None else round(fraction * count)
        if wanted < _LEAST_VAL_PAIRS and not fraction:
            wanted = 0
        held, shared = _best_way(pairs, wanted)
        if not len(held) and fraction != 0:
            self._notes.append("There is no validation: the pairs are too few or too alike to hold any out.")
        if shared:
            self._notes.append(
                f"So many pairs repeat the same texts that validation shares {shared} with training."
            )
        return held

    def _also_in(self, given: Pairs, pairs: Pairs) -> Rows:
        is_given = np.isin(pair_keys(pairs.keys), pair_keys(given.keys))
        if count := int(is_given.sum()):
            self._notes.append(f"Left {count:,} pairs out of training, as validation has them too.")
        if count := int(np.isin(given.keys[:, :2], pairs.keys[~is_given, :2]).any(1).sum()):
            self._notes.append(
                f"{count:,} of {len(given.keys):,} validation pairs share a text with training."
            )
        return np.flatnonzero(is_given)

    def _digest_so_far(self) -> str:
        return hashlib.sha256(b"".join(reader.digest.digest() for reader in self._readers)).hexdigest()


def _best_way(pairs: Pairs, wanted: int) -> tuple[Rows, str]:
    """The way to hold out that shares the least, of those whose loss tells models apart."""
    rows, fallbacks = np.arange(len(pairs.keys)), []
    for held, shared in ways_to_hold_out(pairs.keys, wanted):
        if _unlearnable(pairs, held) or _unlearnable(pairs, np.delete(rows, held)):
            continue
        if _has_enough_negatives(pairs, held):
            return held, shared
        fallbacks.append((held, shared))
    return fallbacks[0] if fallbacks else (rows[:0], "")


def _has_enough_negatives(pairs: Pairs, rows: Rows) -> bool:
    """Not so for all the questions to one or two answers of an FAQ, since equal texts are no negatives."""
    texts = min(len(np.unique(pairs.keys[rows, 0])), len(np.unique(pairs.keys[rows, 1:])))
    return pairs.scores is not None or texts >= min(_LEAST_VAL_PAIRS, len(rows))


def _unlearnable(pairs: Pairs, rows: Rows) -> str:
    """Why the loss of these would tell nothing, if it would."""
    keys, has_negatives = pairs.keys[rows], pairs.keys.shape[1] > 2
    if len(rows) < (1 if has_negatives else 2):
        return "has fewer than 2 pairs, and the loss compares pairs with each other. Give more."
    if pairs.scores is not None:
        scores = pairs.scores[rows]
        if scores.min() == scores.max():
            return (
                f"every score is {scores[0]:g}, and only their order is learned. Add pairs with other "
                "scores, or give --task pair if every pair is a match."
            )
    elif not has_negatives and (is_constant := (keys == keys[0]).all(0)).any():
        which = "first" if is_constant[0] else "second"
        return f"every {which} text has the same tokens. Check --{which}-column and --seq-len."
    return ""


def _mixed(pairs: Pairs, rows: Rows) -> Rows:
    """Validation is batched as it lies, and a file sorted by score would give batches of equal ones."""
    return rows[np.argsort(pair_keys(pairs.keys[rows]), kind="stable")]


def _write_split(folder: Path, split: str, pairs: Pairs, rows: Rows) -> int:
    """Returns the number of tokens."""
    sizes = pairs.lengths.sum(1, np.int64)
    ends, shards = np.cumsum(sizes), (np.cumsum(sizes[rows]) - sizes[rows]) // splitting.SHARD_TOKENS
    for index, shard in enumerate(np.unique(shards)):
        own = rows[shards == shard]
        tokens = (pairs.spool.read(ends[row] - sizes[row], ends[row]).view(np.uint32) for row in own)
        scores = None if pairs.scores is None else pairs.scores[own]
        write_pair_shard(folder / f"{split}_{index:06d}.bin", tokens, pairs.lengths[own], scores)
    return int(sizes[rows].sum())
