"""`llmhip plan`: whether a job fits, from a model's config alone."""

import json
import subprocess
from typing import Any

from llmhip import _build
from llmhip._models.descriptors import descriptor_of, is_descriptor
from llmhip._models.sources import describe_source
from llmhip._settings import trainer_flags
from llmhip._tasks import task_of
from llmhip._trainer import ask, refusal
from llmhip._weights.lora_targets import Targets
from llmhip._weights.names import Names


def plan(model: str, flags: dict[str, Any], as_json: bool) -> None:
    """The trainer prints it."""
    ask(*_command(model, flags), *["--json"] * as_json, in_view=True)


def plan_as_object(model: str, flags: dict[str, Any]) -> dict[str, Any]:
    """Also if the job does not fit, which the trainer's exit status calls a failure."""
    result = subprocess.run(
        [*_command(model, flags), "--json"], capture_output=True, encoding="utf-8", errors="replace"
    )
    if answers := [line for line in result.stdout.splitlines() if line.startswith("{")]:
        return dict(json.loads(answers[-1]))
    raise refusal(result)


def _command(model: str, flags: dict[str, Any]) -> list[str]:
    """A card that --memory stands for needs no GPU toolchain."""
    trainer = _build.trainer("cpu" if flags["memory"] else flags["device"])
    outline = None if is_descriptor(model) else describe_source(model)
    descriptor = outline.config.descriptor if outline else descriptor_of(model)
    task = task_of(flags)
    given = {name: value for name, value in flags.items() if value is not None}
    given.setdefault("batch_size", task.usual_batch)
    given.setdefault("precision", "auto")
    if "lora_targets" in given:
        targets = (
            Targets(Names(outline.config, outline.origin)) if outline else Targets.of_new_model(descriptor)
        )
        given["lora_targets"] = targets.for_trainer(given["lora_targets"])
    if outline and outline.lora and given.get("lora") != 0:
        given = outline.lora._asdict() | given
    if outline:
        outline.config.require_task(given.get("task"), model)
        outline.config.require_context(given.get("seq_len"), model)
    words = [*task.flags, *trainer_flags(given), "-pn", str(flags["gpus"])]
    words += ["--stored-in-bf16"] if outline and outline.in_bf16 else []
    return [str(trainer), "--plan", "-e", descriptor, *words]
