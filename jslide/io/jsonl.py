"""JSON records: one object a line, or an array of them."""

from __future__ import annotations

import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any

from jslide.errors import DataError
from jslide.io import streams
from jslide.io.cells import Cells
from jslide.io.columns import (
    LABEL_NAMES,
    TEXT_NAMES,
    check_present,
    fold,
    named_columns,
    vocabulary_role,
    without_absent,
)
from jslide.io.options import ReadOptions
from jslide.io.records import Columns, as_names
from jslide.io.spelling import Float
from jslide.io.streams import TextFile

logger = logging.getLogger("jslide")

# Numbers stay as they were written, so that the tag 1.10 is not the tag 1.1.
DECODER = json.JSONDecoder(
    parse_int=str, parse_float=Float, parse_constant=lambda word: None if word == "NaN" else word
)
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_REMEDY = "Write one whole object on each line, or one array of objects."


def read_json(file: TextFile, options: ReadOptions, labelled: bool) -> Iterator[Cells]:
    blocks = _objects(file, None if labelled else (*options.text_columns, "text")[0])
    return object_cells(blocks, file.name, options, labelled)


def object_cells(
    blocks: Iterable[tuple[list[dict[str, Any]], list[int]]],
    source: str,
    options: ReadOptions,
    labelled: bool,
) -> Iterator[Cells]:
    """Of objects and their lines. A record may leave keys out, so any block may be the first to have one."""
    spellings: dict[str, list[str]] = {}  # of each key so far, by its folded form
    columns, first_line = None, 1
    for objects, lines in blocks:
        new = _new_keys(objects, spellings, options)
        if columns is None:
            first_line, trained, options = lines[0], options.text_columns, without_absent(new, options)
            columns = _first_columns(new, options, labelled, source, first_line)
            wanted = set() if options.text_columns else TEXT_NAMES | set(map(fold, trained))
        elif labelled and not options.label_column:  # refuses a second key that could hold the labels
            for key in (key for key in new if fold(key) in LABEL_NAMES and key not in columns.used):
                line = next(line for line, record in zip(lines, objects, strict=True) if key in record)
                named_columns([*columns.used, key], options, labelled, source, line)
        taken = set(map(fold, (*columns.used, options.id_column or "")))
        late = [key for key in new if fold(key) in wanted and fold(key) not in taken]
        columns = columns._replace(text=(*columns.text, *late))
        if getattr(options, "describes_labels", False):
            late = [key for key in new if vocabulary_role(key) and key not in columns.used]
            columns = columns._replace(vocabulary=(*columns.vocabulary, *late))
        keys = {
            name: [name, *(k for k in spellings.get(fold(name), []) if k not in columns.used)]
            for name in columns.used
        }
        yield Cells(
            columns, {name: _cells(objects, keys[name]) for name in keys}, len(objects), source, lines
        )
    if columns and labelled:
        check_present([keys[0] for keys in spellings.values()], options, source, first_line)
    elif columns and (absent := [name for name in columns.used if fold(name) not in spellings]):
        logger.warning(f"{source}: no record has {absent}, so they count as missing.")


def _new_keys(
    objects: list[dict[str, Any]], spellings: dict[str, list[str]], options: ReadOptions
) -> list[str]:
    """The keys that are not just another spelling of an earlier one. All are noted in `spellings`."""
    new, named = [], options.fields
    for key in dict.fromkeys(itertools.chain.from_iterable(objects)):
        if key not in (known := spellings.setdefault(fold(key), [])):
            if not known or key in named:
                new.append(key)
            known.append(key)
    return new


def _first_columns(keys: list[str], options: ReadOptions, labelled: bool, name: str, line: int) -> Columns:
    """Keys that the options name are awaited, unless the records have none of those that give features."""
    present = set(map(fold, keys))
    inputs = [*options.text_columns, *options.fields]
    labels = as_names(options.label_column) if labelled else ()
    awaited = [key for key in dict.fromkeys([*inputs, *labels]) if fold(key) not in present]
    if options.text_columns and set(inputs) <= set(awaited):
        awaited = []
    return named_columns([*keys, *awaited], options, labelled, name, line)


def _cells(objects: list[dict[str, Any]], keys: list[str]) -> list[Any]:
    if len(keys) == 1:
        return [record.get(keys[0]) for record in objects]
    return [next((record[key] for key in keys if key in record), None) for record in objects]


def _objects(file: TextFile, text_key: str | None) -> Iterator[tuple[list[dict[str, Any]], list[int]]]:
    """Each block's objects and their lines. With a `text_key`, a string in an array is a record too."""
    text, line, in_array, failure = "", 1, False, None
    for block in file:
        line, text = line if text else block.first, text + file.decode(block)
        objects, lines, at, counted, failure = [], [], 0, 0, None
        while (at := _BETWEEN_RECORDS.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            line, counted = line + text.count("\n", counted, at), at
            if text[at] == ("]" if in_array else "["):
                in_array, at = not in_array, at + 1
                continue
            try:
                record, at = DECODER.raw_decode(text, at)
            except json.JSONDecodeError as error:
                failure = DataError(_invalid(text, at, error), file.name, line)
                if text[error.pos :].strip() or len(text) - at > streams.MAX_LINE_BYTES:
                    raise failure from None
                break  # the record goes on in the next block
            except RecursionError:
                raise DataError("the JSON is nested too deeply. Flatten it.", file.name, line) from None
            if not isinstance(record, dict):
                if not (text_key and in_array and text[counted] == '"'):
                    raise DataError(
                        f"{text[counted:at][:40]!r} is not a JSON object. {_REMEDY}", file.name, line
                    )
                record = {text_key: record}
            objects.append(record)
            lines.append(line)
        text = text[at:]
        if objects:
            yield objects, lines
    if failure or in_array:
        raise failure or DataError("the JSON array is never closed. Was the file cut short?", file.name, line)


def _invalid(text: str, start: int, error: json.JSONDecodeError) -> str:
    shown, below = text[start : start + 40].partition("\n")[0], text.count("\n", start, error.pos)
    place = f"{below} lines on" if below > 1 else "on the next line" if below else f"column {error.colno}"
    return f"the record {shown!r} is not valid JSON ({error.msg.removesuffix(' at')}: {place}). {_REMEDY}"
