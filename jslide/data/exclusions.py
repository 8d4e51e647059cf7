"""Filter files: one `row label` pair a line, naming a label that must not be predicted for that row."""

from __future__ import annotations

import logging
import os
import re
import unicodedata
from array import array
from collections.abc import Callable
from urllib.parse import unquote

import numpy as np
from scipy.sparse import csr_matrix

from jslide.data.schema import Schema
from jslide.errors import DataError, counted
from jslide.io.matrices import as_indicator, make_csr
from jslide.io.streams import TextFile

logger = logging.getLogger("jslide")

# The matrix has an offset for every row, so with no row count one stray number could claim gigabytes.
MAX_UNCOUNTED_ROWS = 100_000_000
_PAIR = re.compile(r"([^\s,;]+)\s*[\s,;]\s*(.+)")
_REMEDY = "Write one 'row label' pair a line, such as '0 17'. Rows and label ids count from 0."


def read_exclusions(path: str | os.PathLike[str], schema: Schema, rows: int | None = None) -> csr_matrix:
    """[rows, schema.labels], 1 where a label is excluded. Without `rows`, it ends at the last row named."""
    find_label, pairs, unknown = _label_finder(schema), array("i"), []
    limit = MAX_UNCOUNTED_ROWS if rows is None else rows
    with TextFile(path, schema.options.encoding) as file:
        for block in file:
            for number, line in enumerate(map(str.strip, file.decode(block).split("\n")), block.first):
                if not line or line.startswith("#"):
                    continue
                found = _PAIR.fullmatch(line)
                row, label = (_whole_number(found[1]), find_label(found[2])) if found else (None, None)
                if row is None or label is None:
                    raise DataError(f"{line[:60]!r} is not a row and a label. {_REMEDY}", file.name, number)
                if row >= limit:
                    bound = "at most" if rows is None else "only"
                    cause = f"row {row}, but the data has {bound} {counted(limit, 'row')}, counted from 0."
                    raise DataError(f"{cause} Is this the filter for another file?", file.name, number)
                if label < schema.labels:
                    pairs.extend((row, label))
                else:
                    unknown.append(number)
    if unknown:
        logger.warning(
            f"{file.name}: {counted(len(unknown), 'line names a label', 'lines name labels')} that the model "
            f"does not have, and so never predicts. The first is line {unknown[0]}."
        )
    row_ids, label_ids = np.frombuffer(pairs, np.int32).reshape(-1, 2).T
    offsets = np.zeros((int(row_ids.max(initial=-1)) + 1 if rows is None else rows) + 1, np.int32)
    np.add.at(offsets, row_ids + 1, 1)
    np.cumsum(offsets, out=offsets)
    return as_indicator(make_csr(None, label_ids[np.argsort(row_ids)], offsets, schema.labels))


def _whole_number(text: str) -> int | None:
    try:
        number = float(text)  # numpy.savetxt writes 3 as 3.0e+00
    except ValueError:
        return None
    return int(number) if number >= 0 and number.is_integer() else None


def _label_finder(schema: Schema) -> Callable[[str], int | None]:
    """From a label as written to its id, which is `schema.labels` or more if the model lacks it."""
    if schema.label_names is None:
        return _whole_number
    ids = {str(name): i for i, name in enumerate(schema.label_names)}
    # Where some tags are numbers, a number that is no tag is far likelier an unknown tag than an id.
    numbers_are_ids = not any(map(str.isdigit, ids))

    def find(text: str) -> int:
        for name in (text, unicodedata.normalize("NFC", text), unquote(text)):
            if name in ids:
                return ids[name]
        number = _whole_number(text) if numbers_are_ids else None
        return schema.labels if number is None else number

    return find
