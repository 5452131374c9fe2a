"""`llmhip doctor` and `llmhip explain`."""

from pathlib import Path
from typing import BinaryIO, cast

import click

from llmhip._cli.group import main
from llmhip._settings.values import JSON_FLAG, PATH


@main.command()
@click.option("--sysroot", metavar="DIR", default="/", type=PATH, help="Inspect the machine copied to DIR.")
@click.option("--binary", metavar="FILE", type=PATH, help="Also inspect a HIP program or library.")
@JSON_FLAG
def doctor(sysroot: Path, binary: Path | None, as_json: bool) -> None:
    """Check that this machine can train on its GPU, or say why not.

    Needs no root, ROCm or PyTorch, and changes nothing. Exits with status 1 if it finds an error.
    """
    from llmhip._diagnose.doctor.examining import examine
    from llmhip._diagnose.doctor.report import print_report

    report = examine(sysroot, binary)
    print_report(report, as_json)
    if any(finding.severity == "error" for finding in report.findings):
        raise SystemExit(1)


@main.command()
@click.argument("log", metavar="[FILE]", default="-", type=click.Path(allow_dash=True, readable=False))
@JSON_FLAG
def explain(log: str, as_json: bool) -> None:
    """Name the cause of a failure in the log of any ROCm or CUDA program.

    Reads standard input if FILE is absent or "-".
    """
    from llmhip._diagnose.explain import explain as explain_log
    from llmhip._diagnose.findings import print_findings

    with click.open_file(log, "rb") as stream:
        print_findings(explain_log(cast(BinaryIO, stream)), as_json)
