"""Pick the text, label, id and other columns from a table's header or from the keys of JSON records."""

from __future__ import annotations

import functools
import json
import re
import shlex
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from jslide.errors import DataError
from jslide.io.options import FIELD_KEYS, LIST_KEYS, ReadOptions, is_optional
from jslide.io.records import Columns, as_names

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
_KEY_NAMES = frozenset(["id", "code", "key", "uri", "labelid"])
# Where no column has one of the usual names, these are tried in turn.
_OTHER_LABEL_NAMES = ("targetind", "cats", "subjects", "subjecturis", "accept", "annotations")
_IN_LANGUAGE = r"[ _@:.](?P<language>[a-z]{2,3})(-\w+)?"
_LABEL_IN_LANGUAGE = re.compile(rf"(?i)(pref_?label|label|name|title|text|description){_IN_LANGUAGE}")
_SYNONYMS_IN_LANGUAGE = re.compile(rf"(?i)(synonyms?|alt_?labels?){_IN_LANGUAGE}")
_VOCABULARY_ROLES = {
    "synonyms": re.compile(r"(synonyms?|altlabels?|alias(es)?)\d*"),
    "parents": re.compile(r"(parent|broader)(id|code|label|uri)?s?\d*"),
    "replaced_by": re.compile(r"(is)?replacedby"),
}
_ROW_NUMBERS = re.compile(r"indexlevel\d+|unnamed:\d+")  # as pandas saves its index, folded
_VERDICT = "answer"


class ColumnError(Exception):
    """The names at hand do not say which columns to read. The reader adds the file and the line."""


@functools.lru_cache(1 << 16)
def fold(name: str) -> str:
    """A name apart from its letter case, its spacing and any stray byte-order mark."""
    return re.sub(r"[\s_\-\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())


def is_known_name(name: str) -> bool:
    return fold(name) in LABEL_NAMES | TEXT_NAMES | _KEY_NAMES or bool(_LABEL_IN_LANGUAGE.fullmatch(name))


def vocabulary_role(name: str) -> str | None:
    """What a column of this name holds in a table of labels, if that is no text of theirs."""
    if _SYNONYMS_IN_LANGUAGE.fullmatch(name):
        return "synonyms"
    return next((role for role, names in _VOCABULARY_ROLES.items() if names.fullmatch(fold(name))), None)


def column_language(name: str) -> str:
    """Such as "en" for label_en. Empty if the name has none."""
    found = _LABEL_IN_LANGUAGE.fullmatch(name) or _SYNONYMS_IN_LANGUAGE.fullmatch(name)
    return found["language"].lower() if found else ""


def numbered_repeats(names: Sequence[str], options: ReadOptions) -> list[str]:
    """A label column may come several times. Its repeats are named as pandas does it: label.1, label.2."""
    repeatable = set(map(fold, as_names(options.label_column))) or LABEL_NAMES
    repeats = (names[:at].count(name) * (fold(name) in repeatable) for at, name in enumerate(names))
    return [f"{name}.{count}" if count else name for name, count in zip(names, repeats, strict=True)]


def named_columns(
    names: Sequence[str], options: ReadOptions, labelled: bool, source: str, line: int | None = None
) -> Columns:
    """`choose_columns` for a source whose `names` are certain, as a CSV file's header is not."""
    try:
        return choose_columns(names, options, labelled, are_certain=True)
    except ColumnError as error:
        raise DataError(str(error), source, line) from None


def choose_columns(
    names: Sequence[str], options: ReadOptions, labelled: bool, are_certain: bool = False
) -> Columns:
    """Labels are needed only if `labelled`, and ids only if not. Labelled rows give any that they have."""
    names = [name for name in names if not _ROW_NUMBERS.fullmatch(fold(name)) or name == options.id_column]
    options = without_absent(names, options)
    label = _label_column(names, options) if labelled else None
    has_ids = options.id_column and (not labelled or fold(options.id_column) in map(fold, names))
    key = _find(names, options.id_column or "", "id_column") if has_ids else None
    fields = tuple(_find(names, wanted, FIELD_KEYS[kind]) for wanted, kind in options.fields.items())
    labels, is_of_labels = (
        as_names(label or options.label_column),
        getattr(options, "describes_labels", False),
    )
    vocabulary = tuple(filter(vocabulary_role, names)) if is_of_labels else ()
    if options.text_columns:
        text = [_find(names, wanted, "text_columns") for wanted in options.text_columns]
    else:
        taken = {"", "id", *map(fold, (*labels, *fields, *vocabulary, options.id_column or ""))}
        others = [
            name for name in names if fold(name) not in taken and (labelled or fold(name) not in LABEL_NAMES)
        ]
        text = [
            name
            for name in others
            if fold(name) in TEXT_NAMES or (is_of_labels and _LABEL_IN_LANGUAGE.fullmatch(name))
        ] or [name for name in others if name == "data" and are_certain]  # an object that holds the text
        # A lone column is the text only beside a known one: else any line at all would pass for a header.
        is_header = are_certain or any(fold(name) for name in names if name not in others)
        if not (text or fields) and len(others) == 1 and is_header:
            text = others
        if not (text or fields or (label and vocabulary and not others)):
            remedy = "Give it a header that has label and text." if is_of_labels else _text_remedy(others)
            raise ColumnError(f"cannot tell which of {_listing(names)} hold the text. {remedy}")
        text = [_find(names, name, "text_columns") for name in text]
    if labelled and (both := set(labels) & {*text, *fields}):
        raise ColumnError(
            f"{min(both)!r} is both a label column and one that gives features. Take it out of "
            f"{'text_columns' if min(both) in text else 'the others'}."
        )
    columns = Columns(tuple(text), label, key, fields, vocabulary=vocabulary)
    if labelled and _VERDICT in names and _VERDICT not in columns.used:
        columns = columns._replace(verdict=_VERDICT)
    known = {"", *map(fold, (*columns.used, options.id_column or ""))}
    return columns._replace(unused=tuple(name for name in names if fold(name) not in known))


def check_present(names: Sequence[str], options: ReadOptions, source: str, line: int) -> None:
    """Refuses `names` that lack a column which `options` name for labelled rows."""
    try:
        for key in ("label_column", *LIST_KEYS):
            for wanted in as_names(getattr(options, key)):
                _find(names, wanted, key)
    except ColumnError as error:
        raise DataError(str(error), source, line) from None


def without_absent(names: Sequence[str], options: ReadOptions) -> ReadOptions:
    """Unsets the optional columns that `names` lack, so that they are detected again or done without."""
    present = set(map(fold, names))
    numbers_are_void = not options.header and "1" not in present  # the model's files had no names; this has
    for key in ("text_columns", "label_column", "id_column"):
        wanted = set(map(fold, as_names(getattr(options, key))))
        is_void = numbers_are_void and all(map(str.isdecimal, wanted))
        if (is_optional(options, key) or is_void) and not present >= wanted:
            options = replace(options, **{key: getattr(ReadOptions, key)})
    return options


def _text_remedy(candidates: Sequence[str]) -> str:
    names = [name for name in candidates if len(name) <= 40]
    if not names:
        return "Add a column of text, or set text_columns."
    example = min(names, key=lambda name: fold(name).endswith(("id", "sku", "code", "number")))
    return (
        f"Name them, as in --set {shlex.quote('text_columns=' + json.dumps([example], ensure_ascii=False))}."
    )


def _label_column(names: Sequence[str], options: ReadOptions) -> str | tuple[str, ...] | None:
    def with_repeats(first: str) -> str | tuple[str, ...]:
        repeats = [name for name in names if re.fullmatch(re.escape(first) + r"\.\d+", name)]
        return (first, *repeats) if repeats else first

    if options.label_column:
        found = [_find(names, wanted, "label_column") for wanted in as_names(options.label_column)]
        return with_repeats(found[0]) if isinstance(options.label_column, str) else tuple(found)
    inputs = set(map(fold, (*options.text_columns, *options.fields)))
    found = [name for name in names if fold(name) in LABEL_NAMES - inputs]
    if getattr(options, "describes_labels", False):  # with no such column, the rows are in the labels' order
        keys = [name for name in names if fold(name) in _KEY_NAMES]
        if not any(is_known_name(name) for name in names if name not in (*found, *keys)):
            found = sorted([*found, *keys], key=names.index)  # as in uri,label, where the label is the text
        return next(iter(found or keys), None)
    numbered = [
        name for name in names if re.sub(r"\d+$", "", fold(name)) in LABEL_NAMES and fold(name) not in inputs
    ]
    if not found and len({re.sub(r"\d+$", "", fold(name)) for name in numbered}) == 1:
        return tuple(numbered)  # such as tag1, tag2, tag3
    for other in _OTHER_LABEL_NAMES:
        found = found or [name for name in names if fold(name) == other and other not in inputs]
    if len(found) != 1:
        raise ColumnError(
            f"cannot tell which of {_listing(found or names)} holds the labels. "
            "Name it with --set label_column=NAME, or list several: 'label_column=[a,b]'."
        )
    return with_repeats(found[0])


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
