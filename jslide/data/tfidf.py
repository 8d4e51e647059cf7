"""Texts to TF-IDF features, with those of a table's other columns beside them."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_matrix

from jslide.data.fields import ENCODERS, FieldEncoder
from jslide.data.words import SUBWORD, Named, ascii_terms, count_terms, positions_in
from jslide.errors import DataError
from jslide.io.matrices import column_counts, make_csr, renumber, row_slices
from jslide.io.options import ReadOptions
from jslide.io.parallel import map_blocks
from jslide.io.values import category_name

logger = logging.getLogger("jslide")

FIELD_WEIGHT = 0.5  # the length of all fields together, where the text's is 1
SUBWORD_WEIGHT = 0.5  # the length of the subwords, where the words' is 1
_FEW_CHARACTERS = 4096  # up to which Arrow's calls outweigh its work

Fields = Mapping[str, pa.Array]  # the values of each category, numeric and vector column, as in `Records`


@dataclass(frozen=True, eq=False)
class Featurizer:
    """A term's weight is (1 + log count) * idf, and each row is scaled to length 1.

    Subwords are weighed alike, but apart. They and the features of fields are added to the words, and the row
    is scaled to length 1 again.
    """

    vocabulary: Sequence[str]  # the term of each feature id; a field's hold "=" or "[", as no word does
    idf: np.ndarray  # [features] float32: 1 + log(rows / rows with the term)
    ngrams: int = 1
    word_rule: int = 1
    encoders: tuple[FieldEncoder, ...] = ()
    subwords: bool = False

    def transform(self, texts: Sequence[str], fields: Fields | None = None) -> csr_matrix:
        """[texts, features]. A text with no known word, and no fields, gives an empty row."""
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise DataError("texts must be a list of strings. For one text, pass [text].")
        texts = list(texts)
        if not fields and sum(map(len, texts)) <= _FEW_CHARACTERS and all(map(str.isascii, texts)):
            return self._few_texts(texts)

        def place(part: Named) -> csr_matrix:
            # A dict is built once, where Arrow would hash the whole vocabulary again for every call.
            ids = np.array([known.get(term, -1) for term in part.names.to_pylist()], np.int32)
            return renumber(part.matrix, ids, len(self.vocabulary))

        known, counts = self._ids, self.count(texts)
        return self._weigh(*map(place, [counts, *self._encoded(fields or {})]))

    def count(self, texts: Sequence[str]) -> Named:
        return count_terms(texts, self.ngrams, self.word_rule, self.subwords)

    @functools.cached_property
    def is_subword(self) -> np.ndarray:
        """[features] bool."""
        return np.fromiter((term[:1] == SUBWORD for term in self.vocabulary), bool, len(self.vocabulary))

    @functools.cached_property
    def terms(self) -> Sequence[str]:
        """The vocabulary as the readers spell it. A stored one may have a date or a float otherwise."""
        terms = self.vocabulary
        for start in (f"{each.column}=" for each in self.encoders if each.kind == "category"):
            terms = [start + category_name(t[len(start) :]) if t.startswith(start) else t for t in terms]
        return terms

    def from_counts(self, counts: Named, fields: Fields) -> csr_matrix:
        """The features of a whole file."""
        parts = [counts, *self._encoded(fields)]
        width = len(self.vocabulary)
        return self._weigh(*(renumber(m, positions_in(terms, self.terms), width) for m, terms in parts))

    def _few_texts(self, texts: list[str]) -> csr_matrix:
        ids, counts, offsets = list[int](), list[int](), [0]
        for text in texts:
            found = Counter(map(self._ids.get, ascii_terms(text, self.ngrams, self.word_rule, self.subwords)))
            ids += (own := sorted(i for i in found if i is not None))
            counts += map(found.__getitem__, own)
            offsets.append(len(ids))
        arrays = np.array(counts, np.float32), np.array(ids, np.int32), np.array(offsets, np.int32)
        rows = make_csr(*arrays, len(self.vocabulary))
        self._to_tfidf(rows, out=rows)
        return rows

    def _encoded(self, fields: Fields) -> list[Named]:
        return [
            encoder.encode(fields[encoder.column]) for encoder in self.encoders if encoder.column in fields
        ]

    def _weigh(self, counts: csr_matrix, *fields: csr_matrix) -> csr_matrix:
        # Not in place, since the cache may still be writing the counts.
        weights = make_csr(np.empty_like(counts.data), counts.indices, counts.indptr, counts.shape[1])
        _ = self.subwords and self.is_subword  # now, or else each thread would work it out
        blocks = list(zip(row_slices(counts), row_slices(weights), strict=True))
        map_blocks(lambda both: self._to_tfidf(*both), blocks)
        if fields:
            weights += sum(fields[1:], fields[0]) * np.float32(FIELD_WEIGHT / len(self.encoders) ** 0.5)
            map_blocks(_to_unit_length, list(row_slices(weights)))
        return weights

    def _to_tfidf(self, counts: csr_matrix, out: csr_matrix) -> None:
        out.data[:] = (np.log(counts.data) + 1) * self.idf[counts.indices]
        if self.subwords:
            rows = np.arange(counts.shape[0]).repeat(counts.indptr[1:] - counts.indptr[:-1])
            is_subword = self.is_subword[counts.indices]
            groups = 2 * rows + is_subword
            lengths = np.sqrt(np.bincount(groups, np.square(out.data)))
            out.data *= np.where(is_subword, SUBWORD_WEIGHT, 1) / lengths[groups]
        _to_unit_length(out)

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {term: i for i, term in enumerate(self.terms)}


def _to_unit_length(rows: csr_matrix) -> None:
    """In place. It rounds as scikit-learn does: retraining knows a saved model's rows by their bits."""
    sizes = rows.indptr[1:] - rows.indptr[:-1]
    filled = sizes > 0
    squares = np.add.reduceat(np.square(rows.data), rows.indptr[:-1][filled], dtype=np.float64)
    rows.data /= np.sqrt(squares).repeat(sizes[filled])


def fit_featurizer(
    counts: Named, fields: Fields, options: ReadOptions, grow: Featurizer | None
) -> Featurizer:
    """Keeps the terms that are in the most rows. All that `grow` has keeps its ids and its weights."""
    old = grow or Featurizer([], np.empty(0, np.float32))
    encoders = {encoder.column: encoder for encoder in old.encoders}
    for column, values in fields.items():
        if values.null_count == len(values):
            logger.warning(f"No row has a value in the column {column!r}.")
        elif column not in encoders:
            encoders[column] = ENCODERS[options.fields[column]].fit(column, values)
    fitted = Featurizer(
        [], old.idf, options.ngrams, options.word_rule, tuple(encoders.values()), options.subwords
    )
    parts = [counts, *fitted._encoded(fields)]
    terms = pa.concat_arrays([part.names for part in parts])
    rows_with = np.concatenate([column_counts(part.matrix) for part in parts])
    idf = np.log(np.float32(counts.matrix.shape[0]) / np.maximum(rows_with, 1).astype(np.float32)) + 1
    new = np.flatnonzero((positions_in(terms, old.terms) < 0) & (rows_with > 0))
    room = max(options.max_vocabulary - len(old.vocabulary), 0)
    if len(new) > room:
        logger.warning(
            f"The {len(new) - room:,} rarest terms are left out of the vocabulary. "
            f"Raise max_vocabulary (now {options.max_vocabulary:,}) to keep them."
        )
        new = np.sort(new[np.argsort(idf[new], kind="stable")[:room]])
    vocabulary = [*old.vocabulary, *terms.take(new).to_pylist()]
    return dataclasses.replace(fitted, vocabulary=vocabulary, idf=np.concatenate([old.idf, idf[new]]))


def with_terms(featurizer: Featurizer, terms: pa.Array) -> Featurizer:
    """Adds the `terms` that it lacks. No row has them, so they weigh as much as the rarest that one has."""
    new = terms.filter(positions_in(terms, featurizer.vocabulary) < 0).to_pylist()
    idf = np.pad(featurizer.idf, (0, len(new)), "maximum")
    return dataclasses.replace(featurizer, vocabulary=[*featurizer.vocabulary, *new], idf=idf)
