"""A run folder. Nothing in it depends on where it is."""

import fcntl
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from llmhip._base.errors import UserError
from llmhip._base.files import making, staging
from llmhip._base.held_folder import holding
from llmhip._base.own_files import OwnFiles
from llmhip._formats.model_file import read_best_score
from llmhip._formats.run_log import EVENTS_NAME, LOG_NAME
from llmhip._formats.tokenizer import DATA_TOKENIZER, MODEL_TOKENIZER, Tokenizer, read_tokenizer
from llmhip._models.runs import LOCK_NAME, SETTINGS_NAME, checkpoint_steps, model_named, numbered_models


class _Inside:
    """A path in a run folder, wherever that is now. A model's name has no suffix, as it may have either."""

    def __init__(self, name: str, is_model: bool = False) -> None:
        self._name, self._is_model = name, is_model

    def __get__(self, run: "RunFolder", _owner: type) -> Path:
        return model_named(run.path / self._name) if self._is_model else run.path / self._name


class RunFolder:
    own: OwnFiles  # while it is claimed
    settings, events, tensorboard = _Inside(SETTINGS_NAME), _Inside(EVENTS_NAME), _Inside("tensorboard")
    init, data, tokenizer = _Inside("init"), _Inside("data"), _Inside(DATA_TOKENIZER)
    sources = _Inside("data/sources.yaml")  # is written last, so it also says that the shards are whole
    first_model, first_adapters = _Inside("init/model", is_model=True), _Inside("init/adapters.safetensors")
    best, _base = _Inside("best", is_model=True), _Inside("base", is_model=True)
    _untrained = _Inside("model_00000000", is_model=True)  # from --steps 0

    def __init__(self, path: Path) -> None:
        self._place: os.PathLike[str] = path

    def __fspath__(self) -> str:
        return os.fspath(self._place)

    @property
    def path(self) -> Path:
        """While it is claimed, this follows it if it is renamed. So keep no path into it for later."""
        return Path(self)

    @property
    def _trainers_files(self) -> list[Path]:
        return [self.path / LOG_NAME, self.tokenizer, self.best, self._untrained, self._base]

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Until the trainer has started, a refusal leaves the folder as it was, or absent."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path}: is a file. Give a folder with -o.")
        with making(self.path), holding(self.path) as self._place, self._locked():
            self.own = OwnFiles(self, "train")
            with self.own.undone_if_refused():
                if not self.own:
                    self._adopt() if self._is_a_run() else self._refuse_other_work()
                yield

    @contextmanager
    def _locked(self) -> Iterator[None]:
        is_new = not os.path.lexists(self.path / LOCK_NAME)
        with (self.path / LOCK_NAME).open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise UserError(
                    f"{self.path}: another `llmhip train` is using it. Wait, or change -o."
                ) from error
            try:
                yield
            except (UserError, OSError):
                if is_new:
                    (self.path / LOCK_NAME).unlink(missing_ok=True)
                raise

    def _refuse_other_work(self) -> None:
        names = (self.settings, self.init, self.data, self.events, *self._trainers_files)
        for path in (*names, *numbered_models(self.path)):
            if os.path.lexists(path):
                raise UserError(f"{path}: is not from `llmhip train`. Choose another folder with -o.")

    def _is_a_run(self) -> bool:
        with suppress(OSError, yaml.YAMLError, TypeError):
            return self.settings.exists() and "reading" in yaml.safe_load(self.sources.read_bytes())
        return False

    def _adopt(self) -> None:
        """For a run with no record of its files, which only sources.yaml and its event log vouch for."""
        self.own.note([self.settings, self.events], editable=True)
        if self.has_trained():  # then nothing else is ever replaced
            return
        logged = self.events.read_text("utf-8", "replace") if self.events.exists() else ""
        models = [path for path in (self.best, self._untrained) if path.name in logged]
        fixed = [self.sources, self.data / DATA_TOKENIZER, self.first_model, self.init / MODEL_TOKENIZER]
        fixed += [self.path / LOG_NAME, self.tokenizer] * bool(logged)
        self.own.note(filter(Path.is_file, [*models, *fixed, *self.shards("train"), *self.shards("val")]))

    def data_tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.data / DATA_TOKENIZER)

    def shards(self, split: str) -> list[Path]:
        numbered = (self.data / f"{split}_{index:06d}.bin" for index in itertools.count())
        return list(itertools.takewhile(Path.exists, numbered))

    def has_trained(self) -> bool:
        """Whether there is anything to lose."""
        later_models = set(numbered_models(self.path)) - {self._untrained}
        return bool(later_models) or (self.best.exists() and read_best_score(self.best)[0] > 0)

    def latest_step(self) -> int:
        return max(checkpoint_steps(self.path), default=0)

    def note_trainers_files(self) -> None:
        """Of a trainer that has started here and trained nothing, so that the next may start afresh."""
        if not self.has_trained():
            self.own.note(filter(Path.is_file, self._trainers_files))

    def clear_logs(self) -> None:
        self.own.remove([self.events, *self._trainers_files])

    def write_yaml(self, path: Path, value: dict[str, Any]) -> None:
        with staging(path.parent, path.name) as scratch:
            text = yaml.safe_dump(value, sort_keys=False, allow_unicode=True, encoding="utf-8", width=2**16)
            (scratch / path.name).write_bytes(text)
            self.own.add(scratch, editable=path == self.settings)
