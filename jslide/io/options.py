"""The settings that say how data files are read."""

from __future__ import annotations

import codecs
from collections import Counter
from dataclasses import dataclass, fields
from typing import Any

from jslide.errors import ConfigError

ID_FORMATS = ("xmc", "npz", "split")
ARROW_FORMATS = ("parquet", "arrow")
TEXT_FORMATS = ("fasttext", "jsonl", "csv", "tsv", *ARROW_FORMATS, "xlsx", "text")
FORMATS = ("auto", *ID_FORMATS, *TEXT_FORMATS)
MAX_NGRAMS = 8
WORD_RULE = 2  # the newest; data/words.py defines them
# These are no config keys: new runs have their defaults, and stored ones keep their own.
STORED_ONLY = ("word_rule", "split_rule")
# A field is a column that gives features and is not text.
FIELD_KEYS = {"category": "category_columns", "numeric": "numeric_columns", "vector": "vector_columns"}
DETECTABLE_KEYS = ("text_columns", "label_column")
COLUMN_KEYS = (*DETECTABLE_KEYS, "id_column", *FIELD_KEYS.values())
LIST_KEYS = ("text_columns", *FIELD_KEYS.values())
# What retraining takes from the base model, unless it is given.
INHERITED_KEYS = (
    *COLUMN_KEYS,
    "header",
    "label_separator",
    "multi_hot",
    "keep_brackets",
    "decimal",
    "ngrams",
    "word_rule",
    "subwords",
)


@dataclass(frozen=True)
class ReadOptions:
    """Each field is a config key. None, or no columns, means that it is worked out from the file."""

    format: str = "auto"
    text_columns: tuple[str, ...] = ()
    label_column: str | tuple[str, ...] | None = None  # several hold labels each, or are 0/1 columns
    label_separator: str = ","  # between the labels in one cell; empty for one label a cell
    id_column: str | None = None
    delimiter: str | None = None
    encoding: str = "utf-8"
    ngrams: int = 1  # the longest run of words that is a feature
    max_vocabulary: int = 1_000_000
    cache: bool = True
    category_columns: tuple[str, ...] = ()
    numeric_columns: tuple[str, ...] = ()
    vector_columns: tuple[str, ...] = ()
    header: bool = True  # without one, the columns are called 1, 2 and so on
    multi_hot: bool | None = None  # a list of 0 and 1 marks labels by their places
    keep_brackets: bool | None = None  # [misc] is a label's name, and no list
    word_rule: int = WORD_RULE
    subwords: bool = False  # character n-grams are features too
    decimal: str | None = None  # the mark, which decides a number such as 1.200

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise ConfigError(f"format must be one of {', '.join(FORMATS)}; got {self.format!r}.")
        self._check_columns()
        if not isinstance(self.label_separator, str):
            raise ConfigError(f'label_separator must be text, such as "|"; got {self.label_separator!r}.')
        if self.decimal not in (None, ".", ","):
            raise ConfigError(f"decimal must be a point or a comma; got {self.decimal!r}.")
        self._check_delimiter()
        self._check_encoding()
        if type(self.ngrams) is not int or not 1 <= self.ngrams <= MAX_NGRAMS:
            raise ConfigError(f"ngrams must be a whole number from 1 to {MAX_NGRAMS}; got {self.ngrams!r}.")
        if type(self.max_vocabulary) is not int or self.max_vocabulary < 1:
            raise ConfigError(f"max_vocabulary must be a whole number above 0; got {self.max_vocabulary!r}.")
        if type(self.word_rule) is not int or not 1 <= self.word_rule <= WORD_RULE:
            raise ConfigError(f"word_rule must be from 1 to {WORD_RULE}; got {self.word_rule!r}.")
        for key in ("cache", "header", "multi_hot", "keep_brackets", "subwords"):
            if not isinstance(value := getattr(self, key), bool) and value is not getattr(ReadOptions, key):
                raise ConfigError(f"{key} must be true or false; got {value!r}.")

    @property
    def fields(self) -> dict[str, str]:
        """The kind of each category, numeric and vector column."""
        return {column: kind for kind, key in FIELD_KEYS.items() for column in getattr(self, key)}

    @property
    def keeps_texts(self) -> bool:
        """Whether the texts are needed beside their words' counts."""
        return False

    def _check_columns(self) -> None:
        for key in COLUMN_KEYS:
            value = getattr(self, key)
            is_list = isinstance(value, list | tuple) and key != "id_column"
            if value is None and key not in LIST_KEYS:
                continue
            names = tuple(
                str(name) if type(name) is int else name for name in (value if is_list else [value])
            )
            if not all(isinstance(name, str) and name for name in names) or not (names or key in LIST_KEYS):
                form = 'names, as in ["title", "body"]' if key in LIST_KEYS else "the name of a column"
                raise ConfigError(f"{key} must be {form}; got {value!r}.")
            object.__setattr__(self, key, names if is_list or key in LIST_KEYS else names[0])
        named = Counter(column for key in FIELD_KEYS.values() for column in getattr(self, key))
        if twice := [column for column, count in named.items() if count > 1]:
            raise ConfigError(f"{twice[0]!r} is named twice in {', '.join(FIELD_KEYS.values())}. Keep one.")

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
    describes_labels: bool = False  # each row is a label and its text
    keeps_texts: bool = False
    whole_labels: tuple[str, ...] = ()  # known names that hold the separator


def is_optional(options: ReadOptions, key: str) -> bool:
    return isinstance(options, Reading) and key in options.optional


def read_settings(options: ReadOptions) -> dict[str, Any]:
    """The fields of `ReadOptions` alone, even when `options` is a whole config."""
    return {field.name: getattr(options, field.name) for field in fields(ReadOptions)}
