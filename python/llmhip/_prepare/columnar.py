"""Parquet and Arrow, a few rows at a time."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from llmhip._base.errors import UserError
from llmhip._prepare.compression import seekable
from llmhip._prepare.records import ColumnChoice, Records, outer_column

# The file does not say how long its rows are once decoded, so batches stay small.
_BATCH_ROWS = 8


def read_columnar(
    stream: IO[bytes], name: str, columns: list[str], choose: ColumnChoice, format_: str
) -> Records:
    def wanted(schema: pa.Schema) -> list[str]:
        where = f"{name}: the table"
        return choose(schema.names) or sorted({outer_column(where, each, schema.names) for each in columns})

    def parquet_batches(file: IO[bytes]) -> Iterator[pa.RecordBatch]:
        table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
        yield from table.iter_batches(_BATCH_ROWS, columns=wanted(table.schema_arrow), use_threads=False)

    def arrow_batches(file: IO[bytes]) -> Iterator[pa.RecordBatch]:
        is_feather = file.read(6) == b"ARROW1"  # datasets saves a stream, which has no index
        file.seek(0)
        table = pa.ipc.open_file(file) if is_feather else pa.ipc.open_stream(file)
        names = wanted(table.schema)
        for batch in map(table.get_batch, range(table.num_record_batches)) if is_feather else table:
            batch.validate(full=True)
            yield from pa.Table.from_batches([batch.select(names)]).to_batches(_BATCH_ROWS)

    try:
        with seekable(stream) as file:
            batches = (parquet_batches if format_ == "parquet" else arrow_batches)(file)
            rows: Iterator[dict[str, Any]] = (row for batch in batches for row in batch.to_pylist())
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(
            f"{name}: cannot be read as {format_.title()} ({str(error).strip()}). Copy or save it again."
        ) from error
