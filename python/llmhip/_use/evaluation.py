"""`llmhip eval`: a model's perplexity on a text or on the replies in chats, and its accuracy on HellaSwag.

The work is cut into several runs of the trainer, so that there is progress to show and little padding.
"""

import math
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from llmhip._base.decoding import read_passages
from llmhip._base.errors import UserError
from llmhip._base.records_file import naming_records
from llmhip._base.tasks import MEASURES, TaskName
from llmhip._base.terminal import print_note
from llmhip._build import means_cpu
from llmhip._formats.eval_file import ENDINGS, Example, read_eval_file, write_eval_file
from llmhip._formats.header import Format, format_of
from llmhip._formats.record_shards import read_record_shard
from llmhip._formats.shards import Tokens, read_shard, stream_shard
from llmhip._prepare import Settings, sides_of
from llmhip._prepare.hellaswag import read_hellaswag
from llmhip._readers.inputs import File
from llmhip._readers.sniffing import is_json_of_chats
from llmhip._records.records import MissingColumn
from llmhip._tasks import TASKS, splitter_for, task_to_read
from llmhip._tokenizers.embedders import embedder_of
from llmhip._tokenizers.encoder import Encoder, Markers, as_passages
from llmhip._trainer import Event, as_glob, select
from llmhip._use.embedding import score_pairs
from llmhip._use.inference import Computing, Runner, open_runner
from llmhip._use.progress import with_progress

_RUN_TOKENS = 2**16
_RUN_EXAMPLES = 256
_GPU_FACTOR = 16  # its runs are so much longer, or loading the model for each would take half of the time
_CHAT_ROW = 1024
_USUAL_LENGTH = 4096  # under RoPE, where a context of 131,072 is common and would take hours


def evaluate(
    model: str,
    text: Path | None,
    hellaswag: Path | None,
    *,
    seq_len: int | None = None,
    encoding: str = "utf-8",
    markers: Markers = "token",
    task: TaskName | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """`task` is for pairs, and so are those `settings` that name columns."""
    with open_runner(model, Computing.taken_from(settings), as_embedder=True) as runner:
        embedder = embedder_of(runner.own_tokenizer)
        if embedder and embedder.spells_markers:
            markers = "text"
        reading = Settings(
            task=task or (embedder.task if embedder else None), encoding=encoding, markers=markers, **settings
        )
        task_to_read(reading)
        if embedder or task:
            if hellaswag or not (text and reading.task):
                raise UserError(
                    f"{model}: as an embedder, it has no perplexity and no HellaSwag score. "
                    "Give a file of pairs, with --task pair-score or --task pair."
                )
            return score_pairs(runner, text, reading, seq_len)
        context = runner.config.context
        runner.require_context(seq_len)
        T = seq_len or (min(context, _USUAL_LENGTH) if runner.config.rope else context)
        # Both inputs are read first, so that a fault in the second does not waste the first's work.
        chats = _read_chats(runner, text, encoding, T) if text else []
        tokens = _read_tokens(runner, text, encoding, markers) if text and not chats else None
        examples = _read_examples(runner, hellaswag, T) if hellaswag else None
        scores: dict[str, Any] = {"model": runner.origin, "seq_len": T}
        if tokens is not None:
            scores |= _score_text(runner, tokens, T)
        if chats:
            scores |= _score_chats(runner, chats, T)
        if examples:
            scores["hellaswag"] = _score_examples(runner, examples, T)
    return scores


def as_text(scores: dict[str, Any]) -> str:
    lines = []
    for key in scores.keys() & MEASURES:
        value = "undefined" if scores[key] is None else f"{scores[key]:.4f}"
        lines.append(f"{MEASURES[key]} {value} (loss {scores['loss']:.4f} over {scores['pairs']:,} pairs)")
    if "perplexity" in scores:
        perplexity = scores["perplexity"] or math.inf
        lines.append(
            f"perplexity {perplexity:.3f} (loss {scores['loss']:.4f} over {scores['tokens']:,} tokens)"
        )
    if choices := scores.get("hellaswag"):
        lines.append("HellaSwag {accuracy:.2%} ({correct:,} of {total:,})".format(**choices))
        if choices["shortened"]:
            lines.append(
                f"{choices['shortened']:,} examples lost their start, to fit {scores['seq_len']:,} tokens."
            )
    return "\n".join(lines)


def _run_size(runner: Runner, on_cpu: int) -> int:
    return on_cpu if means_cpu(runner.computing.device) else on_cpu * _GPU_FACTOR


def _result(runner: Runner, kind: str, flags: dict[str, object]) -> Event:
    return select(list(runner.events(flags)), kind)[0]


# ---- Perplexity


def _read_tokens(runner: Runner, path: Path, encoding: str, markers: Markers) -> Tokens:
    """The first token is never predicted, so a text gets its start token, or else end-of-text."""
    if format_of(path):
        tokens = read_shard(path)
    elif (kind := File(path).format) not in (None, "text"):
        raise UserError(
            f"{path}: is {kind}, whose syntax would be scored with its text. "
            "Make a shard of it with `llmhip prepare`, or name it .txt."
        )
    else:
        encoder, passages = (
            Encoder(runner.tokenizer, markers),
            list(as_passages(read_passages(path, encoding))),
        )
        if not kind and passages and is_json_of_chats(passages[0].text):
            raise UserError(f"{path}: holds chats, which cannot be scored from a pipe. Name their file.")
        pieces = [encoder.encode_passages([passage]).tokens for passage in passages]
        unwanted = len(encoder.document_start) - len(encoder.encode_prompt(""))
        tokens = np.concatenate([np.zeros(0, np.uint16), *pieces])[unwanted:]
    if len(tokens) < 2:
        raise UserError(f"{path}: holds no text to predict. Give another file.")
    runner.require_in_vocabulary(int(tokens.max()), path)
    return tokens


def _score_text(runner: Runner, tokens: Tokens, T: int) -> dict[str, Any]:
    """The trainer reads only whole sequences, so the rest of the text is a shorter run of its own."""
    count = len(tokens) - 1
    whole = count - count % T
    cuts = sorted({*range(0, whole, max(_run_size(runner, _RUN_TOKENS) // T, 1) * T), whole, count})
    total, start_token = 0.0, runner.start_token
    for first, end in with_progress(list(pairwise(cuts)), "Perplexity"):
        part = tokens[first : end + 1]
        stream_shard(runner.scratch / "text.bin", [part], one_text=True, start_token=start_token)
        length = min(T, end - first)
        flags = {"-j": "text.bin", "-b": 1, "-t": length, "-m": (end - first) // length}
        total += (end - first) * _result(runner, "val", flags)["loss"]
    return _scores(total, count)


def _scores(total: float, count: int) -> dict[str, Any]:
    loss = total / count
    perplexity = math.exp(loss) if loss < math.log(sys.float_info.max) else None
    return {"tokens": count, "loss": loss, "perplexity": perplexity}


# ---- Chats


def _read_chats(runner: Runner, path: Path, encoding: str, T: int) -> list[Path]:
    """As record shards. None if the file holds something else."""
    if kind := format_of(path):
        return [path.absolute()] if kind == Format.RECORD_SHARD else []
    named = File(path).format
    if named == "text" or not (
        named or (path.is_file() and is_json_of_chats(next(read_passages(path, encoding), "")))
    ):
        return []
    settings = Settings(val_fraction=0, encoding=encoding)
    try:
        found, splitter = splitter_for(sides_of([str(path)], settings), settings, runner.tokenizer, T)
    except MissingColumn:
        return []
    if found is TASKS["dpo"]:  # whose chosen replies are scored
        settings = Settings(val_fraction=0, encoding=encoding, task="chat")
        found, splitter = splitter_for(sides_of([str(path)], settings), settings, runner.tokenizer, T)
    if found is not TASKS["chat"]:
        return []
    for note in splitter.write(runner.scratch).notes:
        print_note(naming_records(note))
    return sorted(runner.scratch.glob("train_*.bin"))


def _score_chats(runner: Runner, shards: list[Path], T: int) -> dict[str, Any]:
    total, count = 0.0, 0
    for path in with_progress(shards, "Replies"):
        shard = read_record_shard(path)
        length = min(T, max(int(shard.lengths.max()) - 1, min(len(shard.tokens), _CHAT_ROW)))
        flags = {"-j": as_glob(path), "-b": 1, "-t": length, "-m": -1}
        total += shard.targets * _result(runner, "val", flags)["loss"]
        count += shard.targets
    return _scores(total, count)


# ---- HellaSwag


def _read_examples(runner: Runner, path: Path, T: int) -> list[Example]:
    examples = read_eval_file(path) if format_of(path) else read_hellaswag(path, runner.tokenizer)
    if format_of(path) and runner.start_token is not None:  # llm.c's scripts write none
        encoder = Encoder(runner.tokenizer)
        examples = [example._replace(context=encoder.opened(example.context)) for example in examples]
    runner.require_in_vocabulary(max(max(ids) for e in examples for ids in (e.context, *e.endings)), path)
    for number, example in enumerate(examples, 1):
        if (longest := max(map(len, example.endings))) >= T:
            raise UserError(
                f"{path}: example {number:,} has an ending of {longest:,} tokens, which fills a sequence of "
                f"{T:,}. Raise --seq-len, or choose a model with a longer context."
            )
    return examples


def _score_examples(runner: Runner, examples: list[Example], T: int) -> dict[str, Any]:
    ordered = sorted(examples, key=lambda example: example.length)
    size = _run_size(runner, _RUN_EXAMPLES)
    parts = [ordered[first : first + size] for first in range(0, len(ordered), size)]
    correct, start_flags = 0, runner.start_token_flags()
    for part in with_progress(parts, "HellaSwag"):
        write_eval_file(runner.scratch / "examples.bin", part)
        flags = {"-h": 1, "--hellaswag": "examples.bin", "-b": ENDINGS, "-t": min(part[-1].length, T)}
        correct += _result(runner, "hellaswag", flags | start_flags)["correct"]
    return {
        "correct": correct,
        "total": len(examples),
        "accuracy": correct / len(examples),
        "shortened": sum(example.length > T for example in examples),
    }
