"""`llmhip convert`: reads a model with its tokenizer in one form and writes them in another."""

from pathlib import Path

from llmhip._errors import UserError
from llmhip._files import publish, refuse_to_replace, staging
from llmhip._hf_model import read_hf_model, write_hf_model
from llmhip._hf_tokenizer import named_tokenizer, read_hf_tokenizer, write_hf_tokenizer
from llmhip._model import Model, Precision, read_model, write_model
from llmhip._tokenizer import (
    DATA_TOKENIZER,
    GPT2_VOCAB,
    MODEL_TOKENIZER,
    Tokenizer,
    read_tokenizer,
    write_tokenizer,
)


def convert(source: str, destination: Path, precision: Precision) -> str:
    """Returns a summary for the user."""
    to_model_file = destination.suffix.lower() == ".bin"
    if not to_model_file and destination.is_dir() and any(destination.iterdir()):
        raise UserError(f"{destination}: is not empty. Give a new folder, or a name that ends in .bin.")

    if path := _model_file(source):
        source, model = str(path), read_model(path)
        tokenizer = _tokenizer_beside(path, model)
    else:
        model, tokenizer = read_hf_model(source), read_hf_tokenizer(source)

    (_save_model_file if to_model_file else _save_folder)(destination, model, tokenizer, precision)

    parameters = sum(values.size for values in model.weights.values())
    summary = f"{destination}: {parameters:,} parameters in {precision}, from {source}"
    if tokenizer is None:
        return f"{summary}\nNo tokenizer came with the model, so none was written."
    if to_model_file:
        return f"{summary}\n{destination.with_name(MODEL_TOKENIZER)}: {len(tokenizer.pieces):,} tokens"
    return summary


def _model_file(source: str) -> Path | None:
    """The .bin that `source` stands for: itself, or the newest in a run folder."""
    path = Path(source)
    if path.is_dir():
        return max(path.glob(f"model_{'[0-9]' * 8}.bin"), default=None)
    return path if path.exists() or path.suffix.lower() == ".bin" else None


def _tokenizer_beside(path: Path, model: Model) -> Tokenizer | None:
    vocab = model.config.vocab
    for name in (DATA_TOKENIZER, MODEL_TOKENIZER):
        if path.with_name(name).exists():
            tokenizer = read_tokenizer(path.with_name(name))
            # One of another size belongs to something else. A vocabulary may have been rounded up.
            if 0 <= vocab - len(tokenizer.pieces) < 128:
                return tokenizer
    return named_tokenizer("gpt2") if vocab == GPT2_VOCAB else None


def _save_model_file(path: Path, model: Model, tokenizer: Tokenizer | None, precision: Precision) -> None:
    with staging(path.parent) as scratch:
        write_model(scratch / path.name, model, precision)
        if tokenizer:
            if path.name == MODEL_TOKENIZER:
                raise UserError(f"{path}: is where the tokenizer goes. Give the model another name.")
            write_tokenizer(scratch / MODEL_TOKENIZER, tokenizer)
        for file in scratch.iterdir():
            refuse_to_replace(path.with_name(file.name), file)
        publish(scratch)


def _save_folder(folder: Path, model: Model, tokenizer: Tokenizer | None, precision: Precision) -> None:
    with staging(folder) as scratch:
        write_hf_model(scratch, model, precision, tokenizer.end_of_text if tokenizer else None)
        if tokenizer:
            write_hf_tokenizer(scratch, tokenizer, model.config.context)
        publish(scratch)
