"""Lines of CSV that each hold one whole row. Arrow splits them several times faster than `csv` does."""

from __future__ import annotations

import re
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

MOST_PLAIN_COLUMNS = 200  # the pattern grows with them


def plain_columns(
    data: bytes, delimiter: str, width: int, positions: Collection[int]
) -> dict[int, list[str]]:
    """The cells at `places` in the UTF-8 lines `data`; or nothing, if `csv` might read any line otherwise."""
    mark = re.escape(delimiter)
    cell = rf'(?:"(?:[^"\r\n]|"")*"|[^" \r\n\x{{feff}}{mark}][^\r\n{mark}]*|)'
    lines = rf"^(?:{cell}(?:{mark}{cell}){{{width - 1}}}\r?\n)*$"
    if not pc.match_substring_regex(pa.array([data], pa.large_string()), lines)[0].as_py():
        return {}
    names = {place: str(place) for place in positions}
    table = pyarrow.csv.read_csv(
        pa.py_buffer(data),
        pyarrow.csv.ReadOptions(column_names=list(map(str, range(width))), block_size=len(data)),
        pyarrow.csv.ParseOptions(delimiter=delimiter),
        pyarrow.csv.ConvertOptions(
            include_columns=list(names.values()), column_types=dict.fromkeys(names.values(), pa.string())
        ),
    )
    return {place: table[name].to_numpy().tolist() for place, name in names.items()}
