"""Finds the model and the tokenizer that a user's name for a model stands for."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from llmhip._errors import UserError
from llmhip._hf_model import read_hf_model
from llmhip._hf_tokenizer import named_tokenizer, read_hf_tokenizer
from llmhip._model import Model, read_model, require_finite, require_undamaged
from llmhip._nanogpt import read_nanogpt
from llmhip._run_log import LOG_NAME
from llmhip._tokenizer import DATA_TOKENIZER, GPT2_VOCAB, MODEL_TOKENIZER, Tokenizer, read_tokenizer

BEST_MODEL = "best.bin"
_NANOGPT_SUFFIXES = (".pt", ".pth")
_GPT2_VOCABS = (GPT2_VOCAB, 50304)  # nanoGPT rounds it up
_EXACT_GELU = "nanoGPT computes GELU exactly and the trainer through tanh, so the logits differ slightly."


class Loaded(NamedTuple):
    model: Model
    tokenizer: Tokenizer | None
    origin: str  # the file, folder or hub name that held the weights
    caveat: str = ""


def load(source: str) -> Loaded:
    """`source` is a model file, a run folder, a nanoGPT checkpoint, a Hugging Face folder or a hub name."""
    path = _single_file(Path(source))
    if path is None:
        model = read_hf_model(source)
        require_finite(model, source)
        return Loaded(model, read_hf_tokenizer(source), source)
    from_nanogpt = path.suffix.lower() in _NANOGPT_SUFFIXES
    model = read_nanogpt(path) if from_nanogpt else read_model(path)
    require_finite(model, str(path))
    if not from_nanogpt:
        require_undamaged(path)
    tokenizer = _tokenizer_for(path, model.config.vocab)
    return Loaded(model, tokenizer, str(path), _EXACT_GELU if from_nanogpt else "")


def numbered_models(run: Path) -> list[Path]:
    """From the earliest step to the latest."""
    return sorted(run.glob(f"model_{'[0-9]' * 8}.bin"))


def checkpoint_steps(run: Path) -> list[int]:
    """Of those that are marked as whole."""
    return sorted(int(path.name[-8:]) for path in run.glob(f"DONE_{'[0-9]' * 8}"))


def model_of_run(run: Path) -> Path | None:
    return run / BEST_MODEL if (run / BEST_MODEL).exists() else max(numbered_models(run), default=None)


def _single_file(path: Path) -> Path | None:
    if path.is_dir():
        return model_of_run(path) or next(path.glob("ckpt.pt"), None)
    if path.suffix == ".safetensors" or path.match("pytorch_model*.bin") or path.name == "config.json":
        raise UserError(f"{path}: is one part of a Hugging Face model. Give its folder, {path.parent}.")
    if path.exists() or path.suffix.lower() in (".bin", *_NANOGPT_SUFFIXES):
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
            is_the_runs = in_run and name == DATA_TOKENIZER and len(tokenizer.pieces) <= vocab
            if is_the_runs or tokenizer.model_vocab == vocab or _is_rounded_up(tokenizer, vocab):
                return replace(tokenizer, model_vocab=0)
    return named_tokenizer("gpt2") if vocab in _GPT2_VOCABS else None
