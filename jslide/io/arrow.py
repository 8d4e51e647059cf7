"""Parquet files, and Arrow's files and streams, of which Feather is another name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from jslide.errors import DataError
from jslide.io.cells import Cells
from jslide.io.columns import named_columns
from jslide.io.options import ReadOptions
from jslide.io.records import Columns
from jslide.io.streams import TextFile

BLOCK_ROWS = 16_384


def read_arrow(file: TextFile, format: str, options: ReadOptions, labelled: bool) -> Iterator[Cells]:
    batches: Iterable[pa.RecordBatch]
    try:
        if format == "parquet":
            import pyarrow.parquet as pq  # slow to import

            parquet = pq.ParquetFile(file.seekable())
            columns = named_columns(parquet.schema_arrow.names, options, labelled, file.name)
            batches = parquet.iter_batches(BLOCK_ROWS, columns=list(dict.fromkeys(columns.used)))
        else:
            if file.stream.peek().startswith(b"ARROW1"):
                reader = pa.ipc.open_file(file.seekable())
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = reader = pa.ipc.open_stream(file.stream)
            columns = named_columns(reader.schema.names, options, labelled, file.name)
        for batch in batches:
            yield from arrow_cells(batch, columns, options)
    except (pa.ArrowException, OSError, EOFError, MemoryError, UnicodeDecodeError) as error:
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise DataError(
            f"cannot be read as {format.title()} ({cause!r}). Is it damaged or cut short? Fetch it again.",
            file.name,
        ) from None


def arrow_cells(table: pa.Table | pa.RecordBatch, columns: Columns, options: ReadOptions) -> Iterator[Cells]:
    vectors = {
        name for name, kind in zip(columns.fields, options.fields.values(), strict=True) if kind == "vector"
    }
    for start in range(0, table.num_rows, BLOCK_ROWS):
        part = table.slice(start, BLOCK_ROWS)
        yield Cells(
            columns, {name: _cells(part[name], name in vectors) for name in columns.used}, part.num_rows
        )


def _cells(column: pa.Array | pa.ChunkedArray, is_vector: bool) -> list[Any]:
    column.validate(full=True)  # Arrow trusts a file's offsets
    if pa.types.is_temporal(column.type):  # Python's dates cannot hold all of Arrow's
        column = column.cast(pa.string())
    # An array a cell is far quicker to make than a list of floats.
    return list(column.to_numpy(zero_copy_only=False)) if is_vector else column.to_pylist()
