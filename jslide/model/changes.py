"""Checks what `Model.relabel` is asked for, and works out the new ids."""

from __future__ import annotations

import dataclasses
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np

from jslide.data.schema import Schema
from jslide.data.tfidf import with_terms
from jslide.data.vocabulary import settled
from jslide.errors import ConfigError, DataError
from jslide.io.label_texts import LabelTexts
from jslide.io.matrices import row_sizes
from jslide.io.vocabulary import Vocabulary
from jslide.model.requests import as_label_set, label_id
from jslide.scoring.change import Change

_LEAVING = "\0"  # no name holds it


def change_of(schema: Schema, path_separator: str | None, add: Any, remove: Any, rename: Any) -> Change:
    """A merged label takes the position of its first."""
    details, add = (add.vocabulary, add.in_use()) if isinstance(add, LabelTexts) else (None, add)
    for argument, given in (("add", add), ("rename", rename)):
        if not isinstance(given, Mapping):
            raise DataError(f"{argument} must be a mapping, such as a dict; got {given!r:.40}.")
    names: list[str | None] = list(schema.label_ids)
    for label in as_label_set(remove, schema, "remove"):
        names[label] = None
    for old, new in rename.items():
        if names[label := label_id(old, schema, "rename")] is None:
            raise DataError(f"the label {old!r} is both removed and renamed. Choose one.")
        names[label] = _as_name(new, "rename")
    ids = {name: i for i, name in enumerate(dict.fromkeys(n for n in names if n is not None))}
    moves = np.array([-1 if name is None else ids[name] for name in names], np.int32)
    for given, text in add.items():
        if (name := _as_name(given, "add")) in ids:
            raise DataError(f"add has {name!r}, which is a label already. To replace it, remove it too.")
        if not (isinstance(text, str) and text.strip()):
            raise DataError(f"the added label {name!r} needs a text to be found by; got {text!r:.40}.")
        ids[name] = len(ids)
    if not ids:
        raise DataError("every label is removed. Keep or add at least one.")
    details = details or Vocabulary({_as_name(name, "add"): text.strip() for name, text in add.items()})
    vocabulary = _vocabulary(schema, names, details, ids, path_separator)
    changed = dataclasses.replace(_with_names(schema, list(ids)), vocabulary=vocabulary)
    _ = changed.hierarchy  # a merger may close a cycle
    return Change(moves, list(add.values()), None, changed)


def _vocabulary(
    schema: Schema, names: list[str | None], added: Vocabulary, ids: Mapping[str, int], separator: str | None
) -> Vocabulary:
    """`names` has each old label's new one. Of merged labels, the one that had that name stays."""
    if in_use := [name for name in added.retired if name in ids]:
        raise DataError(f"add retires {in_use[0]!r}, which is a label. Rename or remove it instead.")
    new_name = dict(zip(schema.label_ids, names, strict=True))
    staying = {new: old for old, new in reversed(new_name.items())}
    staying |= {old: old for old, new in new_name.items() if new == old}
    # The others are marked while they hand over, since their names may be given to other labels.
    spelled = {old: new if new and staying[new] == old else _LEAVING + old for old, new in new_name.items()}
    leaving = {spelled[old]: [new] if new else [] for old, new in new_name.items() if spelled[old] != new}
    vocabulary = (schema.vocabulary or Vocabulary()).respelled(lambda name: spelled.get(name, name))
    vocabulary |= Vocabulary(retired=leaving) | added
    for name in ids:
        if separator and separator in name and name not in new_name:  # a new path says where it belongs
            steps = name.split(separator)
            starts = (separator.join(steps[:count]) for count in range(len(steps) - 1, 0, -1))
            vocabulary.parents[name] = [start for start in starts if start in ids][:1]
            vocabulary.titles[name] = added.titles.get(name, name).removeprefix(name.removesuffix(steps[-1]))
    vocabulary = settled(vocabulary, ids)
    retired = vocabulary.retired | {old: [new] if new else [] for old, new in new_name.items()}
    retired = {old: new for old, new in retired.items() if old not in ids and old not in leaving}
    return dataclasses.replace(vocabulary, retired=retired)


def with_features(change: Change, has_label_text: bool) -> Change:
    """With the features of the added labels' texts, and any new words."""
    if not ((featurizer := change.schema.featurizer) and has_label_text):
        raise ConfigError(
            "the model was not trained on labels' text, so it cannot place a label by its text. Train it on "
            "text with --label-text; or give the new labels rows, and train with --init-from."
        )
    counts = featurizer.count(change.texts)
    if not (sizes := row_sizes(counts.matrix)).all():
        name = list(change.schema.label_ids)[change.kept + sizes.argmin()]
        raise DataError(f"the text of {name!r} has no word. Give it one.")
    featurizer = with_terms(featurizer, counts.names)
    schema = dataclasses.replace(change.schema, featurizer=featurizer, features=len(featurizer.vocabulary))
    return change._replace(features=featurizer.from_counts(counts, {}).features, schema=schema)


def _as_name(name: Any, argument: str) -> str:
    if isinstance(name, bool) or not isinstance(name, str | int | np.integer) or not str(name).strip():
        raise DataError(f"{argument} has {name!r} as a label's name. Give it some text, or a number.")
    return unicodedata.normalize("NFC", str(name))


def _with_names(schema: Schema, names: list[str]) -> Schema:
    """Labels that were numbers keep those as their names, so that files which have them still fit."""
    odd = (name for name in names if not name.isdecimal())
    if not schema.featurizer and all(map(str.isdecimal, schema.label_ids)) and (name := next(odd, None)):
        raise DataError(f"the model's files give labels as numbers, so none can be called {name!r}.")
    return dataclasses.replace(schema, labels=len(names), label_names=names, declared=False)
