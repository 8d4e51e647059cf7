"""One text a line: plain, with fastText's `__label__name` words in it, or with a file of labels beside it."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from jslide.errors import DataError, counted
from jslide.io.cells import Cells, as_records
from jslide.io.matrices import offsets_of
from jslide.io.options import ReadOptions
from jslide.io.pairs import is_binary, marked_labels, read_binary
from jslide.io.records import Columns, Records
from jslide.io.streams import Lines, TextFile, display_name

logger = logging.getLogger("jslide")

# fastText parts words at ASCII blanks only. The look-behind comes after the prefix so that the search can
# skip ahead to it.
LABEL = re.compile(r'__label__(?<![^\s\ufeff,"]__label__)((?:[^\s,]++|,(?!__label__))*+)', re.ASCII)
_LABEL_IN_CSV = re.compile(r'__label__(?<![^\s\ufeff,;"]__label__)([^\s,;"]*)', re.ASCII)
_DOUBTFUL = re.compile(r'(?<=[^\s\ufeff,"])__label__|__label__\S*[,"]', re.ASCII)


def read_plain(file: TextFile) -> Iterator[Records]:
    return (Records(_lines(file, block)) for block in file)


def read_fasttext(file: TextFile, labelled: bool, is_csv: bool) -> Iterator[Records]:
    """`is_csv` if the file's name says that commas part its cells."""
    pattern, may_warn = _LABEL_IN_CSV if is_csv else LABEL, labelled and not is_csv
    for block in file:
        text, texts, labels, counts = file.decode(block), [], [], []
        for number, row in enumerate(text.split("\n")[:-1], block.first):
            parts = pattern.split(row)
            names = parts[1::2] if labelled else []
            if "" in names:
                cause = "'__label__' has no name after it. Write it as __label__name, with no space."
                raise DataError(cause, file.name, number)
            if not labelled or row.strip():
                texts.append(" ".join(parts[::2]))
                labels += names
                counts.append(len(names))
        joined = "".join(labels)
        if "," in joined or '"' in joined or (labelled and text.count("__label__") > len(labels)):
            labels = [name.rstrip(",") or name for name in labels]
            if may_warn and (doubt := _DOUBTFUL.search(text)):
                may_warn, line = False, block.first + text.count("\n", 0, doubt.start())
                logger.warning(
                    f"{file.name}, line {line}: a __label__ touches punctuation or other text. A comma that "
                    "ends a label is dropped, and all else up to the next blank is its name. Check it."
                )
        records = Records(texts)
        if labelled:
            offsets = offsets_of(np.array(counts, np.int64))
            records.labels = pa.LargeListArray.from_arrays(offsets, pa.array(labels, pa.large_string()))
        yield records


def read_with_labels(file: TextFile, labels_path: str, options: ReadOptions) -> Iterator[Records]:
    """Line n of `file` has the labels in line n of `labels_path`, or in row n if that is a matrix."""
    for records in as_records(_side_by_side(file, labels_path, options), options):
        yield dataclasses.replace(records, columns=Columns())


def _side_by_side(file: TextFile, labels_path: str, options: ReadOptions) -> Iterator[Cells]:
    columns, cells = Columns(("text",), "labels"), _label_cells(labels_path, options)
    texts = labels = filled_texts = 0
    for block in file:
        lines = _lines(file, block)
        found = list(itertools.islice(cells, len(lines)))
        filled = (block.first + i for i in reversed(range(len(lines))) if lines[i].strip())
        texts, labels, filled_texts = texts + len(lines), labels + len(found), next(filled, filled_texts)
        numbers = range(block.first, block.first + len(found))
        yield Cells(
            columns,
            {"text": lines[: len(found)], "labels": found},
            len(found),
            display_name(labels_path),
            numbers,
        )
    spare = [cell != "" for cell in cells]
    if filled_texts > labels or any(spare):  # blank lines may end either file
        raise DataError(
            f"it has {counted(labels + len(spare), 'row')}, but {file.name} has {counted(texts, 'line')}. "
            "Each text needs one line, and so do its labels.",
            display_name(labels_path),
        )


def _label_cells(path: str, options: ReadOptions) -> Iterator[Any]:
    if is_binary(path, options):
        matrix = marked_labels(read_binary(path), path)
        yield from (matrix.indices[start:end] for start, end in itertools.pairwise(matrix.indptr))
        return
    with TextFile(path, options.encoding) as file:
        for block in file:
            lines = [line.strip() for line in _lines(file, block)]
            if block.first == 1:
                _suggest_blank(lines, options.label_separator, file.name)
            yield from (LABEL.findall(line) if line.startswith("__label__") else line for line in lines)


def _suggest_blank(lines: list[str], separator: str, name: str) -> None:
    spaced = [line for line in lines if len(line.split()) > 1 and not line.startswith(tuple("[{(<_"))]
    if 4 * len(spaced) > len(lines) and not any(separator in line for line in lines):
        logger.warning(
            f"{name}: no line has more than one label, and many labels hold blanks, such as "
            f"{spaced[0][:60]!r}. If blanks part them, use --set 'label_separator= '."
        )


def _lines(file: TextFile, block: Lines) -> list[str]:
    return file.decode(block).split("\n")[:-1]
