"""The one door through which the commands read data, whatever its format.

A source is a path, "-" for standard input, or "FEATURES,LABELS" for the layouts that have two files.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_matrix

from jslide.data import alignment
from jslide.data.corpus import Corpus
from jslide.data.dataset import Dataset
from jslide.data.exclusions import read_exclusions
from jslide.data.loading import load_labelled
from jslide.data.schema import Schema
from jslide.errors import DataError, counted
from jslide.io.columns import fold
from jslide.io.formats import detect_format, looks_like_ids, open_records
from jslide.io.matrices import row_slices, with_width
from jslide.io.options import COLUMN_KEYS, DETECTABLE_KEYS, ID_FORMATS, Reading, ReadOptions, read_settings
from jslide.io.pairs import is_binary, read_binary, split_source
from jslide.io.records import Columns
from jslide.io.streams import TextFile, check_file, display_name, is_regular
from jslide.io.xmc import XmcReader

__all__ = ["Block", "check_readable", "read_exclusions", "read_labelled", "read_training", "stream_rows"]

logger = logging.getLogger("jslide")

Source = str | os.PathLike[str]


@dataclass(frozen=True)
class Block:
    """One or more consecutive input records."""

    features: csr_matrix  # [rows, schema.features]
    ids: list[str] | None  # the id column


def check_readable(source: Source) -> None:
    """Raise `DataError` now if a source is missing, locked or of no readable kind. Pipes stay unread."""
    features, labels = split_source(os.fspath(source))
    for path in (features,) if labels is None else (features, labels):
        check_file(path)
        if is_regular(path) and not is_binary(path, ReadOptions()):
            with TextFile(path) as file:
                file.head()


def read_training(source: Source, options: ReadOptions, grow: Schema | None = None) -> tuple[Dataset, Schema]:
    """Read a training set and number its features and labels.

    With `grow`, every word and label of that schema keeps its id, and new ones follow.
    """
    options = _reading(options, grow)
    if grow and grow.featurizer:  # shorter runs would leave the old ones unreachable
        options = replace(options, ngrams=max(options.ngrams, grow.featurizer.ngrams))
    data, name = _load(source, options, grow)
    if not (data.counts.matrix if isinstance(data, Corpus) else data.features).nnz:
        raise DataError(
            "no row has any text. Check text_columns."
            if isinstance(data, Corpus)
            else "no row has a feature. Write them as feature:value pairs after the labels.",
            name,
        )
    # The format is a fact about one file, and the model will be given others.
    kept = replace(ReadOptions(**read_settings(options)), format="auto")
    if not isinstance(data, Corpus):
        return alignment.fit_ids(data, kept, grow)
    dataset, schema = alignment.fit_text(data, kept, grow, name)
    detected = tuple(key for key in DETECTABLE_KEYS if key in options.optional or not getattr(options, key))
    return dataset, replace(schema, detected=detected)


def read_labelled(source: Source, schema: Schema, options: ReadOptions | None = None) -> Dataset:
    """Read a test or validation set in the model's ids.

    Features that the model lacks are ignored. Labels that it lacks get ids from `schema.labels` up.
    """
    options = _reading(options, schema)
    if schema.featurizer:
        options = replace(options, ngrams=schema.featurizer.ngrams)
    data, name = _load(source, options, schema)
    if isinstance(data, Corpus):
        _note_other_text(data.columns, options, name)
        dataset = alignment.follow_text(data, schema, options, name)
    else:
        dataset = alignment.follow_ids(data, schema, name)
    alignment.warn_if_mostly_unseen(dataset.labels, schema, name)
    return dataset


def stream_rows(source: Source, schema: Schema, options: ReadOptions | None = None) -> Iterator[Block]:
    """The rows to predict for, in blocks. A pipe's rows come as they arrive. Labels may be left out."""
    options = _reading(options, schema)
    path, _ = split_source(os.fspath(source))
    if is_binary(path, options):
        alignment.check_kind(False, schema, path)
        matrix = read_binary(path)
        yield from _id_blocks(row_slices(matrix), matrix.shape[1], schema, options, path)
        return
    with TextFile(path, options.encoding) as file:
        if not file.head():
            return
        format = detect_format(file, options, labelled=False, for_text_model=schema.featurizer is not None)
        alignment.check_kind(format not in ID_FORMATS, schema, file.name)
        if format in ID_FORMATS:
            reader = XmcReader(file, one_matrix=format == "split")
            declared = reader.header.features if reader.header else None
            yield from _id_blocks(reader.stream(), declared, schema, options, file.name)
        else:
            yield from _text_blocks(file, format, schema, options)


def _reading(options: ReadOptions | None, schema: Schema | None) -> Reading:
    """`options`, with the columns that were used in training where none are named."""
    if isinstance(options, Reading):
        return options
    settings = read_settings(options) if options else {}
    given = {key: value for key, value in settings.items() if value or key not in COLUMN_KEYS}
    return schema.reading(given) if schema else Reading(**given)


def _note_other_text(columns: Columns, options: Reading, name: str) -> None:
    trained = options.text_columns
    if trained and columns.text and set(map(fold, columns.text)) != set(map(fold, trained)):
        logger.info(f"{name}: text from {list(columns.text)}, where training had {list(trained)}.")


def _load(source: Source, options: ReadOptions, schema: Schema | None) -> tuple[Dataset | Corpus, str]:
    name = display_name(os.fspath(source))
    data = load_labelled(os.fspath(source), options)
    if schema:
        alignment.check_kind(isinstance(data, Corpus), schema, name)
    labels = data.labels.matrix if isinstance(data, Corpus) else data.labels
    if not labels.shape[0]:
        raise DataError("the file has no rows. Check that it was written in full.", name)
    if not labels.nnz:
        raise DataError("no row has a label. Only predict takes rows without labels.", name)
    if isinstance(data, Corpus):
        # In text these hint at a stray note or a misspelt key, so they are counted aloud.
        for noun, matrix in (("labels", labels), ("words", data.counts.matrix)):
            if empty := np.count_nonzero(np.diff(matrix.indptr) == 0):
                verb = "has" if empty == 1 else "have"
                logger.warning(f"{name}: {empty:,} of {counted(matrix.shape[0], 'row')} {verb} no {noun}.")
    return data, name


def _refuse_new_id_column(options: Reading, name: str) -> None:
    """An id column from training may be absent now, but one that was just asked for may not."""
    if options.id_column and "id_column" not in options.optional:
        raise DataError(
            f"id_column is {options.id_column!r}, but only CSV and JSON Lines have columns.", name
        )


def _id_blocks(
    parts: Iterable[csr_matrix], declared: int | None, schema: Schema, options: Reading, name: str
) -> Iterator[Block]:
    _refuse_new_id_column(options, name)
    if declared is not None:
        alignment.check_declared(declared, schema.features, "features", schema, name)
    warned = False
    for part in parts:
        features = with_width(part, schema.features)
        if features.nnz < part.nnz and not warned:
            alignment.warn_unseen_features(schema, name)
            warned = True
        yield Block(features, None)


def _text_blocks(file: TextFile, format: str, schema: Schema, options: Reading) -> Iterator[Block]:
    assert schema.featurizer is not None
    if format in ("text", "fasttext"):
        _refuse_new_id_column(options, file.name)
    if format == "text" and options.format == "auto" and looks_like_ids(file.head()):
        logger.warning(f"{file.name} looks like numbered features, but the model takes text and reads it so.")
    reader = open_records(file, format, options, labelled=False)
    for number, records in enumerate(records for records in reader if records.texts):
        if not number:
            _note_other_text(reader.columns, options, file.name)
        features = schema.featurizer.transform(records.texts)
        yield Block(features, records.ids if reader.columns.id else None)
