"""Predictions as text, one record for each input record."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jslide.errors import ConfigError
from jslide.io.matrices import offsets_of

FORMATS = ("pairs", "csv", "jsonl")

_BREAKS_A_PAIR = re.compile(r"[\s%\x00-\x1f\x7f-\x9f]")
# A leading apostrophe is guarded too, so that taking one off always gives the text back.
_MAY_RUN_AS_FORMULA = re.compile(r"['\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_STEERS_A_TERMINAL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")
# JSON allows these raw, but they steer a terminal, or end the record for some readers of lines.
_RAW_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029]")


def _percent_encoded(text: str) -> str:
    return _BREAKS_A_PAIR.sub(lambda found: quote(found[0]), text)


def csv_cell(text: str) -> str:
    """Quoted, never run as a formula, and with control characters spelled out."""
    guard = "'" if _MAY_RUN_AS_FORMULA.match(text) else ""
    text = _STEERS_A_TERMINAL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
    return '"' + guard + text.replace('"', '""') + '"'


def _json_string(text: Any) -> str:
    return _RAW_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(text, ensure_ascii=False))


_ESCAPES: dict[str, Callable[[str], str]] = {
    "pairs": _percent_encoded,
    "csv": csv_cell,
    "jsonl": _json_string,
}


class PredictionWriter:
    """Turns blocks of predictions into text.

    pairs: `label:score label:score`, after `id<tab>` if there are ids. Blanks, control characters and "%" in
        names and ids are percent-encoded, so `urllib.parse.unquote` restores them.
    csv: a header, then `id,label_1,score_1,label_2,...`. Text that could run as a formula gets a "'" first.
        If rows may have any number of labels, `is_open_ended`, it is `id,labels,scores`, with two JSON lists.
    jsonl: `{"id": ..., "labels": [...], "scores": [...]}`, and any "explanations".
    """

    def __init__(self, format: str, names: Sequence[str] | None, is_open_ended: bool = False) -> None:
        if format not in FORMATS:
            raise ConfigError(f"the output format must be one of {', '.join(FORMATS)}; got {format!r}.")
        self._format, self._escape = format, _ESCAPES[format]
        self._has_lists = is_open_ended and format == "csv"
        escape = _json_string if self._has_lists else self._escape
        self._name = None if names is None else functools.cache(lambda i: escape(str(names[i])))
        self._needs_header = format == "csv"

    def text(
        self,
        ids: np.ndarray,
        scores: np.ndarray,
        record_ids: Sequence[str] | None = None,
        k: int | None = None,
        explanations: Sequence[Any] | None = None,
    ) -> str:
        """`ids` and `scores` are [rows, n], best first. -1 is no label. CSV has room for `k`, or n."""
        ids, scores = np.asarray(ids), np.asarray(scores, np.float32)
        present = ids >= 0
        counts = present.sum(axis=1)
        offsets = pa.array(offsets_of(counts))
        labels, numbers = self._labels(ids[present]), self._numbers(scores[present])
        keys = None if record_ids is None else [self._escape(key) for key in record_ids]

        def by_row(cells: pa.Array, separator: str) -> list[str]:
            return pc.binary_join(pa.LargeListArray.from_arrays(offsets, cells), separator).to_pylist()

        if self._format == "pairs":
            lines = by_row(pc.binary_join_element_wise(labels, numbers, ":"), " ")
            if keys is not None:
                lines = [f"{key}\t{line}" for key, line in zip(keys, lines, strict=True)]
        elif self._format == "jsonl":
            starts = ["{"] * len(ids) if keys is None else [f'{{"id": {key}, ' for key in keys]
            rows: Any = zip(starts, by_row(labels, ", "), by_row(numbers, ", "), strict=True)
            lines = [f'{start}"labels": [{names}], "scores": [{values}]}}' for start, names, values in rows]
            if explanations is not None:
                rows = zip(lines, map(_json_string, explanations), strict=True)
                lines = [f'{line[:-1]}, "explanations": {own}}}' for line, own in rows]
        else:
            if self._has_lists:
                rows = zip(by_row(labels, ", "), by_row(numbers, ", "), strict=True)
                columns = ["labels,scores"]
                lines = [",".join(csv_cell(f"[{cell}]") for cell in row) for row in rows]
            else:
                k = k or ids.shape[1]
                cells = by_row(pc.binary_join_element_wise(labels, numbers, ","), ",")
                columns = [f"label_{rank},score_{rank}" for rank in range(1, k + 1)]
                lines = [
                    (row or ",") + ",," * (k - max(n, 1))
                    for row, n in zip(cells, counts.tolist(), strict=True)
                ]
            if keys is not None:
                lines = [f"{key},{line}" for key, line in zip(keys, lines, strict=True)]
            if self._needs_header:
                lines.insert(0, ",".join(columns if keys is None else ["id", *columns]))
                self._needs_header = False
        return "\n".join([*lines, ""])

    def _labels(self, ids: np.ndarray) -> pa.Array:
        if self._name is None:
            return pa.array(ids).cast(pa.string())
        return pa.array(list(map(self._name, ids.tolist())), pa.string())

    def _numbers(self, scores: np.ndarray) -> pa.Array:
        """The shortest decimals that read back as the same float32."""
        numbers = pa.array(scores).cast(pa.string())
        return pc.if_else(np.isfinite(scores), numbers, "null") if self._format == "jsonl" else numbers
