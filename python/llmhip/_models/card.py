"""An export's model card. It may be published, so it holds no path and nothing from the training data."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import yaml

from llmhip._base.errors import UserError
from llmhip._base.hub import HubName
from llmhip._base.tasks import MEASURES, TaskName, is_void_at_start
from llmhip._chat.template import has_template
from llmhip._formats.adapters import Adapted
from llmhip._formats.model import Model
from llmhip._formats.model_file import read_best_score
from llmhip._formats.run_log import Series, read_log
from llmhip._formats.tokenizer import Tokenizer
from llmhip._models.runs import SETTINGS_NAME, is_in_run, model_named, numbered_models, step_of
from llmhip._models.sources import recorded_name
from llmhip._settings import Use, names_for
from llmhip._tokenizers.embedders import embedder_of
from llmhip._weights.names import Names
from llmhip._weights.peft_folder import CONFIG as PEFT_CONFIG

CARD = "README.md"
_PINNED = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?@[0-9a-f]{40}", re.ASCII)  # as only hub names are
# The only settings that are told in words. The others must be numbers.
_WORDS = ("task", "optimizer", "schedule", "lora_targets")
_SCORES = {"trl": "Training loss", "tel": "Validation loss"} | {
    key: f"Validation {name}" for key, name in MEASURES.items()
}


def write_card(
    folder: Path, model: Model, tokenizer: Tokenizer | None, origin: str, as_adapters: bool = False
) -> None:
    """`origin` is where the weights came from. If that is a run's file, the card describes the run."""
    step = _step_in_run(Path(origin))
    run = None if step is None else Path(origin).parent
    name = (
        model.base_name
        if isinstance(model, Adapted)
        else recorded_name(run / "init/model")
        if run
        else origin
    )
    base = HubName.parse(name) if name and _PINNED.fullmatch(name) else None
    settings = _settings_of(run) if run else {}
    is_embedder = _is_embedder(model, tokenizer)
    task = settings.get("task") if settings.get("task") in get_args(TaskName) else None

    library = "sentence-transformers" if is_embedder else "transformers"
    header = {
        "library_name": "peft" if as_adapters else library,
        "pipeline_tag": "sentence-similarity" if is_embedder else "text-generation",
        **({"base_model": base.repository} if base else {}),
        "tags": ["llmhip", *(["lora"] if isinstance(model, Adapted) else []), *([task] if task else [])],
    }
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        "# Model card",
        _summary(model, base, as_adapters, is_trained=bool(run)),
        f"## How to load it\n\n```python\n{_example(model, tokenizer, as_adapters)}\n```",
    ]
    if settings:
        sections.append(f"## Settings\n\n```yaml\n{yaml.safe_dump(settings, sort_keys=False)}```")
    if run and step and (table := _results(run, step, task)):
        sections.append(f"## Results\n\n{table}")
    (folder / CARD).write_text("\n\n".join(sections) + "\n", "utf-8")


def _is_embedder(model: Model, tokenizer: Tokenizer | None) -> bool:
    return bool(embedder_of(tokenizer) or model.config.bidirectional)


def _step_in_run(path: Path) -> int | None:
    """Or None, if no run saved that file."""
    if not is_in_run(path):
        return None
    if path in numbered_models(path.parent):
        return step_of(path)
    return (read_best_score(path)[0] or None) if path == model_named(path.with_name("best")) else None


def _settings_of(run: Path) -> dict[str, Any]:
    """Those that decided the weights. A file that cannot be read is no reason to refuse an export."""
    saved: dict[str, Any] = {}
    with suppress(OSError, ValueError, TypeError, yaml.YAMLError):
        saved = dict(yaml.safe_load((run / SETTINGS_NAME).read_bytes()))
    numbers = {*names_for(Use.STAGED), *names_for(Use.FIXED), "epochs"} - {*names_for(Use.READS), "init"}
    return {
        name: value
        for name, value in ({"task": "text"} | saved if saved else {}).items()
        if (name in numbers and isinstance(value, int | float))
        or (name in _WORDS and re.fullmatch(r"[\w.,-]+", str(value)))
    }


def _summary(model: Model, base: HubName | None, as_adapters: bool, is_trained: bool) -> str:
    what = f"A model of {model.parameters:,} parameters"
    if isinstance(model, Adapted):
        adapters = f"LoRA adapters of rank {model.adapters.settings.lora}"
        what = (
            f"{adapters} for {what.replace('A', 'a', 1)}"
            if as_adapters
            else f"{what}, with {adapters} merged in"
        )
    how = f"{what}, {'trained' if is_trained else 'converted'} with llmhip."
    if not base:
        local = (
            f"Their base is not from the hub: set `base_model_name_or_path` in `{PEFT_CONFIG}` to its folder."
        )
        return f"{how} {local}" if as_adapters else how
    link = f"[{base.repository}](https://huggingface.co/{base.repository})"
    return f"{how} Its base is {link}, at commit `{base.commit}`. That model's license applies."


def _example(model: Model, tokenizer: Tokenizer | None, as_adapters: bool) -> str:
    place = 'path = "."  # this folder, or its name on the hub'
    if _is_embedder(model, tokenizer):
        use = 'vectors = SentenceTransformer(path).encode(["A text", "Another text"])'
        return f"from sentence_transformers import SentenceTransformer\n\n{place}\n{use}"
    wrapper = Names(model.config, model.origin).wrapper if as_adapters or model.passthrough else None
    loader = wrapper.loader if wrapper else "AutoModelForCausalLM"
    lines = [f"from transformers import {loader}" + ", AutoTokenizer" * bool(tokenizer), "", place]
    lines.append(
        f"model = {loader}.from_pretrained(path)" + "  # needs peft, and loads the base too" * as_adapters
    )
    if not tokenizer:
        return "\n".join(lines)
    lines.append("tokenizer = AutoTokenizer.from_pretrained(path)")
    if has_template(tokenizer):
        lines.append('chat = [{"role": "user", "content": "Hello!"}]')
        call = "tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, "
    else:
        call = 'tokenizer("Once upon a time", '
    lines.append(f'inputs = {call}return_tensors="pt")')
    return "\n".join([*lines, "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=32)[0]))"])


def _results(run: Path, step: int, task: str | None) -> str:
    series: dict[str, Series] = {}
    with suppress(UserError):
        series = read_log(run).series
    rows = []
    for key, label in _SCORES.items():
        points = series.get(key, {})
        if is_void_at_start(task, key):
            points.pop(0, None)
        # A training loss is logged before its update, so under the number of the step before.
        values = points.get(0, math.nan), points.get(step - (key == "trl"), math.nan)
        if any(map(math.isfinite, values)):
            rows.append(" | ".join([label, *(f"{x:.4f}" if math.isfinite(x) else "" for x in values)]))
    head = f"| | At the start | This model, at step {step:,} |\n|---|---|---|\n"
    return head + "\n".join(f"| {row} |" for row in rows) if rows else ""
