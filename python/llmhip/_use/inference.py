"""Makes any model ready for the trainer to run forward, which is how `sample`, `chat` and `eval` compute."""

import os
import subprocess
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from llmhip import _build
from llmhip._base.errors import UserError
from llmhip._base.files import writing_temporary_files
from llmhip._base.scratch import temporary_folder
from llmhip._base.terminal import as_word, print_note
from llmhip._formats.adapters import Adapted, write_adapters
from llmhip._formats.header import format_of
from llmhip._formats.model import Config, Model, Precision
from llmhip._formats.model_file import LLM_C, SAFETENSORS, is_safetensors
from llmhip._formats.tokenizer import DATA_TOKENIZER, Tokenizer, write_tokenizer
from llmhip._models.runs import model_of_run
from llmhip._models.sources import load
from llmhip._settings import flag
from llmhip._tokenizers.embedders import embedder_of
from llmhip._tokenizers.tokenizer_files import TokenizerFiles
from llmhip._trainer import Event, stream_events, trainer_command
from llmhip._use.weight_pipe import WeightPipe

_MODEL_STEM = "llmhip-model"


class Computing(NamedTuple):
    """Where and how a model runs. None leaves a choice to the trainer."""

    device: str = "auto"
    precision: Precision | None = None
    base_bits: int | None = None
    threads: int | None = None

    @classmethod
    def taken_from(cls, settings: dict[str, Any]) -> "Computing":
        return cls(**{name: settings.pop(name) for name in cls._fields if name in settings})


@dataclass(frozen=True)
class Runner:
    origin: str
    config: Config
    own_tokenizer: Tokenizer | None
    computing: Computing
    scratch: Path  # the trainer's working folder, where none of its default files can lie
    model: str  # a file in there, or a descriptor
    piped: Model | None  # the model, or the base of its adapters, if the trainer cannot read that from a file
    weights_origin: str  # of that
    pipes: list[WeightPipe] = field(default_factory=list)  # one for each start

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
        return _build.trainer(self.computing.device)

    @cached_property
    def start_token(self) -> int | None:
        """Such as <bos>, which must begin each window. The header of a stored tokenizer may not name it."""
        own = self.own_tokenizer
        if own is None or not (own.files and own.is_unlike_gpt2):
            return None
        return TokenizerFiles(own.files).start_token if own.start_token is None else own.start_token

    def start_token_flags(self) -> dict[str, object]:
        if (start := self.start_token) is None:
            return {}
        own, path = self.tokenizer, self.scratch / "with_start_token.bin"
        write_tokenizer(path, Tokenizer(own.pieces, own.end_of_text, added=own.added, start_token=start))
        return {"--tokenizer": path}

    def require_context(self, seq_len: int | None) -> None:
        if seq_len and self.config.is_too_long(seq_len):
            most = self.config.context
            raise UserError(f"--seq-len {seq_len}: {self.origin} reads at most {most:,} tokens. Lower it.")

    def require_in_vocabulary(self, highest_id: int, name: object) -> None:
        if highest_id >= self.config.vocab:
            raise UserError(
                f"{name}: has token {highest_id}, but {self.origin} knows only {self.config.vocab:,}. "
                "Use the tokenizer that the model was trained with."
            )

    def command(self, flags: Mapping[str, object], *switches: str) -> list[str]:
        """To be run once, in `scratch`."""
        fixed = {"-e": self.model, "-x": 0} | {flag(name): x for name, x in self.computing._asdict().items()}
        return [*trainer_command(self.trainer, {**fixed, **flags}), *self._pipe_flags(), *switches]

    def _pipe_flags(self) -> list[str]:
        if not self.piped:
            return []
        precision, descriptor = self.piped.precision_of_matrices, self.piped.config.descriptor
        self.pipes.append(pipe := WeightPipe(self.piped, precision))
        base = ["--base", descriptor] * (self.model != descriptor)
        return ["--weights", pipe.path, *base, *["--stored-in-bf16"] * (precision == "bf16")]

    def events(
        self, flags: Mapping[str, object], *switches: str, stdin: int = subprocess.DEVNULL
    ) -> Generator[Event, None, None]:
        with self.naming_the_origin():
            yield from stream_events(self.command(flags, *switches), self.scratch, stdin)

    @contextmanager
    def naming_the_origin(self) -> Iterator[None]:
        """In the trainer's errors, in place of the name that it was given."""
        try:
            yield
        except UserError as error:
            message = str(error).replace(self.model, self.origin)
            for pipe in self.pipes[-1:]:
                if pipe.failure:
                    raise pipe.failure from error
                message = message.replace(pipe.path, self.weights_origin)
            raise UserError(message, error.status) from error


@contextmanager
def open_runner(
    source: str | Path,
    computing: Computing,
    *,
    as_embedder: bool = False,
    note: Callable[[str], None] = print_note,
) -> Iterator[Runner]:
    model, tokenizer, origin, _ = load(
        str(model_of_run(Path(source), note) or source), _is_checked_by_trainer, note
    )
    if embedder_of(tokenizer) and not as_embedder:
        raise UserError(
            f"{source}: is an embedder, which turns texts into vectors and cannot generate text. "
            f"Use: llmhip embed {as_word(Path(source))} FILE"
        )
    with writing_temporary_files(), ExitStack() as held:  # also for what the caller puts in `scratch`
        folder = held.enter_context(temporary_folder())
        name, piped = _hand_over(held, folder, model, Path(origin))
        weights_origin = model.base_origin if isinstance(model, Adapted) else origin
        runner = Runner(origin, model.config, tokenizer, computing, folder, name, piped, weights_origin)
        try:
            yield runner
        finally:
            for pipe in runner.pipes:
                pipe.close()


def _is_checked_by_trainer(origin: str) -> bool:
    """It looks for damage as it reads, but a .bin may have its checksum in a file that it is not given."""
    return Path(origin).suffix.lower() != LLM_C


def _hand_over(held: ExitStack, folder: Path, model: Model, origin: Path) -> tuple[str, Model | None]:
    """The trainer's -e, and what is to be piped. Adapters stay apart from their base, as in training."""
    path = folder / (_MODEL_STEM + SAFETENSORS)
    if isinstance(model, Adapted):
        write_adapters(path, model.adapters, Path(os.devnull))  # a piped base has no checksum
        return path.name, model.base
    if not (origin.is_file() and (is_safetensors(origin) or format_of(origin))):
        return model.config.descriptor, model
    # It is read through a file held open here, so that a run in progress can replace or prune its own.
    path, file = (
        path if is_safetensors(origin) else path.with_suffix(LLM_C),
        held.enter_context(origin.open("rb")),
    )
    path.symlink_to(f"/proc/{os.getpid()}/fd/{file.fileno()}")
    return path.name, None
