"""What `doctor` and `explain` conclude, and how it is shown."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Literal, get_args

import click

from llmhip._base.terminal import printable

Severity = Literal["error", "warning", "note"]
_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}
_LABEL_WIDTH = len("  evidence: ")


class Check(str):
    """In place of a fix: a command that repairs nothing, but shows more about the cause."""


@dataclass(frozen=True)
class Finding:
    id: str
    severity: Severity
    cause: str
    evidence: str
    fix: str


def as_object(findings: Iterable[Finding]) -> dict[str, object]:
    return {"findings": list(map(asdict, _ranked(findings)))}


def print_findings(findings: Iterable[Finding], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(as_object(findings), indent=2))
    elif ranked := _ranked(findings):
        click.echo("\n\n".join(map(_paragraph, ranked)))


def _ranked(findings: Iterable[Finding]) -> list[Finding]:
    """Errors first, and otherwise in the order given."""
    return sorted(findings, key=lambda finding: get_args(Severity).index(finding.severity))


def _paragraph(finding: Finding) -> str:
    severity = click.style(finding.severity, fg=_COLOURS[finding.severity], bold=True)
    cause = printable(finding.cause).replace("\n", "\n" + " " * len(f"{finding.severity}: "))
    lines = [f"{severity}: {cause} [{printable(finding.id)}]"]
    action = "check" if isinstance(finding.fix, Check) else "fix"
    for label, text in (("evidence", finding.evidence), (action, finding.fix)):
        if text:  # never wrapped, so that a command can be pasted
            indented = printable(text).replace("\n", "\n" + " " * _LABEL_WIDTH)
            lines.append(f"  {label}:".ljust(_LABEL_WIDTH) + indented)
    return "\n".join(lines)
