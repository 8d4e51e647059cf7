"""The reader for each format of texts and tables."""

from __future__ import annotations

from collections.abc import Iterator

from jslide.errors import DataError
from jslide.io.arrow import read_arrow
from jslide.io.cells import as_records
from jslide.io.formats import table_suffix
from jslide.io.jsonl import read_json
from jslide.io.lines import read_fasttext, read_plain
from jslide.io.options import ARROW_FORMATS, ReadOptions
from jslide.io.records import Records
from jslide.io.streams import TextFile
from jslide.io.tables import TableReader


def read_records(file: TextFile, format: str, options: ReadOptions, labelled: bool) -> Iterator[Records]:
    """The rows of `file` in blocks: with their labels if `labelled`, and else with any ids."""
    if format in ARROW_FORMATS:
        return as_records(read_arrow(file, format, options, labelled), options, file.name)
    if format == "jsonl":
        return as_records(read_json(file, options, labelled), options, file.name)
    if format in ("csv", "tsv"):
        return as_records(TableReader(file, options, labelled), options, file.name)
    if format == "fasttext":
        return read_fasttext(file, labelled, is_csv=table_suffix(file.path) == "csv")
    if labelled:
        raise DataError(
            "this looks like plain text with no labels. Give a file of labels with it, as TEXTS,LABELS; or "
            "rows such as '3,17 0:0.5 42:1', fastText's __label__ lines, JSON Lines or CSV; or name the "
            "format with --set format=NAME.",
            file.name,
        )
    return read_plain(file)
