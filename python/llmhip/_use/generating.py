"""`llmhip generate`: many prompts, answered in batches by one trainer."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from llmhip._base.errors import UserError
from llmhip._base.files import writing_temporary_files
from llmhip._base.terminal import print_note
from llmhip._chat.template import BadChat, Chat, Message
from llmhip._readers.prompts import Prompt
from llmhip._tokenizers.encoder import Encoder, Markers
from llmhip._use.inference import Computing, Runner, open_runner
from llmhip._use.replying import Replier, read_tools
from llmhip._use.sampling import drawing_flags


def generate(
    model: str,
    prompts: Sequence[Prompt],
    *,
    system: str | None = None,
    tools: Path | Sequence[dict[str, Any]] = (),
    chat_template_kwargs: dict[str, Any] | None = None,
    date: str | None = None,
    tokens: int = 1024,
    temperature: float = 0.7,
    seq_len: int | None = None,
    batch_size: int = 32,
    past_end: bool = False,
    markers: Markers = "text",
    on_note: Callable[[str], None] | None = None,
    **settings: Any,
) -> Iterator[dict[str, Any]]:
    """Yields an object for each of `prompts`, in order, with its `prompt` and its `reply`."""
    computing, note, own_tools = Computing.taken_from(settings), on_note or print_note, read_tools(tools)
    chats = [_with_defaults(each.chat, system, Chat([], own_tools, chat_template_kwargs)) for each in prompts]
    with open_runner(model, computing, note=note) as runner:
        runner.require_context(seq_len)
        replier, plain = Replier(runner, date, markers, past_end, note), Encoder(runner.tokenizer, markers)
        is_continued = [not replier.has_template and _is_bare(chat) for chat in chats]
        if not replier.has_template:
            note(f"{model} has no chat template, so it continues each prompt. Chats get a plain one.")
        limit, lines = seq_len or runner.config.context, []
        for prompt, chat, continues in zip(prompts, chats, is_continued, strict=True):
            try:
                ids = plain.encode_prompt(chat.messages[0]["content"]) if continues else replier.encode(chat)
            except BadChat as error:
                raise UserError(f"{prompt.where} {error}") from error
            _require_room(runner, prompt.where, ids, limit)
            lines.append(ids)
        flags = replier.flags(min(max(map(len, lines), default=0) + tokens, limit), tokens)
        flags |= {"--prompts": min(batch_size, len(lines)), **drawing_flags(temperature, **settings)}
        cut_off = 0
        for index, (ids, has_stopped) in enumerate(replies_to(runner, lines, flags) if lines else ()):
            _, chat, expected = prompts[index]
            cut_off += not has_stopped
            yield {
                "prompt": chat.messages[-1].get("content", ""),
                "reply": "".join(replier.decode(ids, not is_continued[index])),
                **(_as_expected(expected) if expected else {}),
                "tokens": len(ids),
                "stopped": has_stopped,
            }
    if cut_off and not past_end:
        note(f"Replies that were cut off, at the limit of --tokens or --seq-len: {cut_off:,}.")


def _as_expected(reply: Message) -> dict[str, Any]:
    calls = {"expected_tool_calls": reply["tool_calls"]} if "tool_calls" in reply else {}
    return {"expected": reply.get("content", ""), **calls}


def _with_defaults(chat: Chat, system: str | None, usual: Chat) -> Chat:
    """What a record says comes first."""
    lacks_system = system is not None and chat.messages[0]["role"] != "system"
    opening = [{"role": "system", "content": system}] if lacks_system else []
    variables = (usual.variables or {}) | (chat.variables or {})
    return Chat([*opening, *chat.messages], chat.tools or usual.tools, variables or None)


def _is_bare(chat: Chat) -> bool:
    return [each["role"] for each in chat.messages] == ["user"] and not chat.tools


def _require_room(runner: Runner, where: str, ids: list[int], limit: int) -> None:
    if not 0 < len(ids) < limit:
        way_out = "Shorten it, or raise --seq-len." if limit < runner.config.context else "Shorten it."
        raise UserError(
            f"{where} takes {len(ids):,} tokens, but the context window holds {limit:,}. {way_out}"
        )
    runner.require_in_vocabulary(max(ids), where)


def replies_to(
    runner: Runner, lines: list[list[int]], flags: dict[str, object]
) -> Iterator[tuple[list[int], bool]]:
    """In order, although short replies end first. Each comes with whether the model ended it."""
    ids, stopped, given = defaultdict[int, list[int]](list), dict[int, bool](), 0
    with tempfile.TemporaryFile() as file:
        with writing_temporary_files():
            file.writelines(f"{','.join(map(str, line))}\n".encode() for line in lines)
            file.seek(0)
        with closing(runner.events(flags, "--converse", stdin=file.fileno())) as events:
            for event in events:
                if event["event"] == "token":
                    ids[event["line"]].append(event["token"])
                elif event["event"] == "reply":
                    stopped[event["line"]] = event["stopped"]
                while given in stopped:
                    yield ids.pop(given), stopped.pop(given)
                    given += 1
