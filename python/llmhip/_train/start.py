"""--init: the model that a run starts from, and the tokenizer that goes with it."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

from llmhip._base.errors import UserError
from llmhip._base.files import staging
from llmhip._base.terminal import as_word
from llmhip._families import balance_asked_by
from llmhip._formats.adapters import Adapted, Adapters, Lora, is_among, write_adapters
from llmhip._formats.model import Model
from llmhip._formats.model_file import read_model, suffix_for
from llmhip._formats.tensor_table import ALL_LINEAR
from llmhip._formats.tokenizer import (
    GPT2_VOCAB,
    MODEL_TOKENIZER,
    Tokenizer,
    byte_tokenizer,
    read_tokenizer,
    write_tokenizer,
)
from llmhip._models.descriptors import descriptor_of, is_descriptor
from llmhip._models.sources import BASE_NAME, Loaded, name_for_transformers, to_lie_beside
from llmhip._settings import Settings, flag, trainer_flags
from llmhip._tasks import task_of
from llmhip._tasks.task import SEQ_LEN, Start
from llmhip._tokenizers.embedders import Embedder, embedder_of
from llmhip._tokenizers.hf_tokenizer import named_tokenizer
from llmhip._train.folder import RunFolder
from llmhip._train.shared_model import SharedModel
from llmhip._trainer import ask
from llmhip._weights.lora_targets import Targets
from llmhip._weights.names import Names


def model_flags(init: str, run: RunFolder) -> list[str]:
    """For the trainer. A descriptor that names no vocabulary gets the tokenizer's."""
    if is_descriptor(init) and not run.first_model.exists():
        return ["-e", _with_vocab(descriptor_of(init), run.data_tokenizer())]
    if run.first_adapters.exists():
        return ["-e", str(run.first_adapters), "--base", str(run.first_model)]
    return ["-e", str(run.first_model)]


def require_device(trainer: Path, settings: Settings) -> None:
    """Better now than after an hour of tokenizing."""
    flags = trainer_flags({name: settings[name] for name in ("device", "precision") if name in settings})
    ask(trainer, "-e", "layers=1,channels=8,heads=1,vocab=8,context=8", "--plan", *flags)


def bring_in(loaded: Loaded, run: RunFolder, settings: Settings, shared: SharedModel) -> str:
    """Returns a summary for the user. Adapters add their settings, unless --lora 0 merges them."""
    model, tokenizer, origin, caveat = loaded
    adapted = model if isinstance(model, Adapted) and settings.get("lora") != 0 else None
    if not adapted:
        _require_lora_if_needed(settings)
    if isinstance(model, Adapted) and (not adapted or model.base_is_changed):
        shared.forget_source()
    if adapted:
        adapters = _with_targets(adapted, settings, origin)
        _take_settings(settings, adapters.settings, origin)
        model, name = adapted.base, adapted.base_name
    else:
        if "lora_targets" in settings:  # a wrong name is better found before the model is converted
            Targets(Names(model.config, model.origin)).for_trainer(settings["lora_targets"])
        name = None if isinstance(model, Adapted) else name_for_transformers(origin)
    with staging(run.init) as scratch:
        if name:
            (scratch / BASE_NAME).write_bytes(os.fsencode(name))
        if tokenizer:
            write_tokenizer(scratch / MODEL_TOKENIZER, to_lie_beside(tokenizer, model.config.vocab))
        first = scratch / f"model{suffix_for(model.config)}"
        with shared.writing(first, model) as fingerprint:
            if adapted:
                write_adapters(scratch / run.first_adapters.name, adapters, first)
            run.own.add(scratch, fingerprints={first: fingerprint})
    caveat = "\n".join([caveat, *task_of(settings).changes_to(tokenizer), *_unused_balance(model, settings)])
    source = (
        f"{adapted.base_origin}, with the adapters of {origin}"
        if adapted and not adapted.base_is_changed
        else origin
    )
    if shared.shared_with:
        source += f". It shares its disk space with {shared.shared_with}."
    return f"{run.first_model}: {model.parameters:,} parameters, from {source}\n{caveat.strip()}".strip()


def _unused_balance(model: Model, settings: Settings) -> list[str]:
    weight = balance_asked_by(model.origin) if model.origin and model.config.experts else 0
    if not weight or "balance" in settings:
        return []
    return [
        "Its config.json sets output_router_logits, which adds the experts' balancing loss in Transformers. "
        f"Here that loss is off. To train on text or chats with it, add --balance {weight:g}."
    ]


def _require_lora_if_needed(settings: Settings) -> None:
    asked = ["--base-bits 4"] if settings.get("base_bits") == 4 else []
    asked += [flag(name) for name in ("lora_alpha", "lora_targets") if name in settings]
    if asked and not settings.get("lora"):
        raise UserError(f"{asked[0]}: is for a frozen model with adapters. Add --lora 16.", 2)


def trainers_targets(settings: Settings, run: RunFolder) -> str:
    """--lora-targets, in the trainer's names."""
    if run.first_model.exists():
        model = read_model(run.first_model)
        targets = Targets(Names(model.config, model.origin))
    else:
        targets = Targets.of_new_model(descriptor_of(settings["init"]))
    return targets.for_trainer(settings["lora_targets"])


def _with_targets(model: Adapted, settings: Settings, origin: str) -> Adapters:
    """Its own, unless the user names others. None that has learned something is dropped."""
    adapters, targets = model.adapters, Targets(Names(model.config, model.origin))
    if "lora_targets" not in settings:
        if (own := adapters.settings.lora_targets) != ALL_LINEAR:
            settings["lora_targets"] = targets.for_user(own)
        return adapters
    chosen = targets.for_trainer(settings["lora_targets"])
    if lost := [target for target in adapters.trained_targets if not is_among(target, chosen)]:
        raise UserError(
            f"--lora-targets: leaves out {targets.for_user(','.join(lost))}, which the adapters of {origin} "
            f"have trained. Name them too, or start from their merged model: "
            f"llmhip convert {as_word(Path(origin))} merged"
        )
    return adapters.on(chosen)


def _take_settings(settings: Settings, own: Lora, origin: str) -> None:
    for name in ("lora", "lora_alpha", "base_bits"):
        value = getattr(own, name)
        if settings.setdefault(name, value) != value and name != "base_bits":
            raise UserError(
                f"{flag(name)} {settings[name]:g}: the adapters of {origin} have {value:g}. Leave the "
                "option out to train on with them, or start from their merged model: "
                f"llmhip convert {as_word(Path(origin))} merged"
            )


def describe(settings: Settings, run: RunFolder, trainer: Path) -> tuple[Start, Tokenizer]:
    init = settings["init"]
    if is_descriptor(init):
        shape, tokenizer = _new_model(descriptor_of(init), settings.get("tokenizer"), trainer)
        if "lora_targets" in settings:  # a wrong name is better found before the data is prepared
            trainers_targets(settings, run)
    else:
        shape, tokenizer = _pretrained_model(init, settings, run.first_model)
    tokenizer = task_of(settings).take_tokenizer(tokenizer)
    return shape._replace(longest_text=(embedder_of(tokenizer) or Embedder()).max_length), tokenizer


def _new_model(descriptor: str, tokenizer_name: str | None, trainer: Path) -> tuple[Start, Tokenizer]:
    _count_parameters(descriptor, trainer)  # the trainer checks the spelling
    sizes = {name: int(size) for name, size in re.findall(r"\b(vocab|context)=([^,]+)", descriptor)}
    fits_gpt2 = sizes.get("vocab", GPT2_VOCAB) >= GPT2_VOCAB
    tokenizer = named_tokenizer(tokenizer_name or ("gpt2" if fits_gpt2 else "bytes"))
    if "vocab" in sizes:
        _require_room(descriptor, sizes["vocab"], tokenizer)
    parameters = _count_parameters(_with_vocab(descriptor, tokenizer), trainer)
    context = sizes.get("context", SEQ_LEN)  # no named model's is shorter
    return Start(parameters, context, pretrained=False), tokenizer


def _pretrained_model(init: str, settings: Settings, path: Path) -> tuple[Start, Tokenizer]:
    """`path` is what `init` was converted to."""
    model, tokenizer_name = read_model(path), settings.get("tokenizer")
    model.config.require_task(settings.get("task"), init)
    model.config.require_context(settings.get("seq_len"), init)
    if path.with_name(MODEL_TOKENIZER).exists():
        tokenizer = replace(read_tokenizer(path.with_name(MODEL_TOKENIZER)), model_vocab=0)
        if tokenizer_name and named_tokenizer(tokenizer_name).pieces != tokenizer.pieces:
            raise UserError(
                f"--tokenizer {tokenizer_name}: is not the tokenizer of {init}. Leave the option out."
            )
    elif tokenizer_name or model.config.vocab == len(byte_tokenizer().pieces):
        tokenizer = named_tokenizer(tokenizer_name or "bytes")
    else:
        raise UserError(f"{init}: came with no tokenizer. Name the one it was trained with in --tokenizer.")
    _require_room(init, model.config.vocab, tokenizer)
    return Start(model.parameters, model.config.context, pretrained=True), tokenizer


def _with_vocab(descriptor: str, tokenizer: Tokenizer) -> str:
    return descriptor if "vocab=" in descriptor else f"{descriptor},vocab={len(tokenizer.pieces)}"


def _require_room(init: str, vocab: int, tokenizer: Tokenizer) -> None:
    if not tokenizer.fits(vocab):
        raise UserError(
            f"{init}: has a vocabulary of {vocab:,}, but the tokenizer has {len(tokenizer.pieces):,} tokens. "
            "Change --init or --tokenizer."
        )


def _count_parameters(descriptor: str, trainer: Path) -> int:
    plan = ["--plan", "--json", "--memory", "1000TiB", "--precision", "fp32"]  # on a card that is not there
    try:
        return int(json.loads(ask(trainer, "-e", descriptor, *plan))["weight_bytes"]) // 4
    except UserError as error:
        raise UserError("--init " + str(error)) from error
