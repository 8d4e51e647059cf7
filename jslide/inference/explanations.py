"""Why a row got a label."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from jslide.data.words import SUBWORD
from jslide.inference.host.backend import HostBackend
from jslide.inference.neighbours import Voters
from jslide.inference.signals.label_text import label_features_of
from jslide.io.matrices import rows_between
from jslide.saved.parts import Saved

_WORDS, _ROWS = 5, 3


class Neighbour(NamedTuple):
    row: int  # its place among the training rows, from 0
    cosine: float
    words: list[str]  # its heaviest, since a model keeps no text


class Explanation(NamedTuple):
    label: str
    words: dict[str, float]  # those of the row that add most to the network's logit, and what each adds
    rows: list[Neighbour]  # the nearest training rows that have the label
    matched: list[str]  # the words that the row shares with the label's text


class Explainer:
    """A model of numbered features has their ids for words."""

    def __init__(self, saved: Saved, network: HostBackend) -> None:
        self._schema, self._network = saved.schema, network
        self._voters, self._meanings = Voters.of(saved), label_features_of(saved)

    def explain(self, features: csr_matrix, inputs: csr_matrix, ids: np.ndarray) -> list[list[Explanation]]:
        """For each row, one for each of its `ids` [rows, n] that is not -1."""
        return [
            self._of_row(_row(features, row), _row(inputs, row), own[own >= 0]) for row, own in enumerate(ids)
        ]

    def _of_row(self, features: csr_matrix, inputs: csr_matrix, labels: np.ndarray) -> list[Explanation]:
        network, names = self._network, self._schema.label_names
        length = 1 if network.table.scale is None else np.linalg.norm(network.encode(inputs)) + 1e-12
        added = network.encoder.contributions(inputs, network.table.vectors(labels) / length)
        words, shares = _by_word(self._terms(inputs.indices))
        near = self._voters and self._voters.map_nearest(lambda *given: given[2], features, network)[0]
        return [
            Explanation(
                str(names[label] if names else label),
                {words[i]: round(float(sums[i]), 4) for i in (-sums).argsort()[:_WORDS] if sums[i] > 0},
                self._neighbours(near, label),
                self._matched(features, label),
            )
            for label, sums in zip(labels.tolist(), added @ shares, strict=True)
        ]

    def _neighbours(self, near: Any, label: int) -> list[Neighbour]:
        if not self._voters:
            return []
        kept, pairs = self._voters.rows, zip(near.indices.tolist(), near.data.tolist(), strict=True)
        found = [(row, cosine) for row, cosine in pairs if label in _row(kept.labels, row).indices][:_ROWS]
        owns = ((row, cosine, _row(kept.features, row)) for row, cosine in found)
        return [
            Neighbour(row, round(cosine, 4), self._heaviest(x.indices, x.data)) for row, cosine, x in owns
        ]

    def _matched(self, features: csr_matrix, label: int) -> list[str]:
        if self._meanings is None:
            return []
        text = _row(self._meanings, label)
        shared, ours, theirs = np.intersect1d(features.indices, text.indices, return_indices=True)
        return self._heaviest(shared, features.data[ours] * text.data[theirs])

    def _heaviest(self, ids: np.ndarray, weights: np.ndarray) -> list[str]:
        terms = self._terms(ids[(-np.abs(weights)).argsort(kind="stable")])
        return [term for term in terms if not term.startswith(SUBWORD)][:_WORDS]

    def _terms(self, ids: np.ndarray) -> list[str]:
        featurizer = self._schema.featurizer
        return [featurizer.vocabulary[i] if featurizer else str(i) for i in ids.tolist()]


def _row(matrix: csr_matrix, row: int) -> csr_matrix:
    return rows_between(matrix, row, row + 1)


def _by_word(terms: list[str]) -> tuple[list[str], np.ndarray]:
    """The terms to show, and [terms, those]: a subword counts for the words that have it, if any is known."""
    words = [
        (i, f"<{term}>") for i, term in enumerate(terms) if not term.startswith(SUBWORD) and " " not in term
    ]
    shares = np.zeros((len(terms), len(terms)), np.float32)
    for place, term in enumerate(terms):
        owners = [i for i, word in words if term[1:] in word] if term.startswith(SUBWORD) else []
        shares[place, owners or place] = 1 / max(len(owners), 1)
    shown = np.flatnonzero(shares.any(axis=0))
    return [terms[i] for i in shown], shares[:, shown]
