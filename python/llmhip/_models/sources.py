"""Finds the model and the tokenizer that a user's name for a model stands for."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from llmhip._base.errors import UserError
from llmhip._base.files import blocks_of
from llmhip._base.hub import pinned
from llmhip._formats.adapters import (
    Adapted,
    Lora,
    adapt,
    base_beside,
    find_base,
    holds_adapters,
    read_adapters,
)
from llmhip._formats.model import Config, Model, require_finite
from llmhip._formats.model_file import (
    SUFFIXES,
    read_described,
    read_model,
    read_passthrough,
    read_tokenizer_inside,
    require_undamaged,
)
from llmhip._formats.run_log import LOG_NAME
from llmhip._formats.tokenizer import DATA_TOKENIZER, GPT2_VOCAB, MODEL_TOKENIZER, Tokenizer, read_tokenizer
from llmhip._models.runs import model_of_run
from llmhip._tokenizers.hf_tokenizer import named_tokenizer, read_hf_tokenizer
from llmhip._tokenizers.tokenizer_files import GENERATION, MODEL_IDS
from llmhip._weights.hf_model import read_hf_config, read_hf_model, says_bf16
from llmhip._weights.names import Names
from llmhip._weights.nanogpt import read_nanogpt
from llmhip._weights.peft_folder import CONFIG as PEFT_CONFIG
from llmhip._weights.peft_folder import Described, describe_peft_folder
from llmhip._weights.peft_import import read_peft_folder
from llmhip._weights.peft_modules import Modules

GGUF = ".gguf"
BASE_NAME = "name.txt"  # beside a run's first model: its folder, or its hub name and commit
_FIRST_MODEL = "init/model.safetensors"
_NANOGPT_SUFFIXES = (".pt", ".pth")
_GPT2_VOCABS = (GPT2_VOCAB, 50304)  # nanoGPT rounds it up
_EXACT_GELU = "nanoGPT computes GELU exactly and the trainer through tanh, so the logits differ slightly."


class Loaded(NamedTuple):
    model: Model
    tokenizer: Tokenizer | None
    origin: str  # the file, folder or pinned hub name that held the weights
    caveat: str = ""


class Outline(NamedTuple):
    config: Config
    in_bf16: bool  # its matrices, or those of its base
    lora: Lora | None = None
    origin: dict[str, Any] | None = None  # its config.json, or that of its base


IsChecked = Callable[[str], bool]
Note = Callable[[str], None]


def load(source: str, is_checked: IsChecked = lambda _: False, note_unused: Note = lambda _: None) -> Loaded:
    """`source` is a model file, a GGUF file, a run, nanoGPT's file, a Hugging Face folder or a hub name.

    Any may hold adapters, and then the model is an `Adapted`. `is_checked` is asked about the origin of
    the whole model before that is opened, and may save the pass over its weights that looks for damage.
    `note_unused` is told of a GGUF file's unused settings, for a command that prints no other caveat.
    """
    path = _single_file(Path(source))
    if path:
        return (
            _load_adapters(path, is_checked)
            if holds_adapters(path)
            else _load_file(path, is_checked, note_unused)
        )
    described = describe_peft_folder(source := pinned(source))
    return _load_peft_folder(source, described, is_checked) if described else _load_folder(source, is_checked)


def _load_folder(source: str, is_checked: IsChecked) -> Loaded:
    is_sound, model = is_checked(source), read_hf_model(source)
    if not is_sound:
        require_finite(model.weights, source)
    return Loaded(model, read_hf_tokenizer(source), source)


def _load_file(path: Path, is_checked: IsChecked, note_unused: Note = lambda _: None) -> Loaded:
    is_sound, from_nanogpt = is_checked(str(path)), path.suffix.lower() in _NANOGPT_SUFFIXES
    if is_gguf(path):
        return _load_gguf(path, note_unused)
    model = read_nanogpt(path) if from_nanogpt else read_model(path)
    if not is_sound:
        require_finite(model.weights, str(path))
    if not is_sound and not from_nanogpt:
        require_undamaged(path)
    if not from_nanogpt:
        model = _with_passthrough_of_run(model, path)
    tokenizer = _tokenizer_of_file(path, model.config.vocab)
    return Loaded(model, tokenizer, str(path), _EXACT_GELU if from_nanogpt else "")


def is_gguf(path: Path) -> bool:
    """By its name or its start, as Ollama keeps its models under their hashes."""
    return path.suffix.lower() == GGUF or (path.is_file() and next(blocks_of(path), b"").startswith(b"GGUF"))


def _load_gguf(path: Path, note_unused: Note = lambda _: None) -> Loaded:
    from llmhip._gguf.read import read_gguf  # here, so that no other model imports gguf

    model, tokenizer, unused, rounding = read_gguf(path)
    if unused:
        note_unused(unused)
    return Loaded(model, tokenizer, str(path), f"{unused}\n{rounding}".strip())


def _with_passthrough_of_run(model: Model, path: Path) -> Model:
    """The trainer writes only what it trains. The rest is in the model that the run started from."""
    first = path.parent / _FIRST_MODEL
    if model.passthrough or not model.origin or not first.is_file():
        return model
    with suppress(UserError):  # the trained model is whole without it
        if read_described(first)[1] == model.origin:
            return replace(model, passthrough=read_passthrough(first))
    return model


def _tokenizer_of_file(path: Path, vocab: int) -> Tokenizer | None:
    if is_gguf(path):
        return _load_gguf(path).tokenizer
    return read_tokenizer_inside(path) or _tokenizer_for(path, vocab)


def tokenizer_of_base(model: Adapted) -> Tokenizer | None:
    path = _single_file(Path(model.base_origin))
    return _tokenizer_of_file(path, model.config.vocab) if path else read_hf_tokenizer(model.base_origin)


def _load_adapters(path: Path, is_checked: IsChecked) -> Loaded:
    adapters = read_adapters(path)
    require_finite(adapters.weights, str(path))
    require_undamaged(path)
    base = _load_file(find_base(path), is_checked)
    model = adapt(base.model, adapters, base.origin, recorded_name(Path(base.origin)))
    in_run = path.with_name(DATA_TOKENIZER).exists()  # whose own may have gained a template
    return Loaded(model, (in_run and _tokenizer_for(path, model.config.vocab)) or base.tokenizer, str(path))


def recorded_name(first_model: Path) -> str | None:
    name = first_model.with_name(BASE_NAME)
    return os.fsdecode(name.read_bytes()) if name.exists() else None


def _load_peft_folder(source: str, described: Described, is_checked: IsChecked) -> Loaded:
    with _naming_the_adapters(source):
        path = _single_file(Path(described.base))
        base = _load_file(path, is_checked) if path else _load_folder(pinned(described.base), is_checked)
    adapters, changed_base, caveats = read_peft_folder(source, base.model, described)
    require_finite(adapters.weights, source)
    tokenizer = read_hf_tokenizer(source) or base.tokenizer
    if tokenizer and base.tokenizer:  # stop tokens are in the model's files, not the tokenizer's
        kept = {
            name: base.tokenizer.files[name]
            for name in (GENERATION, MODEL_IDS)
            if name in base.tokenizer.files
        }
        tokenizer = replace(tokenizer, files=kept | tokenizer.files)
    if changed_base:
        model = replace(adapt(changed_base, adapters, source, None), base_is_changed=True)
    else:
        model = adapt(base.model, adapters, base.origin, name_for_transformers(base.origin))
    return Loaded(model, tokenizer, source, "\n".join(filter(None, [described.caveat, *caveats])))


@contextmanager
def _naming_the_adapters(source: str) -> Iterator[None]:
    try:
        yield
    except (UserError, FileNotFoundError) as error:
        raise UserError(
            f"{source}: its base model cannot be used. {error}\n"
            f"To use another copy of it, change base_model_name_or_path and any revision in {PEFT_CONFIG}."
        ) from error


def name_for_transformers(origin: str) -> str | None:
    """From anywhere. It cannot load a single file."""
    path = Path(origin)
    return None if path.is_file() else str(path.resolve()) if path.is_dir() else origin


def describe_source(source: str) -> Outline:
    """What `load` would give, from headers alone."""
    if Path(source).name in ("config.json", PEFT_CONFIG):
        source = str(Path(source).parent)
    path = _single_file(Path(source))
    if path and holds_adapters(path):
        adapters, base = read_adapters(path), base_beside(path)
        outline = _outline_of(str(base)) if base else Outline(adapters.config, False)
        return outline._replace(config=adapters.config, lora=adapters.settings)
    if not path and (described := describe_peft_folder(source := pinned(source))):
        with _naming_the_adapters(source):
            outline = _outline_of(described.base)
            names = Names(outline.config)
        return outline._replace(lora=Modules(source, described.options, names, f"{names.body}.").settings)
    return _outline_of(str(path or source))


def _outline_of(source: str) -> Outline:
    path = _single_file(Path(source))
    if path is None:
        config, settings = read_hf_config(source)
        return Outline(config, says_bf16(settings or {}), origin=settings)
    read = read_nanogpt if path.suffix.lower() in _NANOGPT_SUFFIXES else read_model
    model = _load_gguf(path).model if is_gguf(path) else read(path)
    return Outline(model.config, model.precision_of_matrices == "bf16", origin=model.origin)


def _single_file(path: Path) -> Path | None:
    if path.is_dir():
        found = model_of_run(path) or next(path.glob("ckpt.pt"), None)
        if not found and not any(path.glob("*config.json")) and (inside := sorted(path.glob(f"*{GGUF}"))):
            raise UserError(f"{path}: is a folder of GGUF files. Name one of them, such as {inside[0]}.")
        return found
    if (
        path.match("pytorch_model*.bin")
        or path.match("adapter_model.*")
        or path.name in ("config.json", PEFT_CONFIG)
    ):
        raise UserError(f"{path}: is one part of a Hugging Face model. Give its folder, {path.parent}.")
    if path.exists() or path.suffix.lower() in (*SUFFIXES, GGUF, *_NANOGPT_SUFFIXES):
        path.stat()  # a missing file is named before PyTorch is asked for
        return path
    return None


def to_lie_beside(tokenizer: Tokenizer, vocab: int) -> Tokenizer:
    """Marked as that model's, if its size would not tell."""
    return replace(tokenizer, model_vocab=0 if _is_rounded_up(tokenizer, vocab) else vocab)


def _is_rounded_up(tokenizer: Tokenizer, vocab: int) -> bool:
    return 0 <= vocab - len(tokenizer.pieces) < 128


def _tokenizer_for(model_file: Path, vocab: int) -> Tokenizer | None:
    """A tokenizer of another size belongs to something else, unless the trainer or `convert` put it there."""
    in_run = model_file.with_name(LOG_NAME).exists()
    for name in (DATA_TOKENIZER, MODEL_TOKENIZER)[:: 1 if in_run else -1]:
        if model_file.with_name(name).exists():
            tokenizer = read_tokenizer(model_file.with_name(name))
            is_the_runs = in_run and name == DATA_TOKENIZER and tokenizer.fits(vocab)
            if is_the_runs or tokenizer.model_vocab == vocab or _is_rounded_up(tokenizer, vocab):
                return replace(tokenizer, model_vocab=0)
    return named_tokenizer("gpt2") if vocab in _GPT2_VOCABS else None
