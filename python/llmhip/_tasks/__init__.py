"""The tasks. Each says how its records become shards, what its defaults are and what the trainer is told."""

from collections.abc import Mapping
from typing import Any

from llmhip._base.errors import UserError
from llmhip._chat.template import has_template
from llmhip._formats.tokenizer import Tokenizer
from llmhip._prepare.splitting import Inputs, Splitter
from llmhip._readers.corpus import Corpus, settle_by_folders
from llmhip._readers.sides import Sides
from llmhip._records.tasks import TaskChoice
from llmhip._settings import flag
from llmhip._tasks.chat import Chat, WholeChats
from llmhip._tasks.pairs import Pairs
from llmhip._tasks.preferences import Preferences
from llmhip._tasks.task import Data, Reading, Start, Task
from llmhip._tasks.text import Text

__all__ = ["TASKS", "AnyTask", "Data", "Start", "splitter_for", "task_of", "task_to_read"]

AnyTask = Task[Any]

_ALL: list[AnyTask] = [
    Text(),
    Chat(),
    Pairs("pair-score", is_scored=True),
    Pairs("pair", is_scored=False),
    # Their rates come to about those of their papers for a model of 7B: 1e-6 and 8e-6.
    Preferences("dpo", rate_factor=0.05),
    Preferences("orpo", rate_factor=0.4),
]
TASKS: dict[str, AnyTask] = {task.name: task for task in _ALL}
_WHOLE_CHATS = WholeChats()


def task_of(settings: Mapping[str, Any]) -> AnyTask:
    """If they name none, it is text until the data turns out to be chats."""
    name = settings.get("task") or "text"
    return _WHOLE_CHATS if name == "text" and settings.get("chat_template") else TASKS[name]


def task_to_read(reading: Reading) -> AnyTask:
    """The same, after refusing what makes no sense for it."""
    task = task_of(vars(reading))
    task.check_reading(reading)
    if reading.chat_template == "none" and not isinstance(task, Preferences):
        raise UserError(
            "--chat-template none is for --task dpo or orpo. Set that task, or leave the option out."
        )
    for name in (name for other in _ALL for name in other.columns if name not in task.columns):
        if getattr(reading, name) is not None:
            others = " or ".join(other.name for other in _ALL if name in other.columns)
            raise UserError(f"{flag(name)} is for --task {others}. Set that task, or leave the option out.")
    return task


def splitter_for(
    sides: Sides, reading: Reading, tokenizer: Tokenizer, longest: int = 0
) -> tuple[AnyTask, Splitter]:
    """Of what the inputs turn out to be. `longest` limits a record, unless it is 0."""
    task = task_to_read(reading)
    choice = TaskChoice(reading, has_template(tokenizer), task.pair_columns(reading))
    is_open = not choice.task
    settle_by_folders(sides.train.sources, reading, choice)
    corpora = [Corpus(found, reading, choice) for found in (sides.train, sides.val)]
    for corpus in reversed(corpora):  # in the order of reading
        if not choice.task:
            corpus.look_ahead()
    task = TASKS[choice.task] if is_open and choice.task else task
    return task, task.splitter(Inputs(sides, reading, tokenizer, corpora, longest))
