"""A labelled text file as counts, in a form that does not depend on any model's vocabulary."""

from __future__ import annotations

import functools
import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_matrix

from jslide.data.matrices import RowStack, as_indicator, make_csr, offsets_of
from jslide.data.parallel import ordered_map
from jslide.data.records import Columns, RecordReader, Records
from jslide.data.words import count_terms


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
    return Corpus(counts.finish(), labels.finish(), reader.columns)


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
    """Each block numbers its own columns, so that none waits for another. The end unites them."""

    def __init__(self) -> None:
        self._rows, self._names, self._width = RowStack(), [pa.array([], pa.large_string())], 0

    def append(self, block: Named) -> None:
        block.matrix.indices += self._width
        self._rows.append(block.matrix)
        self._names.append(block.names)
        self._width += len(block.names)

    def finish(self) -> Named:
        encoded = pa.concat_arrays(self._names).dictionary_encode()
        self._names.clear()
        order = pc.sort_indices(encoded.dictionary).to_numpy()
        rank = np.empty(len(order), np.int32)
        rank[order] = np.arange(len(order))
        matrix = self._rows.finish(len(order))
        matrix.indices = rank[encoded.indices.to_numpy()][matrix.indices]
        matrix.sort_indices()
        return Named(matrix, encoded.dictionary.take(order))
