"""`llmhip convert`: reads a model with its tokenizer in one form and writes them in another."""

from contextlib import suppress
from pathlib import Path
from typing import cast

from llmhip._base.errors import UserError
from llmhip._base.files import contents_of, publish, staging
from llmhip._base.terminal import as_word
from llmhip._formats.adapters import Adapted
from llmhip._formats.model import Model, Precision
from llmhip._formats.model_file import LLM_C, SUFFIXES, is_safetensors, write_model
from llmhip._formats.tokenizer import MODEL_TOKENIZER, Tokenizer, write_tokenizer
from llmhip._models.card import write_card
from llmhip._models.sources import GGUF, load, to_lie_beside, tokenizer_of_base
from llmhip._tokenizers.embedder_folder import MODULES
from llmhip._tokenizers.embedders import embedder_of
from llmhip._tokenizers.hf_tokenizer import (
    token_ids_for_config,
    with_files,
    without_idle_files,
    write_hf_tokenizer,
)
from llmhip._tokenizers.tokenizer_files import GENERATION, MODEL_IDS, TokenizerFiles
from llmhip._weights.fingerprint import fingerprint
from llmhip._weights.hf_model import caveat_for_export, precision_in_folder, read_hf_model, write_hf_model
from llmhip._weights.names import Names
from llmhip._weights.peft_export import write_peft_folder
from llmhip._weights.peft_folder import CONFIG as PEFT_CONFIG

_OTHER_FORMATS = (".pt", ".pth", ".onnx", ".zip")


def convert(source: str, destination: Path, precision: str | None = None, adapter: bool = False) -> str:
    """Returns a summary for the user. With no precision, a GGUF file is in fp16, and no other is rounded."""
    if adapter and destination.suffix.lower() in (*SUFFIXES, GGUF):
        raise UserError(
            f"{destination}: --adapter writes a PEFT folder. Name a folder, or leave the option out.", 2
        )
    if destination.suffix.lower() == GGUF:
        return _to_gguf(source, destination, precision or "fp16")
    if precision not in (None, "fp32", "bf16"):
        raise UserError(
            f"{destination}: only a GGUF file can be in {precision}. "
            "End the name in .gguf, or set '--precision' to fp32 or bf16.",
            status=2,
        )
    asked = cast(Precision | None, precision)
    return (
        _to_peft_folder(source, destination, asked or "fp32")
        if adapter
        else _to_trainable(source, destination, asked)
    )


def _headline(destination: Path, model: Model, precision: str, origin: str) -> str:
    merged = ", merged with its base" * isinstance(model, Adapted)
    return f"{destination}: {model.parameters:,} parameters in {precision}, from {origin}{merged}"


def _to_gguf(source: str, path: Path, precision: str) -> str:
    from llmhip._gguf.export import export_gguf  # here, so that no other conversion imports gguf

    if path.is_dir():
        raise UserError(f"{path}: is a folder. Move it, or give the GGUF file another name.")
    model, tokenizer, origin, caveat = load(source)
    advice = export_gguf(path, model, tokenizer, precision, origin)
    return "\n".join(filter(None, [_headline(path, model, precision, origin), caveat, *advice]))


def _require_empty(folder: Path) -> None:
    found = [path.name for path in contents_of(folder)]
    if "config.json" in found or PEFT_CONFIG in found:
        raise UserError(
            f"{folder}: already holds a model, perhaps from an earlier export, and convert never overwrites "
            "one. Remove that folder, or choose another name."
        )
    if found:
        raise UserError(
            f"{folder}: is not empty: it holds {found[0]}. "
            "Choose a new folder, or a file name that ends in .safetensors, .bin or .gguf."
        )


def _name_of_base(model: Adapted) -> str | None:
    """Unless it is a folder that has gone or changed since the run took its copy."""
    name = model.base_name
    if name and Path(name).is_absolute():
        with suppress(UserError, OSError):
            return (
                name
                if Path(name).is_dir() and fingerprint(read_hf_model(name)) == fingerprint(model.base)
                else None
            )
        return None
    return name


def _to_peft_folder(source: str, folder: Path, precision: Precision) -> str:
    _require_empty(folder)
    model, tokenizer, origin, _ = load(source)
    if not isinstance(model, Adapted):
        raise UserError(f"{origin}: has no adapters. Train with --lora 16, or leave out --adapter.")
    if model.base_is_changed:
        raise UserError(
            f"{origin}: adapts the experts' routing, which llmhip can only merge into the base. "
            "Use that PEFT folder as it is, or leave out --adapter."
        )
    name, (rank, _, base_bits, *_) = _name_of_base(model), model.adapters.settings
    base = name or str(Path(model.base_origin).resolve())
    with staging(folder) as scratch:
        write_peft_folder(scratch, model, base, precision, has_head=not embedder_of(tokenizer))
        if tokenizer:
            write_hf_tokenizer(scratch, tokenizer, model.config)
        write_card(scratch, model, tokenizer, origin, as_adapters=True)
        publish(scratch)
    lines = [f"{folder}: {model.adapters.parameters:,} parameters in adapters of rank {rank} for {base}"]
    if not name:
        lines.append(
            f"To load that base in Transformers, first: llmhip convert {as_word(Path(base))} base-model"
        )
    if (wrapper := Names(model.config, model.origin).wrapper) and not embedder_of(tokenizer):
        lines.append(f"Their names fit the class that {wrapper.loader} makes of that base.")
    if base_bits == 4 and model.config.experts:
        lines.append(
            "They were trained on that base in NF4, which Transformers cannot reproduce: it leaves the "
            "experts in 16 bits. For the model that was trained, leave out --adapter to merge them with it."
        )
    elif base_bits == 4:
        lines.append(
            "They were trained on that base in NF4. In Transformers, load it with load_in_4bit and "
            'bnb_4bit_quant_type="nf4", or leave out --adapter to merge them with it.'
        )
    if tokenizer and not embedder_of(tokenizer):
        lines += _stops_to_pass(tokenizer, tokenizer_of_base(model))
    return "\n".join(lines)


def _stops_to_pass(tokenizer: Tokenizer, of_base: Tokenizer | None) -> list[str]:
    """However it loads an adapter, Transformers reads the base's stop tokens, and never those beside it."""
    if not tokenizer.files:
        return []
    stop_ids = TokenizerFiles(tokenizer.files).stop_ids
    base = TokenizerFiles(with_files(of_base or tokenizer).files)
    known = base.listed_ids(GENERATION, "eos_token_id") or base.listed_ids(MODEL_IDS, "eos_token_id")
    if set(stop_ids) <= set(known or [base.end_of_text]):
        return []
    return [
        "Transformers takes an adapter's stop tokens from its base, which lacks some of this model's. Pass "
        f"eos_token_id={stop_ids} to generate() or the pipeline, or leave out --adapter to merge them."
    ]


def _to_trainable(source: str, destination: Path, precision: Precision | None) -> str:
    to_model_file = destination.suffix.lower() in SUFFIXES
    if not to_model_file:
        _require_empty(destination)

    model, tokenizer, origin, caveat = load(source)
    if destination.suffix.lower() == LLM_C:  # which has one type for all tensors
        precision = precision or model.precision
    if to_model_file:
        _save_model_file(destination, model, tokenizer, precision)
    else:
        _save_folder(destination, model, tokenizer, precision, origin)

    written = precision or (model.precision_of_matrices if to_model_file else precision_in_folder(model))
    lines = [_headline(destination, model, written, origin)]
    if destination.suffix.lower() in _OTHER_FORMATS:
        lines.append(f"It is a Hugging Face folder, not a {destination.suffix} file.")
    if tokenizer is None:
        lines.append("No tokenizer came with the model, so none was written.")
    elif to_model_file and not is_safetensors(destination):
        lines.append(f"{destination.with_name(MODEL_TOKENIZER)}: {len(tokenizer.pieces):,} tokens")
    elif not to_model_file and (export_caveat := caveat_for_export(model)):
        lines.append(export_caveat)
    if not to_model_file and (embedder := embedder_of(tokenizer)):
        lines.append(
            f"It is an embedder, which loads as SentenceTransformer({str(destination)!r})."
            if (destination / MODULES).exists()
            else f"The folder holds the model alone, without {embedder.unsupported}."
        )
    return "\n".join([*lines, caveat] if caveat else lines)


def _save_model_file(
    path: Path, model: Model, tokenizer: Tokenizer | None, precision: Precision | None
) -> None:
    with staging(path.parent, path.name) as scratch:
        write_model(scratch / path.name, model, precision, tokenizer)
        if tokenizer and not is_safetensors(path):
            if path.name == MODEL_TOKENIZER:
                raise UserError(f"{path}: is where the tokenizer goes. Give the model another name.")
            write_tokenizer(
                scratch / MODEL_TOKENIZER, to_lie_beside(without_idle_files(tokenizer), model.config.vocab)
            )
        publish(scratch)


def _save_folder(
    folder: Path, model: Model, tokenizer: Tokenizer | None, precision: Precision | None, origin: str
) -> None:
    with staging(folder) as scratch:
        write_hf_model(scratch, model, precision, token_ids_for_config(tokenizer) if tokenizer else {})
        if tokenizer:
            write_hf_tokenizer(scratch, tokenizer, model.config)
        write_card(scratch, model, tokenizer, origin)
        publish(scratch)
