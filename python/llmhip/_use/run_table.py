"""`llmhip inspect RUN RUN...`: a row for each run, with its results and the settings in which they differ."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from rich.cells import cell_len

from llmhip._base.records_file import is_records_file
from llmhip._base.tasks import MEASURES
from llmhip._base.terminal import printable
from llmhip._formats.run_log import LOG_NAME, read_log
from llmhip._models.runs import SETTINGS_NAME, choose_model
from llmhip._settings import Use, names_for

# What decides the weights, less what has a column of its own or mostly follows from the number of steps.
_COMPARED = [
    name
    for name in dict.fromkeys(["inputs", *names_for(Use.FIXED), "val_data", *names_for(Use.STAGED)])
    if name not in ("steps", "val_every", "val_batches")
]
_AT_KEPT_STEP = {"tel": "val loss", **{key: key for key in MEASURES}, "eval": "hellaswag"}
_DATA = {"inputs": "sources", "val_data": "val_sources"}  # in the settings, and in sources.yaml
_ABSENT = "-"


def compare(runs: Sequence[Path]) -> str:
    results, settings = list(map(_results, runs)), [_read(run / SETTINGS_NAME) for run in runs]
    names = ("run", "steps", "last loss", "kept step", *_AT_KEPT_STEP.values())
    columns = {name: [each.get(name, _ABSENT) for each in results] for name in names}
    columns = {name: cells for name, cells in columns.items() if set(cells) != {_ABSENT}}
    for name in _COMPARED:
        cells = [_shown(each[name]) if name in each else _ABSENT for each in settings]
        if len({cell for cell, each in zip(cells, settings, strict=True) if each}) > 1:
            columns[name] = cells
    digests = list(map(_digest_of_data, runs))
    data = [
        (_shown([each.get(name) for name in _DATA]), x)
        for each, x in zip(settings, digests, strict=True)
        if x
    ]
    if len(set(data)) > len(dict(data)):  # as when a file was edited between two runs
        columns["data checksum"] = [digest or _ABSENT for digest in digests]
    padded = [_padded([name, *map(printable, cells)]) for name, cells in columns.items()]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def _results(run: Path) -> dict[str, str]:
    series = read_log(run).series if (run / LOG_NAME).exists() else {}
    results = {"run": str(run)}
    if losses := series.get("trl"):
        results |= {"steps": f"{max(losses) + 1:,}", "last loss": f"{losses[max(losses)]:.4f}"}
    if model := choose_model(run):
        results["kept step"] = f"{model.step:,}"
        for key, name in _AT_KEPT_STEP.items():
            if model.step in series.get(key, {}):
                results[name] = f"{series[key][model.step]:.4f}"
    return results


def _digest_of_data(run: Path) -> str:
    record = _read(run / "data/sources.yaml")
    digests = [list(each.values()) for key in _DATA.values() if isinstance(each := record.get(key), dict)]
    return hashlib.sha256(str(digests).encode()).hexdigest()[:7] if digests else ""


def _read(path: Path) -> dict[str, Any]:
    """The trainer's own runs have no such files."""
    with suppress(OSError, yaml.YAMLError):
        if isinstance(found := yaml.safe_load(path.read_bytes()), dict):
            return found
    return {}


def _shown(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_shown, value))
    if isinstance(value, str) and is_records_file(Path(value)):
        return "records"
    text = f"{value:g}" if isinstance(value, float) else str(value).replace("\n", "\\n")
    return re.sub(r"(@[0-9a-f]{7})[0-9a-f]{33}$", r"\1", text)  # a commit


def _padded(cells: list[str]) -> list[str]:
    width = max(map(cell_len, cells))
    return [cell + " " * (width - cell_len(cell)) for cell in cells]
