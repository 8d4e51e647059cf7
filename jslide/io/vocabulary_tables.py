"""A vocabulary from a table: a row or several for each label, with synonyms, parents and replacements."""

from __future__ import annotations

import contextlib
import logging
import re
import unicodedata
from collections.abc import Collection, Sequence

from jslide.io.columns import column_language, fold, vocabulary_role
from jslide.io.printed import MISSING, BrokenList, printed_list
from jslide.io.records import Records
from jslide.io.vocabulary import Vocabulary, chosen_languages, distinct

logger = logging.getLogger("jslide")

_TITLES = ("preflabel", "label", "name", "title", "headline")  # how the columns of short texts start


def from_table(
    names: list[str], blocks: Sequence[Records], wanted: Sequence[str], source: str
) -> tuple[dict[str, str], Vocabulary]:
    """The text of each label by its name, and the rest. `names` has the label of each row."""
    columns = blocks[-1].columns  # in JSON, any record may be the first to have a key
    tags = {column: column_language(column) for column in (*columns.text, *columns.vocabulary)}
    languages = chosen_languages(list(dict.fromkeys(map(tags.__getitem__, columns.text))), wanted, source)
    ranks = {tag: rank for rank, tag in enumerate(["", *distinct([*wanted, *languages])])}
    cells = {
        column: [cell for block in blocks for cell in block.cells.get(column, [""] * len(block.texts))]
        for column, tag in tags.items()
        if tag in ranks or not wanted
    }
    read = [column for column in columns.text if column in cells]
    short = [column for column in read if fold(column).startswith(_TITLES)] or read
    short = sorted(short, key=lambda column: ranks[tags[column]])
    texts, titles = dict.fromkeys(names, ""), dict[str, str]()
    lists: dict[str, dict[str, list[str]]] = {"synonyms": {}, "parents": {}, "replaced_by": {}}
    for row, name in enumerate(names):
        texts[name] = texts[name].strip() or " ".join(str(cells[column][row]) for column in read)
        filled = [(title, tags[column]) for column in short if (title := str(cells[column][row]).strip())]
        # Later rows, and other languages, give other names for the label.
        for title, _ in filled[:1] + [each for each in filled[1:] if each[1]]:
            if titles.setdefault(name, title) != title:
                lists["synonyms"].setdefault(name, []).append(title)
    for column in filter(cells.__contains__, columns.vocabulary):
        role = vocabulary_role(column) or ""
        if role == "synonyms":
            rows = _synonyms(cells[column], column, source)
        else:
            rows = [_labels(cell, texts) for cell in cells[column]]
        for name, items in zip(names, rows, strict=True):
            lists[role].setdefault(name, []).extend(items)
    synonyms, parents, retired = (
        {name: kept for name, items in each.items() if (kept := distinct(map(str.strip, items)))}
        for each in lists.values()
    )
    return texts, Vocabulary(titles, synonyms, parents, retired, languages)


def _synonyms(cells: list[str | list[str]], column: str, source: str) -> list[list[str]]:
    """A comma parts none, since many hold one, as "Resorption, Fetal" does."""
    rows = list(map(_listed, cells))
    plain = [row for row in rows if isinstance(row, str)]
    separator = "[|\n]" if any("|" in cell for cell in plain) else "[;\n]"
    with_commas = [cell for cell in plain if "," in cell]
    if with_commas and not any(re.search(separator, cell) for cell in plain):
        logger.warning(
            f"{source}: in {column!r}, {with_commas[0][:60]!r} is read as one synonym. If it is several, "
            "part them with | or ;."
        )
    return [re.split(separator, row) if isinstance(row, str) else row for row in rows]


def _labels(cell: str | list[str], known: Collection[str]) -> list[str]:
    """A known label is whole, whatever it holds."""
    if isinstance(cell, str) and (whole := unicodedata.normalize("NFC", cell.strip())) in known:
        return [whole]
    if isinstance(items := _listed(cell), str):
        items = items.split(next((mark for mark in "|;,\n" if mark in items), "|"))
    return [unicodedata.normalize("NFC", item) for item in items]


def _listed(cell: str | list[str]) -> str | list[str]:
    """Its items, if it is a list or a printed one."""
    if not isinstance(cell, str):
        return cell
    if (text := cell.strip()) in MISSING - {"NA"}:  # which may be sodium
        return []
    with contextlib.suppress(BrokenList):  # then it is text that starts with a bracket
        if (items := printed_list(text)) is not None:
            return [item for item in items if item]
    return text
