"""Read a whole labelled source of any format, through the cache."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_matrix

from jslide.data.cache import Entry, cached
from jslide.data.corpus import Corpus, Named, read_corpus
from jslide.data.dataset import Dataset
from jslide.data.formats import detect_format, open_records
from jslide.data.matrices import make_csr
from jslide.data.options import ID_FORMATS, ReadOptions
from jslide.data.pairs import labelled_paths, read_pair
from jslide.data.records import Columns
from jslide.data.streams import TextFile
from jslide.data.xmc import XmcReader


def load_labelled(source: str, options: ReadOptions) -> Dataset | Corpus:
    paths = labelled_paths(source, options)
    parse = functools.partial(_parse, paths, options)
    if not options.cache:
        return parse()
    # The cap acts after the parse, so it needs no entry of its own.
    settings = {**dataclasses.asdict(options), "max_vocabulary": None}
    return _unpack(cached(paths, settings, lambda: _pack(parse())))


def _parse(paths: tuple[str, ...], options: ReadOptions) -> Dataset | Corpus:
    if len(paths) == 2:
        return read_pair(paths[0], paths[1], options)
    with TextFile(paths[0], options.encoding) as file:
        format = detect_format(file, options, labelled=True)
        if format in ID_FORMATS:
            return XmcReader(file).read()
        return read_corpus(open_records(file, format, options, labelled=True), options.ngrams)


def _pack(data: Dataset | Corpus) -> Entry:
    entry = Entry({}, {})
    if isinstance(data, Dataset):
        _put_matrix(entry, "features", data.features)
        _put_matrix(entry, "labels", data.labels)
        entry.facts["dataset"] = [data.declared, data.largest_feature_line, data.largest_label_line]
        return entry
    for key, (matrix, names) in (("features", data.counts), ("labels", data.labels)):
        _put_matrix(entry, key, matrix)
        _, offsets, text = names.buffers()
        entry.arrays[f"{key}.name_offsets"] = np.frombuffer(offsets, np.int64, len(names) + 1)
        entry.arrays[f"{key}.names"] = np.frombuffer(text, np.uint8)
    entry.facts["columns"] = data.columns
    return entry


def _unpack(entry: Entry) -> Dataset | Corpus:
    features, labels = _get_matrix(entry, "features"), _get_matrix(entry, "labels")
    if "dataset" in entry.facts:
        return Dataset(features, labels, *entry.facts["dataset"])
    text, label, key = entry.facts["columns"]
    return Corpus(
        Named(features, _get_names(entry, "features")),
        Named(labels, _get_names(entry, "labels")),
        Columns(tuple(text), label, key),
    )


def _put_matrix(entry: Entry, key: str, matrix: csr_matrix) -> None:
    entry.facts[key] = int(matrix.shape[1])
    for part in ("data", "indices", "indptr"):
        entry.arrays[f"{key}.{part}"] = np.ascontiguousarray(getattr(matrix, part))


def _get_matrix(entry: Entry, key: str) -> csr_matrix:
    values, ids, offsets = (entry.arrays[f"{key}.{part}"] for part in ("data", "indices", "indptr"))
    return make_csr(values, ids, offsets, entry.facts[key])


def _get_names(entry: Entry, key: str) -> pa.Array:
    offsets, text = (pa.py_buffer(entry.arrays[f"{key}.{part}"]) for part in ("name_offsets", "names"))
    return pa.Array.from_buffers(pa.large_string(), entry.facts[key], [None, offsets, text])
