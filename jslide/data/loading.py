"""Read a whole labelled source of any format, through the cache."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
from typing import Any

import pyarrow as pa
from scipy.sparse import csr_matrix

from jslide.data.corpus import Corpus, read_corpus
from jslide.data.dataset import Dataset
from jslide.data.words import Counts, Named
from jslide.errors import DataError
from jslide.io.cache import Entry, cached
from jslide.io.formats import detect_format, holds_plain_lines
from jslide.io.lines import read_with_labels
from jslide.io.matrices import make_csr, stacked
from jslide.io.options import ID_FORMATS, ReadOptions
from jslide.io.pairs import is_binary, labelled_paths, read_pair
from jslide.io.readers import read_records
from jslide.io.records import Columns
from jslide.io.shards import is_sharded, open_shards
from jslide.io.streams import TextFile, display_name
from jslide.io.xmc import XmcReader

_SIDES, _PARTS = ("features", "labels", "words"), ("data", "indices", "indptr")
_FIELD = "field."


def read_xmc(path: str | os.PathLike[str]) -> Dataset:
    """Reads `label,label feature:value ...` rows, with or without a `rows features labels` header.

    Ids start at 0. The values of a repeated feature are added up.

    Args:
        path: A file, compressed or not, or a pipe. "-" is standard input.

    Returns:
        The rows, whose `features` and `labels` are SciPy CSR matrices.

    Raises:
        DataError: At the first bad line.
    """
    with TextFile(path) as file:
        return Dataset(*XmcReader(file).read())


def load_labelled(source: str, options: ReadOptions) -> Dataset | Corpus:
    paths = labelled_paths(source, options)
    is_pair = len(paths) == 2 and not is_sharded(source)
    parse = (
        functools.partial(_parse_pair, paths[0], paths[1], options)
        if is_pair
        else functools.partial(_parse, source, options)
    )
    if not options.cache:
        return parse()
    # The cap acts after the parse, so it needs no entry of its own.
    settings = {**dataclasses.asdict(options), "max_vocabulary": None}
    return _unpack(cached(paths, settings, lambda: _pack(parse())))


def _parse(source: str, options: ReadOptions) -> Dataset | Corpus:
    with contextlib.closing(open_shards(source, options.encoding)) as shards:
        if (first := next(shards, None)) is None:
            raise DataError("the file has no rows. Check that it was written in full.", display_name(source))
        format, files = detect_format(first, options, labelled=True), itertools.chain([first], shards)
        if format not in ID_FORMATS:
            return read_corpus(read_records(files, format, options, labelled=True), options)
        parts = [Dataset(*XmcReader(file).read()) for file in files]
    if len(parts) == 1:
        return parts[0]
    return Dataset(stacked([part.features for part in parts]), stacked([part.labels for part in parts]))


def _parse_pair(features: str, labels: str, options: ReadOptions) -> Dataset | Corpus:
    if is_binary(features, options):
        return Dataset(*read_pair(features, labels, options))
    with TextFile(features, options.encoding) as file:
        if holds_plain_lines(file, options):
            return read_corpus(read_with_labels(file, labels, options), options)
        if detect_format(file, options, labelled=True) in ID_FORMATS:
            return Dataset(*read_pair(file, labels, options))
        raise DataError(
            "a file of labels goes with plain lines or a matrix, and this is neither. Give it alone, "
            "with its labels in it; or if each line is one text, use --set format=text.",
            file.name,
        )


def _pack(data: Dataset | Corpus) -> Entry:
    facts: dict[str, Any]
    matrices: tuple[csr_matrix, ...]
    if isinstance(data, Dataset):
        matrices, arrays = (data.features, data.labels), {}
        facts = {"dataset": [data.declared, data.largest_feature_line, data.largest_label_line]}
    else:
        matrices = (data.counts.matrix, data.labels.matrix, data.counts.words)
        facts = {"columns": data.columns}
        arrays = {"terms": data.counts.names, "label_names": data.labels.names}
        arrays |= {_FIELD + column: values for column, values in data.fields.items()}
        arrays |= {name: each for name in ("ids", "texts") if (each := getattr(data, name)) is not None}
    for side, matrix in zip(_SIDES, matrices, strict=False):
        facts[side] = int(matrix.shape[1])
        arrays |= {f"{side}.{part}": pa.array(getattr(matrix, part)) for part in _PARTS}
    return Entry(facts, arrays)


def _unpack(entry: Entry) -> Dataset | Corpus:
    """The matrices are read-only, since the cache may have them mapped, or be writing them."""
    facts, arrays = entry

    def matrix(side: str) -> csr_matrix:
        values, ids, offsets = (arrays[f"{side}.{part}"].to_numpy() for part in _PARTS)
        return make_csr(values, ids, offsets, facts[side])

    features, labels = map(matrix, _SIDES[:2])
    if "dataset" in facts:
        return Dataset(features, labels, *facts["dataset"])
    columns = Columns(*(tuple(part) if isinstance(part, list) else part for part in facts["columns"]))  # type: ignore[arg-type]
    fields = {key.removeprefix(_FIELD): values for key, values in arrays.items() if key.startswith(_FIELD)}
    return Corpus(
        Counts(features, arrays["terms"], matrix("words")),
        Named(labels, arrays["label_names"]),
        fields,
        columns,
        arrays.get("ids"),
        arrays.get("texts"),
    )
