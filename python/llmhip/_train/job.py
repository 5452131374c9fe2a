"""`llmhip train`: sets a run up or resumes it, trains it through its stages, and says what came of it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

from llmhip import _build
from llmhip._base.errors import UserError
from llmhip._base.files import writing_temporary_files
from llmhip._base.records_file import naming_records
from llmhip._base.scratch import temporary_folder
from llmhip._base.terminal import as_word, counted
from llmhip._formats.eval_file import write_eval_file
from llmhip._formats.header import format_of
from llmhip._models.runs import choose_model, why_no_model
from llmhip._prepare.hellaswag import read_hellaswag
from llmhip._settings import RIVALS, TABLE, Settings, Use, flag, names_for, overlay, stages
from llmhip._tasks import task_of
from llmhip._train import data, disk, export, logs, recipe, replies, resuming, summary
from llmhip._train.command import command_for, find_trainer
from llmhip._train.folder import RunFolder
from llmhip._train.launch import Launcher
from llmhip._train.result import Run
from llmhip._train.setting_up import set_up
from llmhip._trainer import Event, ask

DEFAULT_INIT = "gpt2"

Report = Callable[[Event], None]


class Job:
    """One command's work on a run folder. `read_settings` reads and checks a settings file."""

    def __init__(self, given: Settings, read_settings: Callable[[Path], Settings], report: Report) -> None:
        self.given, self.read_settings, self.report = given, read_settings, report
        self.folder = RunFolder(given["out"])
        self.settings: Settings = {}
        self.trained_with: Settings = {}  # before this command
        self.on_signal: Callable[[], None] = lambda: None
        self.shows_replies = False  # which are for a person to read
        self.step = 0
        self.first_step: int | None = None  # of this command
        self.epochs_at: Callable[[int], Fraction | None] = lambda _: None  # of a step, once the trainer runs
        self.signal = 0  # that stopped the trainer
        self._has_noted = False

    def run(self) -> Run | None:
        """Returns None if no model came of it."""
        folder, given = self.folder, self.given
        if "inputs" not in given and not folder.settings.exists():
            raise UserError(
                f"{folder.path}: holds no run to resume. To start one, name the files to train on."
            )
        named = self._identify_inputs()
        if "hellaswag" in given:
            Path(given["hellaswag"]).stat()  # the trainer would go on without a missing one
        with self._telling_of_undoing(), folder.claim(), temporary_folder() as scratch:
            has_trained, saved = folder.has_trained(), {"init": DEFAULT_INIT}
            # Until a run has trained, a whole command replaces it, so that a mistake can be left out.
            if has_trained or "inputs" not in given:
                saved |= data.markers_of(folder) | self.read_settings(folder.settings)
            if not has_trained and bool(given.get("lora", saved.get("lora"))) != bool(saved.get("lora")):
                saved = {name: saved[name] for name in saved if name not in recipe.SET_BY_LORA}
            self.settings = overlay(saved, given)
            task_of(self.settings).check(self.settings)
            if "export" in self.settings:
                export.require_room(folder.path)
            trainer = find_trainer(self.settings)
            if has_trained:
                resuming.require_same_run(folder, saved, given, named)
                self.trained_with, self.settings = saved, resuming.resumed_settings(folder, saved, given)
            else:
                set_up(
                    trainer,
                    folder,
                    self.settings,
                    named,
                    is_init_given="init" in given,
                    note=self._note,
                    save_settings=self._save_settings,
                )
            task_of(self.settings).check(self.settings, data.prepared(folder))
            self._convert_hellaswag(scratch / "hellaswag.bin")
            began = time.monotonic()
            self._train(trainer)
            return self._conclude(time.monotonic() - began)

    @contextmanager
    def _telling_of_undoing(self) -> Iterator[None]:
        """A refusal takes back the files that earlier notes have named, and the user would look for them."""
        try:
            yield
        except (UserError, OSError):
            if self._has_noted and self.first_step is None and not self.trained_with:
                fate = "is left as it was" if self.given["out"].exists() else "was removed again"
                self._note(f"Training did not start, so the folder {self.given['out']} {fate}.")
            raise

    def _note(self, text: str) -> None:
        self._has_noted = True
        self.report({"event": "note", "text": naming_records(text)})

    def _identify_inputs(self) -> data.Identified:
        try:
            return data.identify(self.given)
        except (UserError, FileNotFoundError) as error:
            if self.folder.sources.exists():
                raise UserError(f"{error}\nTo resume with the data in the run, name no inputs.") from error
            raise

    def _convert_hellaswag(self, eval_file: Path) -> None:
        """The trainer reads only eval files, and the examples need this run's tokenizer."""
        if "hellaswag" in self.settings and not format_of(source := Path(self.settings["hellaswag"])):
            with writing_temporary_files():
                write_eval_file(eval_file, read_hellaswag(source, self.folder.data_tokenizer()))
            self.settings["hellaswag"] = eval_file

    def _save_settings(self) -> None:
        once = names_for(Use.ONCE)
        saved = {name: value for name, value in self.settings.items() if name not in once and value != []}
        if not self.trained_with or saved != self.read_settings(self.folder.settings):
            lines = {"earlier": list(map(str, saved["earlier"]))} if "earlier" in saved else {}
            self.folder.write_yaml(self.folder.settings, saved | lines)

    def _train(self, trainer: Path) -> None:
        """Through the stages that the run has yet to repeat, if any, and then as the settings are now."""
        settings, past = self.settings, stages.of(self.settings)
        if settings.get("plan"):
            ask(
                *command_for(trainer, self.folder, settings),
                *["--json"] * settings.get("json", False),
                in_view=True,
            )
            raise SystemExit
        for index, stage in enumerate(past):
            if stage.until > self.folder.latest_step() and not self.signal:
                self._launch(trainer, stage.applied_to(settings), past[:index], stop_at=stage.until)
        if not self.signal:
            self._launch(trainer, settings, past)

    def _launch(self, trainer: Path, settings: Settings, past: list[stages.Stage], stop_at: int = 0) -> None:
        folder, first_step, room = self.folder, None, disk.room_for(self.folder)
        command = command_for(trainer, folder, settings) + stages.schedule_flags(
            past, settings.get("steps", 0)
        )
        command += ["--stop-at", str(stop_at)] * bool(stop_at)
        with logs.logging_to(folder, settings.get("tensorboard", False)) as log:

            def report(event: Event) -> None:
                nonlocal first_step
                if event["event"] == "start":  # so the trainer has accepted the settings
                    self.step = first_step = event["first_step"]
                    self.first_step = first_step if self.first_step is None else self.first_step
                    folder.own.keep()
                    folder.own.note([folder.events], editable=True)
                    if not stop_at:  # it may have gone back to an earlier checkpoint
                        self.settings["earlier"] = stages.up_to(past, first_step)
                    if self.trained_with and first_step >= event["steps"]:
                        self._drop_unused_settings()
                    else:
                        self._announce(event, settings, stages.up_to(past, first_step))
                        if warning := disk.shortage(folder, room, event, settings):
                            self._note(warning)
                    self._save_settings()
                elif event["event"] == "step":
                    self.step = event["step"]
                log(event)
                self.report(event)

            launcher = Launcher(report, self.on_signal)
            try:
                on_cpu = _build.means_cpu(settings.get("device", "auto"))
                launcher.run([*command, "--json"], settings.get("gpus", 1), on_cpu)
            finally:
                if first_step is not None:
                    folder.note_trainers_files()
            self.signal = launcher.signal
        if self.trained_with and self.step == first_step and not stop_at:  # as when --patience had run out
            self._drop_unused_settings()
            self._save_settings()

    def _announce(self, start: Event, settings: Settings, past: list[stages.Stage]) -> None:
        task, steps = task_of(settings), start["steps"]
        if {"batch_size", "seq_len"} <= settings.keys():  # which a settings file that was edited may lack
            self.epochs_at = recipe.epoch_counter(
                task, settings, task.size(self.folder.shards("train")), past
            )
        size = task.step_in_words(start["tokens_per_step"], start["seq_len"])
        length = f" ({summary.in_epochs(epochs)})" if (epochs := self.epochs_at(steps)) else ""
        rate = f" at a learning rate of {settings.get('learning_rate')}"
        if any(stage.values["steps"] != steps for stage in past):
            rate = ", going on from where the learning rate's schedule left off"
        self._note(f"{counted(steps, 'step')} of {size}{length}{rate}; see {self.folder.settings}")

    def _drop_unused_settings(self) -> None:
        """For a command that trains no step, since settings.yaml says how the model was trained."""
        changed = stages.changed(self.trained_with, self.settings)
        unused = [flag(name) for name in TABLE if name in self.given and RIVALS.get(name, name) in changed]
        self.settings = stages.reverted(self.settings, self.trained_with)
        if unused:
            self._note(f"No step was trained, so the run keeps its earlier {', '.join(unused)}.")

    def _conclude(self, seconds: float) -> Run | None:
        folder, settings = self.folder, self.settings
        if steps := range(self.first_step or 0, self.step):
            for line in summary.work_done(folder, steps, self.epochs_at(self.step), seconds):
                self._note(line)
        if self.signal:
            place = f" at step {self.step:,}" if self.step else ""
            self._note(
                f"Stopped{place}. To resume, run this again, or: llmhip train -o {as_word(folder.path)}"
            )
        if not (model := choose_model(folder.path)):
            if self.signal:
                return None
            raise UserError(why_no_model(folder.path))
        if "export" in settings and not self.signal:
            adapter = settings["export"] == "adapter" and bool(settings.get("lora"))
            self._note(export.export(folder, model.path, adapter))
        for line in summary.verdict(folder, model, settings):
            self._note(line)
        if self.shows_replies and steps and not self.signal:
            self._show_replies(model.path)
        if self.signal and model.path == folder.best and (latest := folder.latest_step()):
            self._note(f"The latest checkpoint is {folder.path}/model_{latest:08d}{model.path.suffix}.")
        for line in summary.next_commands(folder, settings):
            self._note(line)
        loss = summary.logged_at(folder, model.step).get("tel") if model.val_loss is None else model.val_loss
        return Run(folder.path, model.path, self.step, loss)

    def _show_replies(self, model: Path) -> None:
        """The run is finished, so nothing here may fail it, and Ctrl-C only skips this."""
        try:
            for text in replies.before_and_after(self.folder, model, self.settings):
                self._note(text)
        except KeyboardInterrupt:
            self._note("The replies were skipped.")
        except Exception as error:
            self._note(f"The run is complete, but no replies can be shown: {error}")
