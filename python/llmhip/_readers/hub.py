"""Data sets on the Hugging Face hub."""

import re
from pathlib import Path

from llmhip._base.errors import UserError
from llmhip._base.hub import reason
from llmhip._readers.inputs import DataSet
from llmhip._records.records import Records, Selection, whole_rows
from llmhip._records.settings import Settings

_MEDIA = re.compile(r"(\w+\((feature=)?|\[)?(Image|Audio|Video)\(")  # a feature, or a list of it
_NOT_FOUND = "no such file or folder here. Check the path.\nIf you meant a hub data set: it did not load"


def read_data_set(source: DataSet, settings: Settings, select: Selection) -> Records:
    """Streams the rows, so that nothing is stored but the tokens."""
    try:
        import datasets
    except ImportError as error:
        raise UserError(
            f"{source}: no such file or folder. To read a Hugging Face data set of that name, "
            "first run `pip install datasets`."
        ) from error

    number = 0
    try:
        split = settings.val_split if source.role == "val" else settings.split
        rows = datasets.load_dataset(source.name, settings.subset, split=split, streaming=True)
        features = rows.features or {}
        if features:  # other columns would be fetched, and pictures and sounds decoded
            media = [name for name in features if _MEDIA.match(repr(features[name]))]
            rows = rows.select_columns([name for name in select(list(features)) if name not in media])
        classes = {
            name: each.names for name, each in features.items() if isinstance(each, datasets.ClassLabel)
        }
        for record in whole_rows(rows, list(features), classes):
            number += 1
            yield record
    except UserError:
        raise
    except Exception as error:  # the library lets the errors of HTTP and of every file format through
        what = f"reading stopped after row {number}" if number else _NOT_FOUND
        raise UserError(
            f"{source}: {what} ({reason(error)}). Check the name, --subset, --split and the connection."
        ) from error


def download_files(data_set: str, pattern: str) -> list[Path]:
    """The data set's files that match, in the hub's cache, where a broken download is taken up again."""
    from huggingface_hub import snapshot_download

    way_out = "Check the connection, or give a copy with --input."
    try:
        folder = Path(snapshot_download(data_set, repo_type="dataset", allow_patterns=pattern))
    except Exception as error:  # as above
        raise UserError(f"{data_set}: download failed ({reason(error)}). {way_out}") from error
    if not (files := sorted(folder.glob(pattern))):
        raise UserError(f"{data_set}: the download holds no {pattern}. {way_out}")
    return files
