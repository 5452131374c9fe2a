"""`llmhip embed`: a vector for each text, pooled from the last layer's outputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmhip._base.decoding import has_surrogate
from llmhip._base.errors import UserError
from llmhip._base.tasks import MEASURES
from llmhip._base.terminal import print_note
from llmhip._formats.header import format_of
from llmhip._formats.pair_shards import read_pair_shard
from llmhip._prepare import Settings, sides_of
from llmhip._prepare.pair_splitting import PairSplitter
from llmhip._prepare.splitting import Inputs
from llmhip._readers.corpus import Corpus
from llmhip._records.tasks import TaskChoice
from llmhip._tasks import task_of
from llmhip._tokenizers.embedders import Embedder, embedder_of
from llmhip._tokenizers.text_encoder import Ids, TextEncoder
from llmhip._trainer import Dialogue, as_glob, select
from llmhip._use.inference import Computing, Runner, open_runner

_BATCH = 64


def embed(
    model: str,
    texts: Iterable[tuple[str, str]],
    note: Callable[[str], None],
    *,
    seq_len: int | None = None,
    normalize: bool = False,
    prompt_name: str | None = None,
    **computing: Any,
) -> Iterator[NDArray[np.float32]]:
    """Yields a matrix for each few of `texts`, and at least one. Each text follows its place."""
    texts = iter(texts)
    batch = list(islice(texts, _BATCH))  # a fault in the input is better found before the model is read
    with open_runner(model, Computing(**computing), as_embedder=True, note=note) as runner:
        embedder = _usable_embedder(runner, seq_len)
        if not embedder_of(runner.tokenizer):
            note(f"{model} was not trained as an embedder, so its vectors may be of little use.")
        prompt = embedder.prompt(prompt_name)
        if embedder.used_prompts and not prompt and prompt_name is None:
            note(
                "The texts get no prompt. To put one of the model's before each, "
                f"give --prompt-name with {', '.join(embedder.used_prompts)}."
            )
        encoder, blanks = TextEncoder(runner.tokenizer, embedder.max_length), 0
        if not batch:
            yield np.zeros((0, runner.config.channels), np.float32)
            return
        command = runner.command({"-b": _BATCH, **_flags_of(embedder)}, "--embed")
        with runner.naming_the_origin(), closing(Dialogue(command, runner.scratch)) as trainer:
            while batch:
                places = [place for place, _ in batch]
                encoded = encoder.encode([prompt + text for _, text in batch], places)
                blanks += sum(not len(ids) for ids in encoded)
                vectors = _vectors(runner, trainer, encoded, places)
                if normalize or embedder.normalizes:
                    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
                yield vectors
                batch = list(islice(texts, _BATCH))
    for text in encoder.notes() + [f"Empty texts got a vector of zeros: {blanks:,}."] * bool(blanks):
        note(text)


def as_json_lines(vectors: NDArray[np.float32]) -> str:
    """Nine digits hold any float32, and are far quicker to print than the fewest that would."""
    line = f"[{', '.join(['%.9g'] * vectors.shape[1])}]\n"
    return line * len(vectors) % tuple(vectors.ravel().tolist())


def embed_texts(
    model: str, texts: Iterable[object], note: Callable[[str], None] | None, **settings: Any
) -> NDArray[np.float32]:
    def placed() -> Iterator[tuple[str, str]]:
        for index, text in enumerate(texts):
            if not isinstance(text, str) or has_surrogate(text):
                raise UserError(f"texts[{index}] is {text!r:.40}, which is not text. Give whole strings.")
            yield f"texts[{index}]", text

    return np.concatenate(list(embed(model, placed(), note or print_note, **settings)))


def score_pairs(runner: Runner, path: Path, reading: Settings, seq_len: int | None) -> dict[str, Any]:
    """For `llmhip eval`, as validation scores them."""
    embedder = _usable_embedder(runner, seq_len)
    embedder.require_cosine()
    longest, task = embedder.max_length, task_of(vars(reading))
    if format_of(path):
        shards, count = as_glob(path.absolute()), len(read_pair_shard(path).lengths)
    else:
        sides = sides_of([str(path)], reading)
        corpus = Corpus(sides.train, reading, TaskChoice(reading, pairs=task.pair_columns(reading)))
        summary = PairSplitter(Inputs(sides, reading, runner.tokenizer, [corpus], longest)).write_all(
            runner.scratch
        )
        shards, count = "val_*.bin", summary.records[1]
        print_note("\n".join(summary.notes))
    flags = {"--task": task.name, "-j": shards, "-m": -1, "-b": task.usual_batch, **_flags_of(embedder)}
    event = select(list(runner.events(flags)), "val")[0]
    scores = {key: event[key] for key in ("loss", *MEASURES) if key in event}
    return {"model": runner.origin, "seq_len": longest, "pairs": count, **scores}


def _usable_embedder(runner: Runner, seq_len: int | None) -> Embedder:
    """With the length that texts are cut to. A language model passes for one."""
    embedder = embedder_of(runner.tokenizer) or Embedder()
    embedder.require_supported(runner.origin)
    runner.require_context(seq_len)
    own = embedder.longest(runner.config.context)
    return embedder._replace(
        max_length=seq_len or (min(own, runner.config.context) if runner.config.is_held_to_context else own)
    )


def _flags_of(embedder: Embedder) -> dict[str, object]:
    return {"-t": embedder.max_length, "--pooling": embedder.pooling}


def _vectors(
    runner: Runner, trainer: Dialogue, texts: Sequence[Ids], places: Sequence[str]
) -> NDArray[np.float32]:
    vectors = np.zeros((len(texts), runner.config.channels), np.float32)
    rows = [row for row, ids in enumerate(texts) if len(ids)]
    for row in rows:
        runner.require_in_vocabulary(int(texts[row].max()), places[row])
    trainer.send("".join(",".join(map(str, texts[row].tolist())) + "\n" for row in rows))
    answers = (event["values"] for event in trainer.events if event["event"] == "embedding")
    for row in rows:
        vectors[row] = np.array(next(answers, np.nan), np.float32)
        if not np.isfinite(vectors[row]).all():
            raise UserError(
                f"{places[row]} gets a vector that is not finite from {runner.origin}. "
                "Try --precision fp32, or an earlier model of its run."
            )
    return vectors
