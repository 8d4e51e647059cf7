"""The settings that say how data files are read."""

from __future__ import annotations

import codecs
from dataclasses import dataclass, fields
from typing import Any

from jslide.errors import ConfigError

ID_FORMATS = ("xmc", "npz", "split")
TEXT_FORMATS = ("fasttext", "jsonl", "csv", "tsv", "text")
FORMATS = ("auto", *ID_FORMATS, *TEXT_FORMATS)
MAX_NGRAMS = 8
DETECTABLE_KEYS = ("text_columns", "label_column")
COLUMN_KEYS = (*DETECTABLE_KEYS, "id_column")
# What retraining takes from the earlier model, unless it is given.
INHERITED_KEYS = (*COLUMN_KEYS, "label_separator", "ngrams")


@dataclass(frozen=True)
class ReadOptions:
    """Each field is a config key. None, or no columns, means that it is worked out from the file."""

    format: str = "auto"
    text_columns: tuple[str, ...] = ()
    label_column: str | None = None
    label_separator: str = ","  # between the labels in one cell; empty for one label a cell
    id_column: str | None = None
    delimiter: str | None = None
    encoding: str = "utf-8"
    ngrams: int = 1  # the longest run of words that is a feature
    max_vocabulary: int = 1_000_000
    cache: bool = True

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise ConfigError(f"format must be one of {', '.join(FORMATS)}; got {self.format!r}.")
        columns = (self.text_columns,) if isinstance(self.text_columns, str) else self.text_columns
        if not isinstance(columns, list | tuple) or not all(isinstance(c, str) and c for c in columns):
            raise ConfigError(f'text_columns must be names, as in ["title", "body"]; got {columns!r}.')
        object.__setattr__(self, "text_columns", tuple(columns))
        for key in ("label_column", "id_column"):
            name = getattr(self, key)
            if name is not None and not (isinstance(name, str) and name):
                raise ConfigError(f"{key} must be the name of a column; got {name!r}.")
        if not isinstance(self.label_separator, str):
            raise ConfigError(f'label_separator must be text, such as "|"; got {self.label_separator!r}.')
        self._check_delimiter()
        self._check_encoding()
        if type(self.ngrams) is not int or not 1 <= self.ngrams <= MAX_NGRAMS:
            raise ConfigError(f"ngrams must be a whole number from 1 to {MAX_NGRAMS}; got {self.ngrams!r}.")
        if type(self.max_vocabulary) is not int or self.max_vocabulary < 1:
            raise ConfigError(f"max_vocabulary must be a whole number above 0; got {self.max_vocabulary!r}.")
        if not isinstance(self.cache, bool):
            raise ConfigError(f"cache must be true or false; got {self.cache!r}.")

    def _check_delimiter(self) -> None:
        if self.delimiter in ("tab", "\\t"):  # a real tab is hard to type in a shell
            object.__setattr__(self, "delimiter", "\t")
        mark = self.delimiter
        if mark is not None and (not isinstance(mark, str) or len(mark) != 1 or mark in '"\r\n'):
            raise ConfigError(f'delimiter must be one character, such as ";", or "tab"; got {mark!r}.')

    def _check_encoding(self) -> None:
        try:
            codecs.getincrementaldecoder(self.encoding)
            "a".encode(self.encoding)  # refuses codecs such as hex, which are not for text
        except (LookupError, TypeError, ValueError):
            raise ConfigError(
                f"encoding must be a text encoding, such as utf-8, cp1252 or utf-16; got {self.encoding!r}."
            ) from None


@dataclass(frozen=True)
class Reading(ReadOptions):
    """How to read one file, with what a model remembers filled in."""

    optional: tuple[str, ...] = ()  # the keys whose columns the file may lack


def is_optional(options: ReadOptions, key: str) -> bool:
    return isinstance(options, Reading) and key in options.optional


def read_settings(options: ReadOptions) -> dict[str, Any]:
    """The fields of `ReadOptions` alone, even when `options` is a whole config."""
    return {field.name: getattr(options, field.name) for field in fields(ReadOptions)}
