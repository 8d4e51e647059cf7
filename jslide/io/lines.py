"""One text a line: plain, or with fastText's `__label__name` words anywhere in it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from jslide.errors import DataError
from jslide.io.records import Columns, Records
from jslide.io.streams import TextFile

# The look-behind comes after the prefix so that the search can skip ahead to it.
LABEL = re.compile(r"__label__(?<![^\s\ufeff]__label__)(\S*)")


class PlainReader:
    columns = Columns()

    def __init__(self, file: TextFile) -> None:
        self._file = file

    def __iter__(self) -> Iterator[Records]:
        for block in self._file:
            texts = self._file.decode(block).split("\n")[:-1]
            yield Records(texts, label_counts=[0] * len(texts))


class FastTextReader:
    columns = Columns()

    def __init__(self, file: TextFile, labelled: bool) -> None:
        self._file, self._labelled = file, labelled

    def __iter__(self) -> Iterator[Records]:
        for block in self._file:
            records = Records()
            for number, line in enumerate(self._file.decode(block).split("\n")[:-1], block.first):
                parts = LABEL.split(line)
                labels = parts[1::2] if self._labelled else []
                if "" in labels:
                    cause = "'__label__' has no name after it. Write it as __label__name, with no space."
                    raise DataError(cause, self._file.name, number)
                if not self._labelled or line.strip():
                    records.add(" ".join(parts[::2]), labels)
            yield records
