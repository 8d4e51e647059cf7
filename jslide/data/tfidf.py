"""Text to TF-IDF features. scikit-learn does the weighting; counting is in `words`, which is faster."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_matrix

from jslide.data.words import count_terms, positions_in
from jslide.errors import DataError
from jslide.io.matrices import make_csr, renumber, row_slices

logger = logging.getLogger("jslide")


def _transformer() -> Any:
    from sklearn.feature_extraction.text import TfidfTransformer  # slow to import, and only text needs it

    return TfidfTransformer(norm="l2", sublinear_tf=True, smooth_idf=False)


@dataclass(frozen=True, eq=False)
class Featurizer:
    """A term's weight is (1 + log count) * idf, and each row is scaled to length 1."""

    vocabulary: Sequence[str]  # the term of each feature id
    idf: np.ndarray  # [features] float32: 1 + log(rows / rows with the term)
    ngrams: int = 1

    def transform(self, texts: Sequence[str]) -> csr_matrix:
        """[texts, features]. A text with no known word gives an empty row."""
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise DataError("texts must be a list of strings. For one text, pass [text].")
        counts, terms = count_terms(list(texts), self.ngrams)
        # A dict is built once, where Arrow would hash the whole vocabulary again for every call.
        known = self._ids
        return self._weigh(counts, np.array([known.get(term, -1) for term in terms.to_pylist()], np.int32))

    def from_counts(self, counts: csr_matrix, terms: pa.Array) -> csr_matrix:
        """The features of a whole file, from `counts` whose columns are `terms`."""
        return self._weigh(counts, positions_in(terms, self.vocabulary))

    def _weigh(self, counts: csr_matrix, ids: np.ndarray) -> csr_matrix:
        counts = renumber(counts, ids, len(self.vocabulary))
        if not counts.nnz:
            return counts
        transformer = _transformer()
        transformer.idf_ = self.idf
        # The values are copied, since the cache may still be writing the counts.
        weights = make_csr(counts.data.copy(), counts.indices, counts.indptr, counts.shape[1])
        for part in row_slices(weights):
            if part.nnz:
                part.data[:] = transformer.transform(part).data
        return weights

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {term: i for i, term in enumerate(self.vocabulary)}


def fit_featurizer(
    counts: csr_matrix, terms: pa.Array, ngrams: int, max_vocabulary: int, grow: Featurizer | None = None
) -> Featurizer:
    """Keep the terms that are in the most rows. Those of `grow` keep their ids and their weights."""
    old = grow or Featurizer([], np.empty(0, np.float32))
    idf = _transformer().fit(counts).idf_.astype(np.float32)
    new = np.flatnonzero(positions_in(terms, old.vocabulary) < 0)
    room = max(max_vocabulary - len(old.vocabulary), 0)
    if len(new) > room:
        logger.warning(
            f"The {len(new) - room:,} rarest terms are left out of the vocabulary. "
            f"Raise max_vocabulary (now {max_vocabulary:,}) to keep them."
        )
        new = np.sort(new[np.argsort(idf[new], kind="stable")[:room]])
    vocabulary = [*old.vocabulary, *terms.take(new).to_pylist()]
    return Featurizer(vocabulary, np.concatenate([old.idf, idf[new]]), ngrams)
