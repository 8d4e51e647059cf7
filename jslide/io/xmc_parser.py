"""Parse a block of `label,label feature:value feature:value` lines.

NumPy finds the separators and Arrow converts the text between them where it lies. Both release the GIL, and
no Python runs per line or per number, so blocks parse in parallel.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_matrix

from jslide.errors import DataError
from jslide.io.matrices import MAX_SIZE, as_indicator, make_csr, row_of
from jslide.io.streams import Lines

_LINE_FEED, _SPACE, _PLUS, _COMMA, _COLON = b"\n +,:"
_ROW_SHAPE = "A row looks like '3,17 0:0.5 42:1': labels joined by commas, then feature:value pairs."


class Header(NamedTuple):
    rows: int
    features: int
    labels: int | None  # None for one matrix of the split layout, whose lines hold pairs only


class Parsed(NamedTuple):
    """One row for each line, blank ones too. A matrix is as wide as its largest id needs."""

    features: csr_matrix
    labels: csr_matrix
    blank: np.ndarray  # [rows] bool
    lines: np.ndarray  # [rows] the number of each row's line


class _Failure(Exception):
    def __init__(self, line: int, cause: str) -> None:
        self.line, self.cause = line, cause  # the line counts from 0 within the block


def parse_block(block: Lines, header: Header | None, name: str) -> Parsed:
    data, failure = block.data, None
    while data:
        try:
            parsed = _parse(data, block.first, header)
            if failure is None:
                return parsed
            break
        except _Failure as found:
            # Each check sweeps the whole block, so a later check may yet fail on an earlier line.
            failure = found
            starts = np.append(0, np.flatnonzero(np.frombuffer(data, np.uint8) == _LINE_FEED) + 1)
            data = data[: starts[found.line]]
    assert failure is not None
    raise DataError(failure.cause, name, block.first + failure.line)


def _replace(data: bytes, pattern: str, replacement: str) -> bytes:
    return pc.replace_substring_regex(pa.array([data], pa.binary()), pattern, replacement)[0].as_py()


def _holds(data: bytes, characters: bytes) -> bool:
    """Unlike `in`, this searches without the GIL."""
    array = np.frombuffer(data, np.uint8)
    return any((array == character).any() for character in characters)


def _parse(data: bytes, first_line: int, header: Header | None) -> Parsed:
    comments = None
    if _holds(data, b"#"):
        comments = pc.match_substring_regex(pa.array(data.split(b"\n")[:-1], pa.binary()), r"^[ \t\r]*#")
        data = _replace(data, r"#[^\n]*", "")
    has_letters = bool(np.frombuffer(data, np.uint8).max() > _COLON)
    if has_letters and _holds(data, b"q"):
        data = _replace(data, r"(?m)(^|[ \t])qid:[0-9]+([ \t\r]|$)", " ")
    fields = _Fields(data, may_be_hexadecimal=has_letters and _holds(data, b"xX"))
    features, first_pair = _pairs(fields, header)
    labels, has_head = _labels(fields, first_pair, header)
    blank = ~has_head & (np.diff(features.indptr) == 0)
    lines = first_line + np.arange(len(blank))
    if comments is None:
        return Parsed(features, labels, blank, lines)
    return select_rows(Parsed(features, labels, blank, lines), ~comments.to_numpy(zero_copy_only=False))


def select_rows(parsed: Parsed, keep: np.ndarray) -> Parsed:
    """Drop some of the blank rows. They hold no values, so only the offsets change."""
    ends = np.append(True, keep)
    features, labels = (make_csr(m.data, m.indices, m.indptr[ends], m.shape[1]) for m in parsed[:2])
    return Parsed(features, labels, parsed.blank[keep], parsed.lines[keep])


class _Fields:
    """The text cut at every blank, comma and colon. Field i, which may be empty, ends at separator i."""

    def __init__(self, data: bytes, may_be_hexadecimal: bool) -> None:
        self.data, self.may_be_hexadecimal, self._has_plus = data, may_be_hexadecimal, _holds(data, b"+")
        self.bytes = np.frombuffer(data, np.uint8)
        is_separator = self.bytes <= _SPACE
        is_separator |= self.bytes == _COLON
        is_separator |= self.bytes == _COMMA
        positions = np.flatnonzero(is_separator)
        self.separators = self.bytes.take(positions)
        bounds = np.empty(len(positions) + 1, np.int32)
        bounds[0], bounds[1:] = -1, positions
        self.starts, self.ends = bounds[:-1] + 1, bounds[1:]
        self.colons = np.flatnonzero(self.separators == _COLON)
        controls = np.flatnonzero(self.separators < _SPACE)
        kinds = self.separators[controls]
        self.line_ends = controls[kinds == _LINE_FEED]
        self.refuse(
            (kinds != _LINE_FEED) & (kinds != ord("\t")) & (kinds != ord("\r")),
            controls,
            lambda i: (
                f"control character 0x{self.separators[i]:02x}. The file is damaged or is not UTF-8 text; "
                "write it again."
            ),
        )

    def text(self, field: int) -> str:
        return _shorten(self.data[self.starts[field] : self.ends[field]])

    def token(self, field: int) -> str:
        """All that stands between the blanks on either side of a field."""
        start, end = int(self.starts[field]), int(self.ends[field])
        start = max(self.data.rfind(blank, 0, start) for blank in b" \t\r\n") + 1
        end = min(at for blank in b" \t\r\n" if (at := self.data.find(blank, end)) >= 0)
        return _shorten(self.data[start:end])

    def refuse(self, bad: np.ndarray, fields: np.ndarray, cause: Callable[[int], str]) -> None:
        if bad.any():
            raise self.failure(int(fields[bad.argmax()]), cause)

    def failure(self, field: int, cause: Callable[[int], str]) -> _Failure:
        return _Failure(int(np.searchsorted(self.line_ends, field)), cause(field))

    def numbers(self, fields: np.ndarray, kind: type) -> np.ndarray | None:
        """The fields as numbers, or None if one is not."""
        if not len(fields):
            return np.empty(0, kind)
        starts = self.starts.take(fields)
        if self._has_plus:  # not every Arrow takes a leading plus
            after = self.bytes.take(starts + 1, mode="clip")
            starts += (self.bytes[starts] == _PLUS) & (after >= ord("."))
        # Arrow's strings must touch, so the gaps between the fields are strings too, but null: no copy.
        offsets = np.empty(2 * len(fields), np.int32)
        offsets[0::2], offsets[1::2] = starts, self.ends.take(fields)
        every_other = np.full(len(offsets) // 8 + 1, 0b01010101, np.uint8)
        buffers = [pa.py_buffer(part) for part in (every_other, offsets, self.data)]
        strings = pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers, len(fields) - 1)
        try:
            numbers = pc.cast(strings, pa.from_numpy_dtype(kind))
        except (pa.ArrowInvalid, UnicodeDecodeError):
            return None
        return np.frombuffer(numbers.buffers()[1], kind, len(numbers))[::2].copy()

    def floats(self, fields: np.ndarray, kind: type, cause: Callable[[int], str]) -> np.ndarray:
        numbers = self.numbers(fields, kind)
        if numbers is not None:
            return numbers
        while len(fields) > 1:  # Arrow does not say which one it was
            first, second = np.array_split(fields, 2)
            fields = first if self.numbers(first, kind) is None else second
        raise self.failure(int(fields[0]), cause)


def _shorten(raw: bytes) -> str:
    return repr(raw[:40].decode(errors="replace") + ("..." if len(raw) > 40 else ""))


def _ids(fields: _Fields, where: np.ndarray, noun: str, declared: int | None) -> tuple[np.ndarray, int]:
    """The ids, and the width that they need."""

    def not_a_number(field: int) -> str:
        text = fields.text(field)
        if "__label__" in text:
            return f"{text} is not an integer id. This is fastText's format: use --set format=fasttext."
        return f"{noun} {text} is not an integer id. {_ROW_SHAPE}"

    # Arrow's integers would accept 0x1f, and its floats do not.
    ids = None if fields.may_be_hexadecimal else fields.numbers(where, np.uint32)
    if ids is None:
        ids = fields.floats(where, np.float64, not_a_number)
        fields.refuse(~np.isfinite(ids), where, not_a_number)
        hint = " libsvm's +1/-1 files are not read: write the classes as 1 and 0." if noun == "label" else ""
        fields.refuse(ids < 0, where, lambda i: f"{noun} {fields.text(i)} is negative. Ids start at 0.{hint}")
        fields.refuse(
            ids != np.floor(ids),
            where,
            lambda i: f"{noun} {fields.text(i)} is not a whole number. Number the {noun}s 0, 1, 2 and so on.",
        )
    width = int(ids.max()) + 1 if len(ids) else 0
    if declared is not None and width > declared:
        remedy = "Ids start at 0; is the file 1-based?" if width == declared + 1 else "Fix the id or header."
        fields.refuse(
            ids >= declared,
            where,
            lambda i: f"{noun} {fields.text(i)[1:-1]}, but the header declares {declared} {noun}s. {remedy}",
        )
    if width > MAX_SIZE:
        fields.refuse(
            ids >= MAX_SIZE,
            where,
            lambda i: (
                f"{noun} {fields.text(i)[1:-1]} is above the largest id allowed, {MAX_SIZE - 1}. "
                f"Number the {noun}s from 0 without gaps."
            ),
        )
    return ids.view(np.int32) if ids.dtype == np.uint32 else ids.astype(np.int32), width


def _pairs(fields: _Fields, header: Header | None) -> tuple[csr_matrix, np.ndarray]:
    """The features, and for each line the field at which its labels must end."""
    keys, values = fields.colons, fields.colons + 1

    def not_a_pair(field: int) -> str:
        token = fields.token(field)
        if fields.separators[field + 1] == _COMMA:
            return f"{token} has a comma in its value. Write decimals with a point, and part pairs by spaces."
        return f"{token} is not a feature:value pair. {_ROW_SHAPE}"

    def bad_value(field: int) -> str:
        if fields.starts[field] == fields.ends[field]:
            return f"{fields.token(field)} has no value. Was the file cut short?"
        return f"the value in {fields.token(field)} is not a finite 32-bit number. Fix or remove the pair."

    # Index -1 wraps to the block's last line feed, which is right for the first field.
    joined = (fields.separators.take(values) > _SPACE) | (fields.separators.take(keys - 1) > _SPACE)
    fields.refuse(joined, keys, not_a_pair)
    noun = "column" if header and header.labels is None else "feature"
    ids, width = _ids(fields, keys, noun, header.features if header else None)
    numbers = fields.floats(values, np.float32, bad_value)
    fields.refuse(~np.isfinite(numbers), values, bad_value)

    offsets = np.append(0, np.searchsorted(keys, fields.line_ends))
    first_pair = fields.line_ends + 1
    has_pairs = offsets[:-1] < offsets[1:]
    first_pair[has_pairs] = keys[offsets[:-1][has_pairs]]
    features = make_csr(numbers, ids, offsets, width)
    features.sum_duplicates()
    if features.nnz < len(keys) and not (finite := np.isfinite(features.data)).all():
        cause = "the values of a repeated feature add up to more than a 32-bit number holds. Scale them down."
        raise _Failure(row_of(features, finite.argmin()), cause)
    return features, first_pair


def _labels(fields: _Fields, first_pair: np.ndarray, header: Header | None) -> tuple[csr_matrix, np.ndarray]:
    """The labels, and for each line whether anything stands before its pairs."""
    is_label = fields.starts < fields.ends
    is_label[fields.colons] = is_label[fields.colons + 1] = False
    labels, commas = np.flatnonzero(is_label), np.flatnonzero(fields.separators == _COMMA)
    label_line, comma_line = (np.searchsorted(fields.line_ends, found) for found in (labels, commas))

    def stray(field: int) -> str:
        return (
            f"{fields.token(field)} is neither a feature:value pair nor in the list of labels. {_ROW_SHAPE}"
        )

    if header and header.labels is None:
        shape = "A file with a two-number header holds only column:value pairs."
        for found in (labels, commas):
            fields.refuse(found >= 0, found, lambda i: f"{fields.token(i)} is not a pair. {shape}")
    fields.refuse(labels >= first_pair[label_line], labels, stray)
    fields.refuse(commas >= first_pair[comma_line], commas, stray)
    ids, width = _ids(fields, labels, "label", header.labels if header else None)
    no_comma_between = np.diff(np.searchsorted(commas, labels)) == 0
    fields.refuse(no_comma_between & (np.diff(label_line) == 0), labels[1:], stray)

    offsets = np.append(0, np.searchsorted(labels, fields.line_ends, side="right"))
    has_head = offsets[:-1] < offsets[1:]
    has_head[comma_line] = True
    return as_indicator(make_csr(None, ids, offsets, width)), has_head
