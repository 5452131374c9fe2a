"""`llmhip sample`, `llmhip chat`, `llmhip generate`, `llmhip embed` and `llmhip eval`."""

import io
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import click

from llmhip._base.errors import UserError
from llmhip._base.tasks import PAIR_TASKS
from llmhip._base.terminal import as_utf8, print_note, without_control_codes
from llmhip._cli.group import main, say
from llmhip._cli.prepare import ReadingCommand
from llmhip._settings import adding, options
from llmhip._settings.values import COUNT, JSON_FLAG, PATH, PRECISION, TEXT, Number

_FROM_THE_HUB = "\0"  # no file has this name
_LARGEST = 2**31 - 2  # that the trainer can count to
_READING = ("column", "template", "encoding", "format", "subset", "split")

_Function = TypeVar("_Function", bound=Callable[..., Any])

_COMPUTING_OPTIONS = adding(
    click.option("--precision", type=PRECISION, help="[default: bf16 on a GPU, fp32 on the CPU]"),
    options(
        "base_bits", help="4 quantizes the model to 4-bit NF4, which takes less memory and generates faster."
    ),
    click.option("--threads", type=COUNT, help="CPU threads.  [default: one for each core]"),
    options("device"),
)


def _sampling_options(tokens: int, temperature: float) -> Callable[[_Function], _Function]:
    return adding(
        click.option(
            "--tokens", default=tokens, type=click.IntRange(1, _LARGEST), help="The most tokens to generate."
        ),
        click.option(
            "--temperature",
            default=temperature,
            type=Number(min=0),
            help="0 always takes the likeliest token.",
        ),
        click.option(
            "--top-k",
            type=click.IntRange(0, _LARGEST),
            help="Sample from this many likeliest tokens; 0 is all.",
        ),
        click.option(
            "--top-p",
            type=Number(0, 1, min_open=True),
            help="Sample from the likeliest tokens whose probabilities add up to this.",
        ),
        click.option("--seed", type=click.IntRange(0, _LARGEST + 1), help="[default: a new one each time]"),
    )


@main.command()
@click.argument("model")
@click.option(
    "--prompt", default="", show_default="start a new document", type=TEXT, help="The text to continue."
)
@_sampling_options(tokens=100, temperature=1.0)
@click.option("--past-end", is_flag=True, help="Keep generating after the end-of-text token.")
@options("markers")
@_COMPUTING_OPTIONS
def sample(model: str, prompt: str, **settings: Any) -> None:
    """Print a prompt and a model's continuation of it.

    MODEL is a run folder, a model file, a Hugging Face folder, a hub name or a nanoGPT .pt.

    \b
      llmhip sample run --prompt "Once upon a time" --top-k 40
    """
    from llmhip._use import sampling

    _stream(sampling.sample(model, prompt, **settings), without_control_codes(prompt))


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise click.BadParameter('must be a JSON object, such as {"enable_thinking": false}.')


_REPLYING_OPTIONS = adding(
    click.option("--system", type=TEXT, help="The system message.  [default: the template's own, if any]"),
    click.option(
        "--tools", metavar="FILE", type=PATH, help="A JSON list of the tools that the model may call."
    ),
    click.option(
        "--chat-template-kwargs",
        metavar="JSON",
        type=_json_object,
        help='Variables for the chat template, such as {"enable_thinking": false}.',
    ),
    options("date"),
    _sampling_options(tokens=1024, temperature=0.7),
    click.option("--past-end", is_flag=True, help="Keep generating after the model ends its turn."),
    options(
        "markers",
        default="text",
        help="Whether a special token typed in a message becomes that token or stays plain text.",
    ),
)


@main.command()
@click.argument("model")
@click.option(
    "--prompt", type=TEXT, help="Answer this one message, and exit.  [default: read standard input]"
)
@_REPLYING_OPTIONS
@click.option(
    "-t",
    "--seq-len",
    type=COUNT,
    help="The most tokens of the conversation to keep.  [default: the model's context, up to 4096]",
)
@_COMPUTING_OPTIONS
def chat(model: str, prompt: str | None, **settings: Any) -> None:
    """Talk with a model, in its own chat template.

    MODEL is a run folder, a model's file or folder, or a hub name. Each line of standard input is a message.
    At a terminal, /clear starts a new conversation, and /exit or Ctrl-D leaves.

    \b
      llmhip chat run
      llmhip chat run --prompt "What is a llama?" --temperature 0
    """
    from llmhip._use.chatting import Conversation

    is_typed = prompt is None and bool(sys.stdin) and sys.stdin.isatty()
    notes: list[str] = []  # which wait for the end of the line

    def say_notes() -> None:
        while notes:
            say(notes.pop(0), err=True)

    with Conversation(model, on_note=notes.append, is_one_reply=prompt is not None, **settings) as talk:
        notes += ["Type /clear to start a new conversation, and /exit or Ctrl-D to leave."] * is_typed
        say_notes()
        for message in _messages(is_typed) if prompt is None else [prompt]:
            if is_typed and message.strip() == "/exit":
                break
            if is_typed and message.strip() == "/clear":
                talk.clear()
                say("The conversation is cleared.", err=True)
                continue
            try:
                _stream(talk.reply(message))
            except UserError as error:
                if not (is_typed and talk.is_open):
                    raise
                notes.append(f"error: {error}")
            say_notes()


def _messages(is_typed: bool) -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding=None if is_typed else "utf-8-sig", errors="surrogateescape")
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401  # gives input() editing and a history
    with suppress(EOFError):
        while sys.stdin:
            if (line := input("> " * is_typed)).strip():
                yield as_utf8(line.removesuffix("\r"))
    click.echo(nl=is_typed)


def _stream(pieces: Iterator[str], before: str = "") -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model can generate what this locale cannot show
    first = next(pieces, "")  # so that an error comes before any text
    try:
        click.echo(before + first, nl=False)
        for piece in pieces:
            click.echo(piece, nl=False)
    finally:
        click.echo()


@main.command(cls=ReadingCommand)
@click.argument("model")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@_REPLYING_OPTIONS
@click.option(
    "-t",
    "--seq-len",
    type=COUNT,
    help="The most tokens in a prompt with its reply.  [default: the model's context]",
)
@click.option(
    "-b",
    "--batch-size",
    default=32,
    type=click.IntRange(1, 1024),
    help="Prompts to answer at a time, or fewer to fit.",
)
@options(*_READING)
@_COMPUTING_OPTIONS
def generate(model: str, inputs: tuple[str, ...], **settings: Any) -> None:
    """Answer many prompts, and print a JSON line with each reply.

    MODEL is a run folder, a model's file or folder, or a hub name. INPUT is a file, read as by `prepare`:
    each line of a text file is a prompt, and so is each record with a prompt, a question or messages. A reply
    that the record holds is printed as "expected".

    \b
      llmhip generate run prompts.jsonl > replies.jsonl
      llmhip generate run held-out.csv --temperature 0
    """
    from llmhip._readers.prompts import read_prompts
    from llmhip._records.settings import Settings
    from llmhip._use import generating
    from llmhip._use.progress import with_progress

    prompts = read_prompts(inputs, Settings(**{name: settings.pop(name) for name in _READING}), print_note)
    replies = generating.generate(model, prompts, **settings)
    # At a terminal, the replies themselves show the progress.
    shown = replies if sys.stdout.isatty() else with_progress(replies, "Replies", len(prompts))
    for reply in shown:
        click.echo(_as_json_line(reply))


def _as_json_line(value: dict[str, Any]) -> str:
    """Other scripts stay readable, but what a terminal would obey or a reader might split at is escaped."""
    return "".join(
        c if c.isprintable() else json.dumps(c)[1:-1] for c in json.dumps(value, ensure_ascii=False)
    )


@main.command(cls=ReadingCommand)
@click.argument("model")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("-t", "--seq-len", type=COUNT, help="Cut texts to this many tokens.  [default: as in training]")
@click.option("--normalize", is_flag=True, help="Scale each vector to a length of 1.")
@click.option(
    "--prompt-name",
    metavar="NAME",
    help="Which of the model's prompts to put before each text, such as query.",
)
@options(*_READING)
@_COMPUTING_OPTIONS
def embed(model: str, inputs: tuple[str, ...], **settings: Any) -> None:
    """Print a vector for each text, as one JSON array a line.

    MODEL is a run folder, a model's file or folder, or a hub name. INPUT is a file, read as by `prepare`:
    each record of a table is a text, and so is each line of a text file, or of standard input with -.

    \b
      llmhip embed run questions.txt > vectors.jsonl
      llmhip embed my-embedder faq.csv --column answer
    """
    from llmhip import _prepare
    from llmhip._use import embedding
    from llmhip._use.inference import Computing

    running = {
        name: settings.pop(name) for name in ("seq_len", "normalize", "prompt_name", *Computing._fields)
    }
    texts = _prepare.short_texts(inputs, _prepare.Settings(task="text", **settings), print_note)
    for vectors in embedding.embed(model, texts, print_note, **running):
        click.echo(embedding.as_json_lines(vectors), nl=False)


@main.command("eval")
@click.argument("model")
@click.argument("text", metavar="[FILE]", required=False, type=PATH)
@click.option(
    "--hellaswag",
    metavar="[FILE]",
    is_flag=False,
    flag_value=_FROM_THE_HUB,
    help="Score HellaSwag: downloaded, or from a .jsonl, .parquet or llm.c .bin.",
)
@click.option(
    "-t",
    "--seq-len",
    type=COUNT,
    help="Tokens read at a time.  [default: the model's context; under RoPE, at most 4096]",
)
@options("encoding", help="The encoding of a text FILE.")
@click.option(
    "--task", type=click.Choice(PAIR_TASKS), help="Score it as an embedder.  [default: an embedder's own]"
)
@options("first_column", "second_column", "score_column", "negative_column")
@options("markers")
@_COMPUTING_OPTIONS
@JSON_FLAG
def evaluate(model: str, text: Path | None, hellaswag: str | None, as_json: bool, **settings: Any) -> None:
    """Score a model on texts, chats, pairs or HellaSwag.

    MODEL is a run folder, a model's file or folder, or a hub name. FILE is plain text, a token shard, or
    chats, whose replies are scored. For an embedder it holds pairs, and the measure is Spearman's correlation
    or retrieval accuracy.

    \b
      llmhip eval run held-out.txt
      llmhip eval gpt2 --hellaswag
    """
    if not text and not hellaswag:
        raise click.UsageError("Give a FILE to score, or --hellaswag, or both.")
    from llmhip._prepare.hellaswag import download_hellaswag
    from llmhip._use import evaluation

    examples = download_hellaswag() if hellaswag == _FROM_THE_HUB else Path(hellaswag) if hellaswag else None
    scores = evaluation.evaluate(model, text, examples, **settings)
    click.echo(json.dumps(scores) if as_json else evaluation.as_text(scores))
