"""Readies the model, the data and the settings of a run that has not trained yet."""

from collections.abc import Callable
from pathlib import Path

from llmhip._base.hub import HubName
from llmhip._models.descriptors import is_descriptor
from llmhip._models.runs import model_of_run
from llmhip._models.sources import Loaded, load
from llmhip._settings import Settings, stages
from llmhip._tasks import task_of
from llmhip._train import data, recipe, start
from llmhip._train.folder import RunFolder
from llmhip._train.shared_model import SharedModel


def set_up(
    trainer: Path,
    folder: RunFolder,
    settings: Settings,
    named: data.Identified,
    *,
    is_init_given: bool,
    note: Callable[[str], None],
    save_settings: Callable[[], None],
) -> None:
    """Adds to `settings` those that the user left out."""
    init = settings["init"]
    if "inputs" in named:
        start.require_device(trainer, settings)
    had_data = folder.sources.exists()
    is_new = "inputs" in named or is_init_given or folder.first_model not in folder.own
    # It is opened first, as it may be among the files that go.
    shared = SharedModel(folder, note)
    loaded = _load(init, shared, note) if is_new and not is_descriptor(init) else None
    if loaded and HubName.parse(loaded.origin).commit:  # so that the settings repeat the run
        settings["init"] = loaded.origin
    # What is out of date goes before the settings are saved, so that an interruption cannot pair them.
    folder.clear_logs()
    if had_data and not data.is_from(folder, named):
        folder.own.remove([folder.sources])
    folder.own.remove(folder.own.inside(folder.init) * is_new)
    save_settings()
    if loaded:
        note(start.bring_in(loaded, folder, settings, shared))
        del loaded  # which may be most of the memory
    shape, tokenizer = start.describe(settings, folder, trainer)

    first = next(iter(stages.of(settings)), None)
    opening = first.applied_to(settings) if first else settings
    if not data.is_ready(folder, opening, tokenizer, shape):
        if had_data:
            note("The data has changed and nothing was trained yet, so this starts afresh.")
        note(data.make(folder, opening, named, tokenizer, shape))
    found, prepared = data.found_settings(folder), data.prepared(folder)
    task = task_of(found | settings)
    if example := task.example(prepared):
        note(example)
    train, val = task.size(prepared.train), task.size(prepared.val)
    recipe.settle_accumulation(task, settings, task.batch(settings, shape, train, val))
    chosen = found | recipe.defaults(task, settings, shape, train, val)
    settings |= {name: value for name, value in chosen.items() if name not in settings}
    recipe.settle_steps(task, settings, train)
    save_settings()


def _load(init: str, shared: SharedModel, note: Callable[[str], None]) -> Loaded:
    return load(str(model_of_run(Path(init), note) or init), shared.was_converted)
