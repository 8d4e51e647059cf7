"""A model with other labels, made without training."""

from __future__ import annotations

import dataclasses
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jslide.data.batches import network_inputs
from jslide.data.schema import Schema
from jslide.data.tfidf import with_terms
from jslide.errors import ConfigError, DataError
from jslide.inference.host import buckets
from jslide.inference.host.backend import label_table_of
from jslide.inference.host.encoder import HostEncoder
from jslide.inference.host.labels import float_rows
from jslide.inference.neighbours import kept_rows, moved_vote
from jslide.inference.requests import as_label_set, label_id
from jslide.inference.signals.label_text import label_features_of, label_text_part
from jslide.inference.signals.pretrained import moved_text_rows
from jslide.io.matrices import column_counts, make_csr, merge_columns, row_sizes, unit, with_width
from jslide.saved.packed import packed_like
from jslide.saved.parts import Part, Saved

_SAMPLE_ROWS = 4096


class Change(NamedTuple):
    moves: np.ndarray  # [old labels]: each one's new id, or -1 if it is removed
    names: list[str]  # of the new ids, of which the added labels have the last
    texts: list[str]  # of those

    @classmethod
    def of(cls, schema: Schema, add: Any, remove: Any, rename: Any) -> Change:
        """Checks the arguments of `Model.relabel`. A merged label takes the place of its first."""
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
        return cls(moves, list(ids), list(add.values()))

    @property
    def kept(self) -> int:
        return len(self.names) - len(self.texts)

    def summed(self, counts: np.ndarray) -> np.ndarray:
        return np.bincount(self.moves + 1, counts, len(self.names) + 1)[1:].astype(np.int64)

    def firsts(self) -> np.ndarray:
        """[kept]: the first of the old labels that each was."""
        ids, firsts = np.unique(self.moves, return_index=True)
        return firsts[ids >= 0]

    def mergers(self) -> dict[int, list[int]]:
        """The old labels of each new one that has several."""
        found: dict[int, list[int]] = {}
        sizes = np.append(self.summed(np.ones(len(self.moves))), 0)
        for old in np.flatnonzero(sizes[self.moves] > 1).tolist():
            found.setdefault(int(self.moves[old]), []).append(old)
        return found


def relabelled(saved: Saved, change: Change, embed: Callable[[list[str]], np.ndarray]) -> Saved:
    """`saved` must be on the host. `embed` gives labels' vectors by its pretrained encoder, if it has one."""
    schema, new, texts = _with_names(saved.schema, change), {part.kind: part for part in saved.parts}, None
    added: dict[str, np.ndarray] = {}  # by the kind of head
    if change.texts and saved.part("sparse_encoder"):
        schema, texts = _read_texts(saved, schema, change)
        new["sparse_encoder"] = encoder = _with_words(saved.parts[0], schema, np.unique(texts.indices))
        inputs = network_inputs(texts, **saved.needed("input_scaling").config)
        added["head"] = HostEncoder(encoder.config, encoder.arrays).of_labels(inputs)
    if change.texts and saved.part("transformer"):
        added["text_head" if added else "head"] = embed(change.texts)
    for kind in new.keys() & {"head", "text_head"}:
        new[kind] = _moved_head(new[kind], change, saved.label_counts, added.get(kind))
    new["label_counts"] = dataclasses.replace(
        new["label_counts"], arrays={"label_counts": _counts(saved, change)}
    )
    if (meanings := label_features_of(saved)) is not None:
        new["label_text"] = label_text_part(
            _moved_meanings(with_width(meanings, schema.features), change, texts)
        )
    if "vote" in new:
        new["vote"] = moved_vote(saved, change.moves, schema)
    if "text_rows" in new:
        new["text_rows"] = moved_text_rows(new["text_rows"], change.moves, schema.labels)
    if buckets.KIND in new:
        index = buckets.LabelBuckets.from_part(new[buckets.KIND], saved.schema.labels)
        new[buckets.KIND] = index.moved(label_table_of(new["head"]), change.firsts()).to_part()
    return Saved([packed_like(new[part.kind], part) for part in saved.parts], schema, saved.settings)


def _as_name(name: Any, argument: str) -> str:
    if isinstance(name, bool) or not isinstance(name, str | int | np.integer) or not str(name).strip():
        raise DataError(f"{argument} has {name!r} as a label's name. Give it some text, or a number.")
    return unicodedata.normalize("NFC", str(name))


def _with_names(schema: Schema, change: Change) -> Schema:
    """Labels that were numbers keep those as their names, so that files which have them still fit."""
    odd = (name for name in change.names if not name.isdecimal())
    if not schema.featurizer and all(map(str.isdecimal, schema.label_ids)) and (name := next(odd, None)):
        raise DataError(f"the model's files give labels as numbers, so none can be called {name!r}.")
    return dataclasses.replace(schema, labels=len(change.names), label_names=change.names, declared=False)


def _read_texts(saved: Saved, schema: Schema, change: Change) -> tuple[Schema, sparse.csr_matrix]:
    """The schema with any new words, and the added labels' features."""
    if not (schema.featurizer and saved.part("label_text")):
        raise ConfigError(
            "the model was not trained on labels' text, so it cannot place a label by its text. Train it on "
            "text with --label-text; or give the new labels rows, and train with --init-from."
        )
    counts = schema.featurizer.count(change.texts)
    if not (sizes := row_sizes(counts.matrix)).all():
        raise DataError(
            f"the text of {change.names[change.kept + sizes.argmin()]!r} has no word. Give it one."
        )
    featurizer = with_terms(schema.featurizer, counts.names)
    schema = dataclasses.replace(schema, featurizer=featurizer, features=len(featurizer.vocabulary))
    return schema, featurizer.from_counts(counts, {})


def _with_words(encoder: Part, schema: Schema, needed: np.ndarray) -> Part:
    """A word that has no vector gets a random one, as long as a rare word's, to match itself by."""
    old, features = encoder.arrays["input_table"], schema.features
    known, unknown = needed[needed < len(old)], needed[needed >= len(old)]
    if not len(lacking := np.append(known[~float_rows(old, known).any(axis=1)], unknown)):
        return encoder
    assert schema.featurizer
    table = np.pad(np.asarray(old), ((0, features - len(old)), (0, 0)))
    rarest = np.argsort(-schema.featurizer.idf[: len(old)] * table[: len(old)].any(axis=1))[:_SAMPLE_ROWS]
    spread = np.sqrt(np.square(float_rows(table, rarest)).mean())
    table[lacking] = np.random.default_rng(features).normal(0, spread, (len(lacking), table.shape[1]))
    arrays = encoder.arrays | {"input_table": table}
    return Part(encoder.kind, encoder.config | {"features": features}, arrays, {"input_table": features})


def _moved_head(head: Part, change: Change, counts: np.ndarray, added: np.ndarray | None) -> Part:
    """Merged labels get the mean of their vectors, by their training rows."""
    old, ids = head.arrays["label_table"], np.pad(change.firsts(), (0, len(change.texts)))
    arrays = head.arrays | {"label_table": (table := old[ids])}
    for new, members in (mergers := change.mergers()).items():
        vectors = float_rows(old, np.array(members))
        length = np.average(np.linalg.norm(vectors, axis=1), weights=(weights := counts[members] + 1))
        is_cosine = head.config["scale"] is not None
        mean = np.average(unit(vectors) if is_cosine else vectors, 0, weights)
        table[new] = length * unit(mean[None])[0] if is_cosine else mean
    if added is not None:
        table[change.kept :] = added
    if (bias := head.arrays.get("label_bias")) is not None:
        arrays["label_bias"] = bias[ids]
        arrays["label_bias"][change.kept :] = np.median(float_rows(bias, counts == counts.min()))
        for new, members in mergers.items():
            arrays["label_bias"][new] = np.logaddexp.reduce(float_rows(bias, np.array(members)))
    if "label_counts" in arrays:
        arrays["label_counts"] = change.summed(arrays["label_counts"])
    return Part(head.kind, head.config | {"labels": len(ids)}, arrays, dict.fromkeys(head.rows, len(ids)))


def _counts(saved: Saved, change: Change) -> np.ndarray:
    """A kept row that had two labels which are now one counts once."""
    counts = change.summed(saved.label_counts)
    if rows := kept_rows(saved):
        merged = merge_columns(rows.labels, change.moves, len(counts))
        counts -= change.summed(column_counts(rows.labels)) - column_counts(merged)
    return np.minimum(counts, saved.training_rows)


def _moved_meanings(old: sparse.csr_matrix, change: Change, added: Any) -> sparse.csr_matrix:
    """Merged labels have all their texts."""
    moves = make_csr(None, change.moves + 1, np.arange(len(change.moves) + 1), change.kept + 1)
    kept = moves.T.tocsr()[1:] @ old
    return sparse.vstack([kept] if added is None else [kept, added], "csr").sorted_indices()
