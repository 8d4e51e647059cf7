"""Texts and their labels as counts, in a form that does not depend on any model's vocabulary."""

from __future__ import annotations

import functools
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jslide.data.tokens import well_formed
from jslide.data.words import Named, count_terms
from jslide.io.matrices import RowStack, as_indicator, make_csr, offsets_of, row_slices
from jslide.io.options import ReadOptions
from jslide.io.parallel import ordered_map
from jslide.io.records import Columns, Records


class Corpus(NamedTuple):
    counts: Named  # [rows, terms], terms in sorted order
    labels: Named  # [rows, labels], likewise
    fields: dict[str, pa.Array]  # as in `Records`
    columns: Columns
    ids: pa.Array | None = None  # of the rows
    texts: pa.Array | None = None  # if the options keep them


def read_corpus(blocks: Iterable[Records], options: ReadOptions) -> Corpus:
    counts, labels, fields, columns = _NamedStack(), _NamedStack(), dict[str, list[pa.Array]](), Columns()
    ids, texts = [], []
    for block in ordered_map(functools.partial(_encode, options=options), blocks):
        counts.append(block.counts)
        labels.append(block.labels)
        for column, values in block.fields.items():
            fields.setdefault(column, []).append(values)
        columns = block.columns
        ids += [] if block.ids is None else [block.ids]
        texts += [] if block.texts is None else [block.texts]
    joined = {column: pa.concat_arrays(fields.pop(column)) for column in list(fields)}
    strings = (pa.concat_arrays(parts) if parts else None for parts in (ids, texts))
    corpus = Corpus(counts.finish(), labels.finish(), joined, columns, *strings)
    pa.default_memory_pool().release_unused()  # NumPy, which does the rest, cannot reuse Arrow's free pages
    return corpus


def _encode(records: Records, options: ReadOptions) -> Corpus:
    names = records.labels
    if not all(map(str.isascii, names)):
        # An accent may be saved as one character or as two, and the tag is the same.
        names = [unicodedata.normalize("NFC", name) for name in names]
    encoded = pa.array(names, pa.large_string()).dictionary_encode()
    offsets = offsets_of(np.array(records.label_counts, np.int64))
    labels = make_csr(None, encoded.indices.to_numpy().copy(), offsets, len(encoded.dictionary))
    counts = count_terms(records.texts, options.ngrams, options.word_rule, options.subwords)
    ids = None if records.ids is None else pa.array(records.ids, pa.large_string())
    texts = pa.array(map(well_formed, records.texts), pa.large_string()) if options.keeps_texts else None
    named = Named(as_indicator(labels), encoded.dictionary)
    return Corpus(counts, named, records.fields, records.columns, ids, texts)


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
