"""`llmhip prepare`: texts, chats or pairs to shards."""

import filecmp
import os
from collections.abc import Sequence
from pathlib import Path

from llmhip._base.errors import UserError
from llmhip._base.files import refuse_to_replace, staging
from llmhip._base.own_files import OwnFiles
from llmhip._formats.tokenizer import DATA_TOKENIZER, write_tokenizer
from llmhip._models.runs import checkpoint_steps
from llmhip._prepare import Settings, Summary, earlier_shards, sides_of
from llmhip._tasks import splitter_for, task_to_read
from llmhip._tokenizers.hf_tokenizer import named_tokenizer, without_idle_files


def prepare(inputs: Sequence[str], out: Path, settings: Settings, seq_len: int | None = None) -> Summary:
    task = task_to_read(settings)
    if seq_len and not task.cuts_texts:
        raise UserError(
            "--seq-len cuts the texts of pairs. Give --task pair-score, pair, dpo or orpo, or leave it out.",
            2,
        )
    sides, own = sides_of(inputs, settings), OwnFiles(out, "prepare")
    earlier_shards(own, out)  # a refusal is better before an hour of tokenizing
    tokenizer = without_idle_files(task.take_tokenizer(named_tokenizer(settings.tokenizer)))
    _, splitter = splitter_for(sides, settings, tokenizer, seq_len or 0)
    with staging(out) as scratch:
        write_tokenizer(scratch / DATA_TOKENIZER, splitter.tokenizer)
        refuse_to_replace(out / DATA_TOKENIZER, scratch / DATA_TOKENIZER)  # a model may depend on it
        summary = splitter.write(scratch)
        earlier = earlier_shards(own, out)
        _spare_unfinished_runs(out, earlier, scratch)
        own.add(scratch, instead_of=earlier)
    return summary


def _spare_unfinished_runs(out: Path, earlier: list[Path], scratch: Path) -> None:
    """Until its last step, the trainer keeps a file beside its shards that names its run folder."""
    names = {shard.name for shard in (*earlier, *scratch.glob("*_*.bin"))}
    for mark in sorted(out.glob(".llmhip-run-*")):
        run = Path(os.fsdecode(mark.read_bytes()))
        if earlier and checkpoint_steps(run) and not _are_the_same(names, out, scratch):
            raise UserError(
                f"{out}: the unfinished run {run} needs these shards to resume. "
                f"Finish that run, write somewhere else, or remove {mark}."
            )


def _are_the_same(names: set[str], folder: Path, other: Path) -> bool:
    same, _, _ = filecmp.cmpfiles(folder, other, names, shallow=False)
    return len(same) == len(names)
