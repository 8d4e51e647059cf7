"""JSON Lines: one object a line, with named text and label fields."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from jslide.errors import DataError
from jslide.io.columns import ColumnError, choose_columns, fold
from jslide.io.options import ReadOptions, is_optional
from jslide.io.records import Columns, Records, decode_json, split_labels
from jslide.io.streams import Lines, TextFile

_REMEDY = "JSON Lines has one whole object on each line; `jq -c '.[]'` turns a JSON array into that."


class JsonLinesReader:
    """The fields are chosen from the keys of the first block, so a record may leave some out."""

    def __init__(self, file: TextFile, options: ReadOptions, labelled: bool) -> None:
        self._file, self._options, self._labelled = file, options, labelled
        self.columns = Columns()

    def __iter__(self) -> Iterator[Records]:
        for block in self._file:
            objects = list(self._objects(block))
            if objects and not self.columns.text:
                self._choose(objects)
            records = Records()
            for line, record in objects:
                try:
                    self._add(records, record)
                except ColumnError as error:
                    raise DataError(str(error), self._file.name, line) from None
            yield records

    def _objects(self, block: Lines) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(self._file.decode(block).split("\n"), block.first):
            if not (line := line.strip().lstrip("\ufeff")):
                continue
            try:
                record = decode_json(line)
            except json.JSONDecodeError as error:
                cause = f"{line[:40]!r} is not valid JSON ({error.msg}: column {error.colno}). {_REMEDY}"
                raise DataError(cause, self._file.name, number) from None
            except RecursionError:
                raise DataError(
                    "the JSON is nested too deeply. Flatten it.", self._file.name, number
                ) from None
            if not isinstance(record, dict):
                raise DataError(f"the line is not a JSON object. {_REMEDY}", self._file.name, number)
            yield number, record

    def _choose(self, objects: list[tuple[int, dict[str, Any]]]) -> None:
        spellings = dict.fromkeys(key for _, record in objects for key in record)
        keys = {fold(key): key for key in reversed(spellings)}
        names = [key for key in spellings if keys[fold(key)] == key]
        absent = [name for name in self._options.text_columns if fold(name) not in keys]
        # A pipe's first block may be one record, which need not have every text field.
        awaited = absent if not self._labelled and len(absent) < len(self._options.text_columns) else []
        if not is_optional(self._options, "text_columns"):
            names, awaited = names + awaited, []
        try:
            columns = choose_columns(names, self._options, self._labelled)
        except ColumnError as error:
            raise DataError(str(error), self._file.name, objects[0][0]) from None
        self.columns = columns._replace(text=(*columns.text, *awaited))

    def _add(self, records: Records, record: dict[str, Any]) -> None:
        text = " ".join(part for key in self.columns.text for part in _strings(_get(record, key), key))
        labels: list[str] = []
        if key := self.columns.label:
            value = _get(record, key)
            if isinstance(value, str):
                labels = split_labels(value, self._options.label_separator)
            else:
                labels = list(filter(None, map(str.strip, _strings(value, key))))
            _check_unicode("".join(labels), key)
        if key := self.columns.id:
            if not isinstance(value := _get(record, key), str):
                raise ColumnError(f"the record has no string or number under {key!r}. Give it an id.")
            _check_unicode(value, key)
            records.ids.append(value)
        records.add(text, labels)


def _get(record: dict[str, Any], key: str) -> Any:
    if key in record:
        return record[key]
    return next((value for other, value in record.items() if fold(other) == fold(key)), None)


def _strings(value: Any, key: str) -> list[str]:
    if isinstance(value, str):
        return [value]
    items = [item for item in (value if isinstance(value, list) else [value]) if item is not None]
    if any(isinstance(item, list | dict) for item in items):
        raise ColumnError(f"{key!r} holds nested data. Make it a string, a number or a flat list of them.")
    return [item if isinstance(item, str) else json.dumps(item) for item in items]


def _check_unicode(text: str, key: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ColumnError(f"{key!r} holds half of a \\u surrogate pair. Mend or remove the escape.") from None
