"""Pick the text, label and id columns from a table's header or from the keys of JSON records."""

from __future__ import annotations

import json
import re
import shlex
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from jslide.io.options import ReadOptions, is_optional
from jslide.io.records import Columns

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
    options = _without_absent(names, options)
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
            raise ColumnError(f"cannot tell which of {_listing(names)} hold the text. {_text_remedy(others)}")
        text = [_find(names, name, "text_columns") for name in text]
    if label in text:
        raise ColumnError(
            f"{label!r} is both the label column and a text column. Take it out of text_columns."
        )
    return Columns(tuple(text), label, key)


def _without_absent(names: Sequence[str], options: ReadOptions) -> ReadOptions:
    """Unsets the optional columns that `names` lack, so that they are detected again or done without."""
    present = set(map(fold, names))
    if is_optional(options, "text_columns") and not present.issuperset(map(fold, options.text_columns)):
        options = replace(options, text_columns=())
    if is_optional(options, "label_column") and fold(options.label_column or "") not in present:
        options = replace(options, label_column=None)
    if is_optional(options, "id_column") and fold(options.id_column or "") not in present:
        options = replace(options, id_column=None)
    return options


def _text_remedy(candidates: Sequence[str]) -> str:
    names = [name for name in candidates if len(name) <= 40]
    if not names:
        return "Add a column of text, or set text_columns."
    example = min(names, key=lambda name: fold(name).endswith(("id", "sku", "code", "number")))
    return (
        f"Name them, as in --set {shlex.quote('text_columns=' + json.dumps([example], ensure_ascii=False))}."
    )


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
