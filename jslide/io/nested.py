"""The labels in a nested cell, as annotation tools export them.

An object whose values are all scores from 0 to 1 names its labels by its keys. Any other object stands for
one of its values. A list stands for all of its items, and a list of names inside another is a path.
"""

from __future__ import annotations

import ast
import contextlib
import json
import re
from typing import Any

from jslide.io.columns import LABEL_NAMES, fold
from jslide.io.values import LISTS, CellError, strings

MAX_DEPTH = 16
# The value that an object stands for, by the first of these keys that it has.
_KEYS = ("uri", *sorted(LABEL_NAMES), "choices", "taxonomy", "result", "value", "name", "code", "id")
_PRINTED = re.compile(r"""\[?\s*\{\s*(['"])(?:\\.|(?!\1).)*+\1\s*:|\[\s*\[\s*['"]""")
_TRUTHS = {"true": "1", "false": "0", "": "0"}


def printed_nest(cell: str) -> Any:
    """What a cell holds if it is nested JSON, or the same as Python prints it. Otherwise None."""
    if not _PRINTED.match(cell):
        return None
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell)
    raise CellError(f"{cell[:60]!r} starts as nested JSON does, but is none. Was it cut short?")


def nested_labels(cell: Any, depth: int = 0, is_item: bool = False) -> list[str]:
    if depth > MAX_DEPTH:
        raise CellError(f"it is nested more than {MAX_DEPTH} deep. Flatten it.")
    if isinstance(cell, dict):
        return _of_object(cell, depth, is_item)
    if not isinstance(cell, LISTS):
        return strings(cell)
    if not any(isinstance(item, (*LISTS, dict)) for item in cell):
        names = strings(cell)
        if is_item and any(name.isdecimal() for name in names):
            raise CellError("it holds lists with numbers, such as spans. Make it a flat list of labels.")
        return [" > ".join(names)] if is_item else names
    return [name for item in cell for name in nested_labels(item, depth + 1, is_item=True)]


def _of_object(cell: dict[Any, Any], depth: int, is_item: bool) -> list[str]:
    filled = {fold(str(key)): value for key, value in cell.items() if value is not None}
    key = next((key for key in _KEYS if key in filled), None)
    scores = [_score(value) for value in cell.values()]
    is_record = key is not None and (is_item or (len(cell) == 1 and key == "id"))
    if None not in scores and not is_record:
        return [str(name) for name, score in zip(cell, scores, strict=True) if score and score >= 0.5]
    if key is None and len(filled) != 1:
        raise CellError(
            f"it holds an object with the keys {list(cell)[:8]}, and none is known to name a label. "
            "Call that one label, or make the cell a list of labels."
        )
    return nested_labels(filled[key or min(filled)], depth + 1)


def _score(value: Any) -> float | None:
    if isinstance(value, (*LISTS, dict)):
        return None
    written = "".join(strings(value))
    try:
        score = float(_TRUTHS.get(written, written))
    except ValueError:
        return None
    return score if 0 <= score <= 1 else None
