"""Texts and their labels as counts, in a form that does not depend on any model's vocabulary."""

from __future__ import annotations

import functools
import itertools
import unicodedata
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_matrix

from jslide.data.words import Counts, Named, count_terms
from jslide.io.matrices import as_indicator, make_csr, offsets_of, row_sizes, rows_between
from jslide.io.options import ReadOptions
from jslide.io.parallel import ordered_map
from jslide.io.records import LABEL_LISTS, Columns, Records
from jslide.io.values import well_formed


class Corpus(NamedTuple):
    counts: Counts  # terms in sorted order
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
    all_counts, all_labels = ordered_map(_NamedStack.finish, (counts, labels))
    corpus = Corpus(Counts(*all_counts), Named(*all_labels[:2]), joined, columns, *strings)
    pa.default_memory_pool().release_unused()  # NumPy, which does the rest, cannot reuse Arrow's free pages
    return corpus


def _encode(records: Records, options: ReadOptions) -> Corpus:
    counts = count_terms(records.texts, options.ngrams, options.word_rule, options.subwords)
    ids = None if records.ids is None else pa.array(records.ids, pa.large_string())
    texts = pa.array(map(well_formed, records.texts), pa.large_string()) if options.keeps_texts else None
    labels = _numbered(pa.array([], LABEL_LISTS) if records.labels is None else records.labels)
    return Corpus(counts, labels, records.fields, records.columns, ids, texts)


def _numbered(lists: pa.Array) -> Named:
    names = lists.flatten()
    if not pc.all(pc.string_is_ascii(names), min_count=0).as_py():
        # An accent may be saved as one character or as two, and the tag is the same.
        names = pa.array([unicodedata.normalize("NFC", name) for name in names.to_pylist()], names.type)
    encoded = names.dictionary_encode()
    ids = encoded.indices.to_numpy().copy()
    labels = make_csr(None, ids, lists.offsets.to_numpy().copy(), len(encoded.dictionary))
    return Named(as_indicator(labels), encoded.dictionary)


class _NamedStack:
    """Each block numbers its own columns, so that none waits for another. A thread unites them in groups."""

    def __init__(self) -> None:
        self._names = pa.array([], pa.large_string())
        self._waiting: list[Named | Counts] = []
        # Each with its columns' positions in names.
        self._blocks: deque[tuple[csr_matrix, np.ndarray]] = deque()
        self._words: deque[tuple[csr_matrix, np.ndarray]] = deque()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="jslide-read")
        self._tasks: list[Future[None]] = []

    def append(self, block: Named | Counts) -> None:
        self._tasks.append(self._thread.submit(self._take, block))

    def _take(self, block: Named | Counts) -> None:
        self._waiting.append(block)
        # Uniting hashes the known names again, so it waits until they are the smaller part of the work.
        if sum(len(block.names) for block in self._waiting) > 4 * len(self._names):
            self._unite()

    def _unite(self) -> None:
        encoded = pa.concat_arrays(
            [self._names, *(block.names for block in self._waiting)]
        ).dictionary_encode()
        ids = encoded.indices.to_numpy()[len(self._names) :]  # known names come first, and so keep their ids
        for matrix, names, *words in self._waiting:
            self._blocks.append((matrix, ids[: len(names)]))
            self._words.extend((each, ids[: len(names)]) for each in words)
            ids = ids[len(names) :]
        self._names, self._waiting = encoded.dictionary, []

    def finish(self) -> tuple[csr_matrix, pa.Array, csr_matrix]:
        with self._thread:
            for task in self._tasks:
                task.result()
        self._unite()
        order = pc.sort_indices(self._names).to_numpy()
        rank = np.empty(len(order), np.int32)
        rank[order] = np.arange(len(order))
        return _stacked(self._blocks, rank, True), self._names.take(order), _stacked(self._words, rank, False)


def _stacked(blocks: deque[tuple[csr_matrix, np.ndarray]], rank: np.ndarray, sorts: bool) -> csr_matrix:
    """Column c of a block moves to `rank[positions[c]]`. Each block is freed once it is copied."""
    offsets = offsets_of(np.concatenate([np.empty(0, np.int32), *(row_sizes(m) for m, _ in blocks)]))
    whole = make_csr(np.empty(offsets[-1], np.float32), np.empty(offsets[-1], np.int32), offsets, len(rank))

    def copy(rows: tuple[int, int], block: csr_matrix, positions: np.ndarray) -> None:
        part = rows_between(whole, *rows)
        part.data[:], part.indices[:] = block.data, rank[positions][block.indices]
        if sorts:
            part.sort_indices()

    spans = itertools.pairwise(offsets_of(np.array([m.shape[0] for m, _ in blocks], np.int64)))
    list(ordered_map(lambda job: copy(*job), ((rows, *blocks.popleft()) for rows in spans)))
    return whole
