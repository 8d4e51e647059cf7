"""Pick the text, label and id columns from a table's header or from the keys of JSON records."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

from jslide.data.options import ReadOptions
from jslide.data.records import Columns

LABEL_NAMES = frozenset(
    [
        "label",
        "labels",
        "tag",
        "tags",
        "category",
        "categories",
        "class",
        "classes",
        "topic",
        "topics",
        "target",
    ]
)
TEXT_NAMES = frozenset(
    [
        "text",
        "title",
        "name",
        "headline",
        "subject",
        "description",
        "body",
        "content",
        "abstract",
        "summary",
        "question",
        "query",
        "sentence",
    ]
)


class ColumnError(Exception):
    """The names at hand do not say which columns to read. The reader adds the file and the line."""


def fold(name: str) -> str:
    """A name apart from its letter case, its spacing and any stray byte-order mark."""
    return re.sub(r"[\s_\-\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())


def choose_columns(names: Sequence[str], options: ReadOptions, labelled: bool) -> Columns:
    """Labels are needed only if `labelled`, and ids only if not."""
    label = _label_column(names, options) if labelled else None
    key = _find(names, options.id_column, "id_column") if options.id_column and not labelled else None
    if options.text_columns:
        text = [_find(names, wanted, "text_columns") for wanted in options.text_columns]
    else:
        taken = {"", "id", *(fold(name or "") for name in (label, options.label_column, options.id_column))}
        others = [
            name for name in names if fold(name) not in taken and (labelled or fold(name) not in LABEL_NAMES)
        ]
        text = [name for name in others if fold(name) in TEXT_NAMES]
        # A lone column is the text only beside a known one: else any line at all would pass for a header.
        if not text and len(others) == 1 and any(fold(name) for name in names if name not in others):
            text = others
        if not text:
            raise ColumnError(
                f"cannot tell which of {_listing(names)} hold the text. "
                "Name them, as in --set 'text_columns=[\"title\"]'."
            )
        text = [_find(names, name, "text_columns") for name in text]
    if label in text:
        raise ColumnError(
            f"{label!r} is both the label column and a text column. Take it out of text_columns."
        )
    return Columns(tuple(text), label, key)


def _label_column(names: Sequence[str], options: ReadOptions) -> str:
    if options.label_column:
        return _find(names, options.label_column, "label_column")
    text = set(map(fold, options.text_columns))
    found = [name for name in names if fold(name) in LABEL_NAMES - text]
    if len(found) != 1:
        raise ColumnError(
            f"cannot tell which of {_listing(found or names)} holds the labels. "
            "Name it with --set label_column=NAME."
        )
    return found[0]


def _find(names: Sequence[str], wanted: str, setting: str) -> str:
    found = [name for name in names if name == wanted] or [
        name for name in names if fold(name) == fold(wanted)
    ]
    if not found:
        raise ColumnError(
            f"there is no column {wanted!r} among {_listing(names)}. Rename one, or set {setting}."
        )
    if len(found) > 1:
        raise ColumnError(f"{len(found)} columns are named {wanted!r}. Give each a name of its own.")
    return found[0]


def _listing(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:12])
    return f"[{shown}{', ...' if len(names) > 12 else ''}]"
