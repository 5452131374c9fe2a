"""Data sets on the Hugging Face hub."""

from pathlib import Path

from llmhip._base.errors import UserError
from llmhip._base.hub import reason
from llmhip._prepare.inputs import DataSet
from llmhip._prepare.records import ColumnChoice, Records, outer_column
from llmhip._prepare.settings import Settings


def read_data_set(source: DataSet, settings: Settings, columns: list[str], choose: ColumnChoice) -> Records:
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
        if names := rows.column_names:  # others, such as pictures, would be fetched and decoded
            where = f"{source}: the data set"
            wanted = choose(names) or {outer_column(where, column, names) for column in columns}
            rows = rows.select_columns(sorted(wanted))
        for number, row in enumerate(rows, 1):
            yield f"row {number}", row
    except UserError:
        raise
    except Exception as error:  # the library lets the errors of HTTP and of every file format through
        what = f"stopped after row {number}" if number else "no such file or folder, and no data set loaded"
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
