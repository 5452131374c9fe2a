"""The models in a run folder, and which of them the folder stands for."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from llmhip._base.errors import UserError
from llmhip._base.terminal import as_word, print_note
from llmhip._formats.adapters import holds_adapters, read_adapters
from llmhip._formats.model_file import SUFFIXES, has_blown_up, read_best_score, read_model, require_undamaged
from llmhip._formats.run_log import LOG_NAME
from llmhip._weights.peft_folder import CONFIG as PEFT_CONFIG

SETTINGS_NAME = "settings.yaml"
LOCK_NAME = "train.lock"  # the first file of `llmhip train`
_OTHER_MODELS = ("config.json", PEFT_CONFIG, "ckpt.pt")  # an export, or nanoGPT's checkpoint


class Chosen(NamedTuple):
    path: Path
    step: int  # or 0, if its file does not say
    why: str
    val_loss: float | None = None  # if that is what chose it

    def describe(self) -> str:
        return f"The model is {self.path}, {self.why}."


def is_in_run(file: Path) -> bool:
    return file.is_file() and file.with_name(LOG_NAME).is_file()


def numbered_models(run: Path) -> list[Path]:
    """From the earliest step to the latest."""
    return sorted(path for suffix in SUFFIXES for path in run.glob(f"model_{'[0-9]' * 8}{suffix}"))


def model_named(stem: Path) -> Path:
    """In whichever format it is there."""
    paths = [stem.with_name(stem.name + suffix) for suffix in SUFFIXES]
    return next((path for path in paths if path.exists()), paths[0])


def checkpoint_steps(run: Path) -> list[int]:
    """Of those that are marked as whole."""
    return sorted(int(path.name[-8:]) for path in run.glob(f"DONE_{'[0-9]' * 8}"))


def step_of(numbered_model: Path) -> int:
    return int(numbered_model.stem.removeprefix("model_"))


def choose_model(run: Path) -> Chosen | None:
    """The best, if the run keeps one. Otherwise the latest that is whole and had not diverged.

    The model that a run started from is no result. Only a run of no steps saves it under a number.
    """
    if (best := model_named(run / "best")).exists():
        step, loss = read_best_score(best)
        if step:
            return Chosen(
                best, step, f"from step {step:,}, which had the lowest validation loss, {loss:.4f}", loss
            )
        if not loss:  # the user put it there
            return Chosen(best, 0, "which does not record its step")
    saved = numbered_models(run)[::-1]
    latest_first = [path for path in saved if step_of(path)] or saved
    for path in latest_first:
        # With nothing to fall back on, whoever reads it finds any damage, and can name the cause.
        if _is_sound(path) if latest_first[1:] else not has_blown_up(path):
            return Chosen(path, step_of(path), _why_numbered(path, saved[0]))
    return None


def _why_numbered(model: Path, latest: Path) -> str:
    if not (step := step_of(model)):
        return "from step 0, as the run was given no steps"
    if model != latest:
        return f"from step {step:,}, the last usable one ({latest}: is damaged or had diverged)"
    return f"from step {step:,}, the last that was saved"


def model_of_run(folder: Path, note: Callable[[str], None] = print_note) -> Path | None:
    """Tells the user which step it is from. Returns None if the folder is no run, or has only an export."""
    if chosen := choose_model(folder):
        note(chosen.describe())
        return chosen.path
    is_run = any(
        path.exists() for path in (folder / LOG_NAME, folder / LOCK_NAME, model_named(folder / "best"))
    )
    if numbered_models(folder) or (is_run and not any((folder / name).exists() for name in _OTHER_MODELS)):
        raise UserError(why_no_model(folder))
    return None


def why_no_model(run: Path) -> str:
    has_settings = (run / SETTINGS_NAME).exists()
    resume = f"llmhip train -o {as_word(run)}" if has_settings else "repeat the command that started it"
    if numbered_models(run):
        return (
            f"{run}: each model that it saved is damaged or had diverged. "
            f"To train it again with a lower learning rate: {resume}, adding -l RATE"
        )
    return f"{run}: has no trained model, as it stopped before it had saved one. To continue: {resume}"


def _is_sound(path: Path) -> bool:
    try:
        (read_adapters if holds_adapters(path) else read_model)(path)
        require_undamaged(path)
        return not has_blown_up(path)
    except UserError:
        return False
