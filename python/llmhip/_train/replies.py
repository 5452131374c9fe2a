"""For the end of a run on chats or preferences: what the model said to a few prompts, before and after."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from textwrap import indent

import numpy as np

from llmhip._chat.template import Chat
from llmhip._formats.header import Format, format_of
from llmhip._formats.record_shards import SCORED, read_record_shard
from llmhip._settings import Settings
from llmhip._tokenizers.encoder import Encoder
from llmhip._train.folder import RunFolder
from llmhip._use.generating import replies_to
from llmhip._use.inference import Computing, Runner, open_runner
from llmhip._use.replying import Replier

_PROMPTS, _LOOKED_AT = 3, 96
_LONGEST_PROMPT, _REPLY_TOKENS = 512, 40  # which bound the time that this takes
_SHOWN_CHARACTERS = 200
_PROBE = "<the message>"


def before_and_after(run: RunFolder, model: Path, settings: Settings) -> Iterator[str]:
    """The prompts come from the shards, as the inputs may be gone. Texts and pairs have none."""
    held_out = run.shards("val")
    shard = (held_out or run.shards("train"))[0]
    if format_of(shard) != Format.RECORD_SHARD or not (prompts := _prompts_in(shard)):
        return
    with open_runner(model, Computing.taken_from(dict(settings)), note=lambda _: None) as runner:
        replier = Replier(runner, settings.get("date"), "text", False, lambda _: None)
        window = min(max(map(len, prompts)) + _REPLY_TOKENS, runner.config.context)
        if not (prompts := [ids for ids in prompts if len(ids) < window]):
            return
        yield f"Its replies to prompts that it was {'not ' * bool(held_out)}trained on, at temperature 0:"
        flags = replier.flags(window, _REPLY_TOKENS) | {"--prompts": len(prompts), "--temperature": 0}
        flags["--memory"] = settings.get("memory")

        def replies(of: Runner, more: dict[str, object]) -> list[str]:
            answers = replies_to(of, prompts, flags | more)
            return ["".join(replier.decode(ids)) + " [...]" * (not stopped) for ids, stopped in answers]

        rows = {"Prompt": _messages_in(prompts, runner, replier)}
        if run.first_model.exists():  # which a new model lacks
            rows["Before"] = replies(*_first_model(run, runner))
        rows["After"] = replies(runner, {})
    for index in range(len(prompts)):
        lines = (f"{label + ':':8}{' '.join(texts[index].split())}" for label, texts in rows.items())
        yield indent("\n".join(lines), "  ") + "\n"


def _prompts_in(shard_file: Path) -> list[list[int]]:
    """A few that differ, from all over the shard. Each ends where its first reply begins."""
    shard = read_record_shard(shard_file)
    ends = np.cumsum(shard.lengths, dtype=np.int64)
    found: dict[tuple[int, ...], None] = {}
    for index in np.linspace(0, len(ends) - 1, _LOOKED_AT).astype(int):
        record = shard.tokens[ends[index] - shard.lengths[index] : ends[index]]
        if 0 < (length := int(np.argmax(record >= SCORED))) <= _LONGEST_PROMPT:
            found[tuple(record[:length].tolist())] = None
    return [list(ids) for ids in list(found)[:: max(len(found) // _PROMPTS, 1)][:_PROMPTS]]


def _first_model(run: RunFolder, trained: Runner) -> tuple[Runner, dict[str, object]]:
    """With flags for the trainer, which reads the files in init/ as it did for training."""
    base = str(run.first_model.absolute())
    if run.first_adapters.exists():
        return replace(trained, model=str(run.first_adapters.absolute()), piped=None), {"--base": base}
    return replace(trained, model=base, piped=None), {}


def _messages_in(prompts: list[list[int]], runner: Runner, replier: Replier) -> list[str]:
    """What the user said last in each, found by what the template writes around a message."""
    pieces = Encoder(runner.tokenizer).whole_pieces()

    def text_of(ids: list[int]) -> str:
        return b"".join(pieces[id_] for id_ in ids if id_ < len(pieces)).decode(errors="replace")

    def around_the_last_of(*roles: str) -> tuple[str, str]:
        chat = Chat([{"role": role, "content": _PROBE} for role in roles])
        before, _, after = text_of(replier.encode(chat)).rpartition(_PROBE)
        return before, after

    (first, closing), (later, _) = around_the_last_of("user"), around_the_last_of("user", "assistant", "user")
    # What both end in, which leaves out any default system message.
    opening = next(first[start:] for start in count() if later.endswith(first[start:]))
    messages = []
    for text in map(text_of, prompts):
        if opening.strip() and opening in text:  # else it was trained on with no template
            text = text.rpartition(opening)[2]
            starts = (closing[:length] for length in range(len(closing), 1, -1))
            text = text.rsplit(next((start for start in starts if start in text), "\0"), 1)[0]
        messages.append(text if len(text) <= _SHOWN_CHARACTERS else f"[...] {text[-_SHOWN_CHARACTERS:]}")
    return messages
