"""Records from Python are read from a temporary file, named for their argument. The user never sees it."""

import re
import tempfile
from pathlib import Path

from llmhip._base.scratch import PREFIX


def records_file(temporary_folder: Path, argument: str) -> Path:
    return temporary_folder / f"{argument}.jsonl"


def is_records_file(path: Path) -> bool:
    return path.parent.name.startswith(PREFIX) and path.suffix == ".jsonl"


def naming_records(message: str) -> str:
    """Says inputs[0] in place of that file's first line."""

    def argument(found: re.Match[str]) -> str:
        return f"{found[1]}[{int(found[2].replace(',', '')) - 1}]" if found[2] else found[1]

    folder = re.escape(str(Path(tempfile.gettempdir(), PREFIX)))
    return re.sub(rf"{folder}\w+/(\w+)\.jsonl(?:[,:] line (\d+(?:,\d{{3}})*))?", argument, message)
