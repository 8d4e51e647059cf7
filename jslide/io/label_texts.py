"""Reads the file that says what each label means. Its layout is told from the file alone."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from jslide.errors import DataError
from jslide.io.columns import is_known_name
from jslide.io.formats import detect_format
from jslide.io.headers import find_header
from jslide.io.options import Reading
from jslide.io.readers import read_records
from jslide.io.spelling import canonical
from jslide.io.streams import HEAD_BYTES, TextFile


class LabelTexts(NamedTuple):
    names: list[str] | None  # None if the texts are in the order of the labels' ids
    texts: list[str]
    source: str  # for messages
    has_header: bool = True

    def numbered(self, least: int = 0) -> LabelTexts:
        """Named by their ids. Blank lines at the end are no labels, once there are `least`."""
        count = max(least, *(n for n, text in enumerate(self.texts, 1) if text.strip()), 0)
        return self._replace(names=list(map(str, range(count))), texts=self.texts[:count])

    def spelled_as(self, known: Collection[str]) -> list[str]:
        """The names, each as `known` spells it if it is there. Brackets round a URI only mark it."""
        names = self.names or []
        if not any(name.startswith("<") for name in known):
            names = [name[1:-1] if name[:1] + name[-1:] == "<>" else name for name in names]
        own, respelled = set(names), {canonical(name): name for name in known}
        matches = (name if name in known else respelled.get(canonical(name), name) for name in names)
        names = [name if match in own else match for name, match in zip(names, matches, strict=True)]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            cause = f"the label {repeated[0]!r} is given twice. Join its texts in one row."
            raise DataError(cause, self.source)
        if known and not self.has_header and names[0] not in known and re.fullmatch(r"[^\d:/>]+", names[0]):
            cause = f"{names[0]!r} may be a new label, or the name of a column. Add the header label, text."
            raise DataError(cause, self.source, 1)
        return names


def read_label_texts(path: str, encoding: str) -> LabelTexts:
    with TextFile(path, encoding) as file:
        return label_texts_in(file)


def label_texts_in(file: TextFile) -> LabelTexts:
    """A table with a label column and text columns, or plain lines."""
    reading = Reading(encoding=file.encoding, label_separator="", multi_hot=False, describes_labels=True)
    format = detect_format(file, reading, labelled=False, for_text_model=True)
    if format in ("csv", "text"):
        format, reading = _layout(file.head()[:HEAD_BYTES], format, reading)
    blocks = list(read_records([file], format, reading, labelled=format != "text"))
    texts = [text for block in blocks for text in block.texts]
    if not (rows := [row for block in blocks if block.labels for row in block.labels.to_pylist()]):
        return LabelTexts(None, texts, file.name)
    if odd := [(number, len(row)) for number, row in enumerate(rows, 1) if len(row) != 1]:
        raise DataError("row {} (from 1) has {} labels. Give each row one.".format(*odd[0]), file.name)
    names = [unicodedata.normalize("NFC", name) for (name,) in rows]
    return LabelTexts(names, texts, file.name, reading.header)


def _layout(head: bytes, format: str, reading: Reading) -> tuple[str, Reading]:
    """With no header, a table has the label in its first column and the text in its second."""
    try:
        header = find_header(head, reading, labelled=True)
        known = sum(map(is_known_name, header.names))
    except DataError:
        known = 0
    lines = [line for line in head.split(b"\n")[:-1] if line.strip()]
    starts_with_uri = bool(lines) and b"://" in re.split(rb"[,;\t]", lines[0])[0]
    # One known word may be a label's text, as "title" is in a vocabulary of library terms.
    if known > 1 or (known and format == "csv" and not starts_with_uri and header.line == 1):
        return "csv", reading
    if (
        lines
        and is_known_name(re.split("[,;\t]", lines[0].decode(errors="replace"))[0].strip('"'))
        and format == "csv"
    ):
        return "csv", reading  # whose header is bad, as the reader will say
    if format == "csv" or (lines and all(b"\t" in line for line in lines)):
        return "csv", replace(reading, header=False, label_column="1", text_columns=("2",))
    return "text", reading


def beside(training_path: str) -> str | None:
    """The XMC repository keeps its labels' text in lbl.json.gz, next to trn.json.gz."""
    folder, name = os.path.split(training_path)
    path = os.path.join(folder, re.sub(r"^trn(?=\.json)", "lbl", name))
    return path if name.startswith("trn.json") and os.path.isfile(path) else None
