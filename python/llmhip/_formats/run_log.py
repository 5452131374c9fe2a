"""A run's main.log, as this trainer, llm.c, its AMD fork and its train_gpt2.py write it."""

import re
from dataclasses import dataclass
from pathlib import Path

from llmhip._base.errors import UserError

LOG_NAME = "main.log"
EVENTS_NAME = "events.log"  # beside it, from `llmhip train`

Series = dict[int, float]  # by step, in ascending order

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|nan|inf)"
_LINE = re.compile(rf"s:(\d{{1,10}})((?:\s+[a-z_/]+:{_NUMBER})+)", re.IGNORECASE | re.ASCII)
_TIMESTAMP = "ts"  # of the AMD fork


@dataclass(frozen=True)
class RunLog:
    path: Path
    series: dict[str, Series]  # by the log's own names: trl, tel, eval, spearman, lr and so on
    unread_lines: list[int]  # such as one that a crash cut short


def read_log(path: Path) -> RunLog:
    """`path` is a log, or a run folder."""
    if path.is_dir():
        path /= LOG_NAME
    log = RunLog(path, {}, [])
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if match := _LINE.fullmatch(line.strip()):
                fields = dict(field.split(":") for field in match[2].split())
                for name in fields.keys() - {_TIMESTAMP}:
                    _record(log.series, name, int(match[1]), float(fields[name]))
            elif line.strip():
                log.unread_lines.append(number)
    if log.unread_lines and not log.series:
        raise UserError(
            f"{path}: has no line of UTF-8 text like `s:0 trl:5.27`. Give a run folder or its {LOG_NAME}."
        )
    return log


def _record(series: dict[str, Series], name: str, step: int, value: float) -> None:
    points = series.setdefault(name, {})
    if points and step < next(reversed(points)):  # a resume: the later steps were lost with the old process
        for abandoned in series.values():
            while abandoned and next(reversed(abandoned)) > step:
                abandoned.popitem()
    points[step] = value
