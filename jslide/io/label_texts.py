"""Reads the file that says what each label means."""

from __future__ import annotations

import os
import re
import unicodedata
from dataclasses import replace
from typing import NamedTuple

from jslide.errors import DataError
from jslide.io.formats import detect_format
from jslide.io.options import Reading, ReadOptions
from jslide.io.readers import read_records
from jslide.io.streams import TextFile


class LabelTexts(NamedTuple):
    names: list[str] | None  # None if the texts are in the order of the labels' ids
    texts: list[str]
    source: str  # for messages

    def numbered(self, least: int = 0) -> LabelTexts:
        """Named by their ids. Blank lines at the end are no labels, once there are `least`."""
        count = max(least, *(n for n, text in enumerate(self.texts, 1) if text.strip()), 0)
        return self._replace(names=list(map(str, range(count))), texts=self.texts[:count])


def read_label_texts(path: str, options: ReadOptions) -> LabelTexts:
    """A table with a label column and text columns, or plain lines. `options` are the training file's."""
    kept = {key: getattr(options, key) for key in ("encoding", "keep_brackets")}
    reading = Reading(**kept, label_separator="", multi_hot=False, describes_labels=True)
    with TextFile(path, options.encoding) as file:
        format = detect_format(file, reading, labelled=False, for_text_model=True)
        if not options.header and (format == "csv" or b"\t" in file.head().partition(b"\n")[0]):
            format, reading = "csv", replace(reading, header=False, label_column="1", text_columns=("2",))
        blocks = list(read_records(file, format, reading, labelled=format != "text"))
    texts = [text for block in blocks for text in block.texts]
    if not (rows := [row for block in blocks if block.labels for row in block.labels.to_pylist()]):
        return LabelTexts(None, texts, file.name)
    if odd := [(number, len(row)) for number, row in enumerate(rows, 1) if len(row) != 1]:
        raise DataError("row {} (from 1) has {} labels. Give each row one.".format(*odd[0]), file.name)
    names = [unicodedata.normalize("NFC", name) for (name,) in rows]
    return LabelTexts(names, texts, file.name)


def beside(training_path: str) -> str | None:
    """The XMC repository keeps its labels' text in lbl.json.gz, next to trn.json.gz."""
    folder, name = os.path.split(training_path)
    path = os.path.join(folder, re.sub(r"^trn(?=\.json)", "lbl", name))
    return path if name.startswith("trn.json") and os.path.isfile(path) else None
