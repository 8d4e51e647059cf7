"""A labelled text file as counts, in a form that does not depend on any model's vocabulary."""

from __future__ import annotations

import functools
import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_matrix

from jslide.data.words import count_terms
from jslide.io.matrices import RowStack, as_indicator, make_csr, offsets_of, row_slices
from jslide.io.parallel import ordered_map
from jslide.io.records import Columns, RecordReader, Records


class Named(NamedTuple):
    matrix: csr_matrix
    names: pa.Array  # large strings, one for each column


class Corpus(NamedTuple):
    counts: Named  # [rows, terms], terms in sorted order
    labels: Named  # [rows, labels], likewise
    columns: Columns


def read_corpus(reader: RecordReader, ngrams: int) -> Corpus:
    counts, labels = _NamedStack(), _NamedStack()
    for block_counts, block_labels in ordered_map(functools.partial(_encode, ngrams=ngrams), reader):
        counts.append(block_counts)
        labels.append(block_labels)
    corpus = Corpus(counts.finish(), labels.finish(), reader.columns)
    pa.default_memory_pool().release_unused()  # NumPy, which does the rest, cannot reuse Arrow's free pages
    return corpus


def _encode(records: Records, ngrams: int) -> tuple[Named, Named]:
    names = records.labels
    if not all(map(str.isascii, names)):
        # An accent may be saved as one character or as two, and the tag is the same.
        names = [unicodedata.normalize("NFC", name) for name in names]
    encoded = pa.array(names, pa.large_string()).dictionary_encode()
    offsets = offsets_of(np.array(records.label_counts, np.int64))
    labels = make_csr(None, encoded.indices.to_numpy().copy(), offsets, len(encoded.dictionary))
    return Named(*count_terms(records.texts, ngrams)), Named(as_indicator(labels), encoded.dictionary)


class _NamedStack:
    """Each block numbers its own columns, so that none waits for another. They are united in groups."""

    def __init__(self) -> None:
        self._rows, self._names = RowStack(), pa.array([], pa.large_string())
        self._waiting: list[Named] = []

    def append(self, block: Named) -> None:
        self._waiting.append(block)
        # Uniting hashes the known names again, so it waits until they are the smaller part of the work.
        if sum(len(block.names) for block in self._waiting) > 2 * len(self._names):
            self._unite()

    def _unite(self) -> None:
        encoded = pa.concat_arrays(
            [self._names, *(block.names for block in self._waiting)]
        ).dictionary_encode()
        ids = encoded.indices.to_numpy()[len(self._names) :]  # known names come first, and so keep their ids
        for matrix, names in self._waiting:
            matrix.indices, ids = ids[matrix.indices], ids[len(names) :]
            self._rows.append(matrix)
        self._names, self._waiting = encoded.dictionary, []

    def finish(self) -> Named:
        self._unite()
        order = pc.sort_indices(self._names).to_numpy()
        rank = np.empty(len(order), np.int32)
        rank[order] = np.arange(len(order))
        matrix = self._rows.finish(len(order))
        for part in row_slices(matrix):
            part.indices[:] = rank[part.indices]
            part.sort_indices()
        return Named(matrix, self._names.take(order))
