"""Which columns of a table make a chat, and what each is for."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import product

CONVERSATIONS = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "question", "query", "problem")  # joined in this order
ASIDES = ("context", "passage", "input")  # which follow a prompt
REPLIES = ("output", "completion", "response", "solution", "answer")
CHOSEN = ("chosen", "chosen_response")
REJECTED = ("rejected", "rejected_response", "rejected_messages")
REASONING = (
    "reasoning_content", "reasoning", "thinking", "thought", "thoughts", "chain_of_thought",
    "cot", "complex_cot",
)  # fmt: skip
SYSTEM = ("system", "system_prompt", "system_message")
CHOICES = ("choices", "options")
LABELS = ("label", "kto_tag")  # which say whether the last reply is good
# Keys that are 0 or false for a record, a reply or a part that is not to be learned.
WEIGHTS = ("weight", "train", "training", "trainable", "loss", "loss_scale", "loss_weight", "loss_mask")
MEDIA = tuple(
    kind + ending
    for kind in ("image", "img", "picture", "photo", "audio", "video")
    for ending in ("", "s", "_1", "_url", "_urls", "_path", "_paths", "_file", "_files")
)
# Those that go with messages, whichever column holds them.
EXTRAS = (*SYSTEM, "history", "tools", "functions", "chat_template_kwargs", *LABELS, *WEIGHTS, *MEDIA)
_COLUMNS = {*CONVERSATIONS, *PROMPTS, *ASIDES, *REPLIES, *CHOSEN, *REJECTED, *REASONING, *CHOICES, *EXTRAS}

# By the columns that each needs. The first that fits is taken.
_SURE_SHAPES = (*((name,) for name in CONVERSATIONS), ("instruction", "output"), ("prompt", "completion"))
_SHAPES = (*_SURE_SHAPES, *product((*PROMPTS, "input"), (*CHOSEN, *REPLIES)), ("chosen", "rejected"))


def standard_name(name: str) -> str:
    """`System Prompt` and `systemPrompt` are system_prompt, but `CoT` is cot."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z].)", "_", name.strip()).casefold()


def spellings(names: Iterable[str]) -> dict[str, str]:
    """From each column that chats know to the table's name for it. An exact one wins."""
    return dict(_spellings(tuple(names)))


@lru_cache(16)  # the records of a file mostly have the same keys
def _spellings(names: tuple[str, ...]) -> dict[str, str]:
    found = {standard_name(name): name for name in sorted(names, key=_COLUMNS.__contains__)}
    return {column: name for column, name in found.items() if column in _COLUMNS}


def shape_in(names: Iterable[str]) -> tuple[str, ...]:
    """Empty if these are not the columns of a chat."""
    return _shape_in(tuple(names))


@lru_cache(16)
def _shape_in(names: tuple[str, ...]) -> tuple[str, ...]:
    known = set(_spellings(names))
    return next((shape for shape in _SHAPES if known.issuperset(shape)), ())


def is_surely_chat(names: Iterable[str]) -> bool:
    """Tables of other kinds also have a 'question' and an 'answer', or an 'input' and an 'output'."""
    return shape_in(names) in _SURE_SHAPES


def chat_columns(names: Iterable[str]) -> list[str]:
    """Those that tell the shape come first."""
    spelled = spellings(names)
    return [spelled[column] for column in dict.fromkeys([*shape_in(spelled), *spelled])]


def extra_columns(names: Iterable[str]) -> list[str]:
    return [name for column, name in spellings(names).items() if column in EXTRAS]
