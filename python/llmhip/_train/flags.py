"""The trainer's flags as settings: `--val-every 5` is `val_every: 5`."""

import os
from collections.abc import Mapping
from typing import Any

from llmhip._base.tasks import PAIR_TASKS

Settings = dict[str, Any]

# Handed on as they are, with their short names. A test holds this list to the trainer's --help.
PASSED = {
    "checkpoint_every": "-n", "keep_checkpoints": "-nk", "keep_every": "-nm",
    "pack": None, "tokens_per_step": "-d", "schedule": "-k", "warmup": "-u", "final_lr_fraction": "-q",
    "weight_decay": "-c", "skip_loss": "-sl", "skip_norm": "-sg", "optimizer": None, "seed": None,
    "beta2": None, "max_norm": None, "patience": None, "min_gain": None,
    "val_every": "-v", "val_batches": "-m", "hellaswag": None, "overfit": "-a", "dump_state": None,
    "sample_every": "-s", "sample_length": "-g", "prompt": None, "prompt_tokens": None,
    "temperature": None, "top_k": None, "top_p": None,
    "recompute": "-r", "slice": None, "head_chunk": None, "offload": None, "memory": None,
    "precision": None, "threads": None, "gpu_status_every": "-lg",
    "zero_stage": "-z", "collectives": None, "timeout": None,
    "master_weights": "-w", "tf32": "-f", "gelu_fusion": "-ge",
}  # fmt: skip
SWITCHES = ("plan", "profile")
# These have options of their own, as `train` needs their values.
SHARED = ("steps", "batch_size", "seq_len", "learning_rate", "device", "lora", "lora_alpha", "base_bits")
# A run does not remember what is asked for once, or lies outside its folder.
NOT_SAVED = ("out", "json", "dump_state", "hellaswag", *SWITCHES)
# What the trainer and other trainers call these, where the spelling gives no hint.
SYNONYMS = {
    "lora_r": "lora", "lora_rank": "lora", "load_in_4bit": "base_bits",
    "lr": "learning_rate", "block_size": "seq_len", "output": "out",
    "model": "init", "e": "init", "data": "inputs", "i": "inputs",
}  # fmt: skip


# Each gives a flag of the trainer's in other terms.
RELATIVE = {"accumulate": "tokens_per_step", "warmup_ratio": "warmup", "val_epochs": "val_every"}
# Each of a pair says what the other does, so the one that is given later takes its place.
_RIVALS = {"epochs": "steps", "val_data": "val_fraction", **RELATIVE}
_RIVALS |= {other: name for name, other in _RIVALS.items()}


def overlay(earlier: Settings, later: Settings) -> Settings:
    return {name: value for name, value in earlier.items() if _RIVALS.get(name) not in later} | later


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def trainer_flags(settings: Mapping[str, Any]) -> list[str]:
    valued = [name for name in (*SHARED, *PASSED) if name in settings]
    valued += ["task"] * (settings.get("task") in PAIR_TASKS)
    words = [word for name in valued for word in (flag(name), str(settings[name]))]
    words = [os.fsdecode(word.encode("utf-8", "surrogateescape")) for word in words]  # in any locale
    if "hellaswag" in settings:
        words += ["-h", "1"]
    return words + [flag(name) for name in SWITCHES if settings.get(name)]
