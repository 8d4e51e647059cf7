"""Numeric columns, in which a point or a comma may mark decimals or thousands."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from jslide.io.options import ReadOptions, is_optional
from jslide.io.values import LARGEST, LISTS, NO_NUMBER, CellError, text

_TRUTHS = {"true": "1", "false": "0"}
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_OTHER_THOUSANDS = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_OTHER = {".": ",", ",": "."}
_WITH_MARK = {
    mark: re.compile(rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{other}]\d{{3}})+|\d*)(?:[{mark}]\d*)?(?:e[-+]?\d+)?")
    for mark, other in _OTHER.items()
}


def decimal_marks(cells: Iterable[Any]) -> set[str]:
    """Those that text cells prove: "4,5" and "1.200.000" prove the comma, and "1.200" neither."""
    found = set()
    for cell in cells:
        if type(cell) is str and len(fitting := _fitting_marks(_plain(cell))) == 1:
            found.add(fitting[0])
    return found


class Numbers:
    """Reads the numeric columns of one table."""

    def __init__(self, options: ReadOptions) -> None:
        self._given = None if is_optional(options, "decimal") else options.decimal
        self._remembered = options.decimal
        self._proven: dict[str, set[str]] = {}
        self._assumed: dict[str, tuple[str, str]] = {}  # the first ambiguous cell, and the mark it got
        self.expects_commas = False  # as where semicolons part the cells

    @property
    def decimal(self) -> str | None:
        """The mark that the whole table has kept to."""
        marks = set().union(*self._proven.values())
        return marks.pop() if len(marks) == 1 else None

    def survey(self, column: str, cells: Iterable[Any]) -> None:
        """Call it before the cells are read, since any may decide how an earlier one is meant."""
        self._proven.setdefault(column, set()).update(decimal_marks(cells))

    def read(self, column: str, cell: Any) -> float | None:
        if isinstance(cell, LISTS):
            raise CellError("it holds a list. Name its column in vector_columns.")
        if (written := _plain(text(cell))) in NO_NUMBER:
            return None
        marks = _fitting_marks(written) if type(cell) is str else ["."]
        if len(marks) == 2 and _AMBIGUOUS.fullmatch(written):
            marks = [self._mark_for(column, written)]
            self._assumed.setdefault(column, (written, marks[0]))
        elif len(marks) == 1 and type(cell) is str and not self._given and column in self._assumed:
            earlier, mark = self._assumed[column]
            if mark != marks[0]:
                raise _ambiguous(earlier, f"{written!r} shows that the earlier")
        try:
            value = float(written.replace(_OTHER[marks[0]], "").replace(",", ".") if marks else written)
        except ValueError:
            raise CellError(
                f"{text(cell)[:40]!r} is not a number. Write it as in 1234.5, with no unit; "
                "or name its column in category_columns."
            ) from None
        return None if math.isnan(value) else min(max(value, -LARGEST), LARGEST)

    def _mark_for(self, column: str, written: str) -> str:
        proven = self._proven[column]
        usual = "." if "." in written and not self.expects_commas else None
        if not proven:
            mark = self._given or self.decimal or self._remembered or usual
        else:
            mark = self._given or (min(proven) if len(proven) == 1 else None)
        if mark is None:
            raise _ambiguous(written)
        return mark


def _plain(cell: str) -> str:
    cell = _OTHER_THOUSANDS.sub(
        "", unicodedata.normalize("NFKC", cell).strip().lower().replace("\u2212", "-")
    )
    return _TRUTHS.get(cell, cell)


def _fitting_marks(written: str) -> list[str]:
    return [mark for mark, pattern in _WITH_MARK.items() if pattern.fullmatch(written)]


def _ambiguous(written: str, start: str = "the number") -> CellError:
    return CellError(
        f"{start} {written!r} could have decimals or thousands. Name the decimal mark, with "
        "--set decimal=. or --set decimal=,"
    )
