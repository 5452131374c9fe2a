"""Files that would pass for training data: a run's own files, a model's, and settings."""

import json
import os
import re
from fnmatch import translate
from pathlib import Path

from llmhip._base.errors import UserError


def _any_of(*globs: str) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, globs)))


# A folder holds a model if it has both files of one of these pairs.
_MODEL_MARKS = (
    ("config.json", "model.safetensors"),
    ("config.json", "model.safetensors.index.json"),
    ("adapter_config.json", "adapter_model.safetensors"),
    ("vocab.json", "merges.txt"),
    ("tokenizer.json", "tokenizer_config.json"),
)
_MODEL_FILES = _any_of(
    "config*.json", "*_config.json", "*.index.json", "tokenizer.json", "vocab.json", "merges.txt",
    "added_tokens.json", "special_tokens_map.json", "chat_template.json", "modules.json",
    "[0-9]_*/config.json",
)  # fmt: skip
_CARD_HEADER = re.compile(rb"---\r?\n(?:(?!---).*\n)*?(?:library_name|pipeline_tag|base_model):")
_RUN_MARKS = ("train.lock", ".llmhip-train.json")  # the lock is there before any other file
_RUN_FILES = _any_of(
    "init/*", "data/*.bin", "data/sources.yaml", "tensorboard/*", "settings.yaml", "train.lock", "main.log",
    "events.log", "*.bin", "*.safetensors", "DONE_*",
)  # fmt: skip

_SETTINGS_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg")
_SETTINGS_KEY = re.compile(r"^[\"']?([\w-]+)[\"']?\s*[:=]", re.MULTILINE)
_OURS = "Give it with --config."
_OTHERS = "Give the data that it names as INPUT, and its model with --init."
# By keys at the top level. The first that fits is taken.
_SETTINGS_FILES = (
    ({"base_model", "datasets"}, "Axolotl", _OTHERS),
    ({"base_model", "task"}, "autotrain", _OURS),
    ({"model_name_or_path", "stage"}, "LLaMA-Factory", _OTHERS),
    ({"model_name_or_path", "dataset_name"}, "TRL", _OTHERS),
    ({"model", "dataset", "output_dir"}, "another trainer", _OTHERS),
    ({"init", "inputs"}, "llmhip", _OURS),
    ({"init", "learning_rate"}, "llmhip", _OURS),
)


def holds_a_model(folder: Path) -> bool:
    """Such as an export beside the notes, whose merges.txt would pass for one of them."""
    return any(all(os.access(folder / name, os.F_OK) for name in pair) for pair in _MODEL_MARKS)


def is_output(file: Path) -> bool:
    """Whether it is one of a run's or a model's own files. Data may lie in the same folder."""
    file = file.absolute()
    names = (file.name, "/".join(file.parts[-2:]))
    return any(
        (_RUN_FILES.match(name) and _holds_a_run(folder))
        or (_MODEL_FILES.match(name) and holds_a_model(folder))
        for name, folder in zip(names, file.parents, strict=False)
    ) or _is_model_card(file)


def _is_model_card(file: Path) -> bool:
    """The header tells it from the user's own README.md, which an export leaves in place."""
    if file.name != "README.md" or not holds_a_model(file.parent) or not file.is_file():
        return False
    with file.open("rb") as stream:
        return bool(_CARD_HEADER.match(stream.read(2**16)))


def _holds_a_run(folder: Path) -> bool:
    return any(os.access(folder / name, os.F_OK) for name in _RUN_MARKS)


def refuse_settings(file: Path, is_only_input: bool) -> None:
    """Many YAML files may be a corpus, but one alone is settings, whatever its keys."""
    is_json = file.suffix.lower() == ".json"
    if not ((is_json or file.suffix.lower() in _SETTINGS_SUFFIXES) and file.is_file()):
        return
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        start = stream.read(2**16)
    keys = {key.replace("-", "_") for key in (_json_keys if is_json else _SETTINGS_KEY.findall)(start)}
    as_text = "To learn its own text, give --format text."
    for telling, tool, way_out in _SETTINGS_FILES:
        if telling <= keys:
            raise UserError(f"{file}: is a settings file for {tool}, not training data. {way_out} {as_text}")
    if is_only_input and not is_json:
        raise UserError(
            f"{file}: looks like a settings file, not training data. If it is for llmhip, give it with "
            f"--config. If it holds records, save them as JSON Lines. {as_text}"
        )


def _json_keys(text: str) -> list[str]:
    try:
        return list(value) if isinstance(value := json.loads(text), dict) else []
    except (ValueError, RecursionError):  # it is longer than settings are, or its reader will name the fault
        return []
