"""Makes any model ready for the trainer to run forward, which is how `sample` and `eval` compute."""

import os
import tempfile
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from llmhip import _build
from llmhip._base.errors import UserError
from llmhip._formats.header import format_of
from llmhip._formats.model import Config, Precision
from llmhip._formats.model_file import SAFETENSORS, is_safetensors, suffix_for, write_model
from llmhip._formats.tokenizer import DATA_TOKENIZER, Tokenizer
from llmhip._models.sources import load
from llmhip._trainer import Event, stream_events, trainer_command

_MODEL_STEM = "llmhip-model"


@dataclass(frozen=True)
class Runner:
    origin: str
    config: Config
    own_tokenizer: Tokenizer | None
    device: str
    precision: Precision | None
    scratch: Path  # the trainer's working folder, where none of its default files can lie
    model_file: str  # in there

    @property
    def tokenizer(self) -> Tokenizer:
        if self.own_tokenizer is None:
            raise UserError(
                f"{self.origin}: came with no tokenizer that fits its {self.config.vocab:,} ids. Put the "
                f"{DATA_TOKENIZER} of its data beside the file, or tokenizer.json in a Hugging Face folder."
            )
        return self.own_tokenizer

    @cached_property
    def trainer(self) -> Path:
        return _build.trainer(self.device)

    def require_in_vocabulary(self, highest_id: int, name: object) -> None:
        if highest_id >= self.config.vocab:
            raise UserError(
                f"{name}: has token {highest_id}, but {self.origin} knows only {self.config.vocab:,}. "
                "Use the tokenizer that the model was trained with."
            )

    def command(self, flags: Mapping[str, object], *switches: str) -> list[str]:
        """To be run in `scratch`."""
        fixed = {
            "-e": self.model_file,
            "-x": 0,
            "--device": self.device,
            "--precision": self.precision,
        }
        return [*trainer_command(self.trainer, {**fixed, **flags}), *switches]

    def events(self, flags: Mapping[str, object], *switches: str) -> Generator[Event, None, None]:
        with self.naming_the_origin():
            yield from stream_events(self.command(flags, *switches), self.scratch)

    @contextmanager
    def naming_the_origin(self) -> Iterator[None]:
        """In the trainer's errors, in place of the name that it was given."""
        try:
            yield
        except UserError as error:
            raise UserError(str(error).replace(self.model_file, self.origin), error.status) from error


@contextmanager
def open_runner(source: str | Path, device: str, precision: Precision | None = None) -> Iterator[Runner]:
    model, tokenizer, origin, _ = load(str(source))
    path = Path(origin)
    is_model_file = path.is_file() and (is_safetensors(path) or format_of(path))
    name = _MODEL_STEM + (SAFETENSORS if is_safetensors(path) else suffix_for(model.config))
    # The trainer reads the model through a file held open here. So a run in progress can replace or prune
    # its own, and a converted one has no name under which a kill could leave it behind.
    with (
        tempfile.TemporaryDirectory(prefix="llmhip-") as folder,
        path.open("rb") if is_model_file else tempfile.TemporaryFile() as held,
    ):
        scratch = Path(folder)
        (scratch / name).symlink_to(f"/proc/{os.getpid()}/fd/{held.fileno()}")
        if not is_model_file:
            write_model(scratch / name, model, model.precision)
        runner = Runner(origin, model.config, tokenizer, device, precision, scratch, name)
        del model  # the trainer is about to hold its own copy
        yield runner
