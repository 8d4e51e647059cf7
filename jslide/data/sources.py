"""The one door through which the commands read data, whatever its format."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_matrix

from jslide.data.dataset import Dataset
from jslide.data.matrices import with_width
from jslide.data.options import ReadOptions
from jslide.data.schema import Schema
from jslide.data.streams import TextFile, check_file
from jslide.data.xmc import XmcReader, read_xmc

Source = str | os.PathLike[str]


@dataclass(frozen=True)
class Block:
    features: csr_matrix
    ids: list[str] | None
    blank: np.ndarray


def check_readable(source: Source) -> None:
    check_file(os.fspath(source))


def read_training(source: Source, options: ReadOptions, grow: Schema | None = None) -> tuple[Dataset, Schema]:
    data = read_xmc(source)
    features = max(data.features.shape[1], grow.features if grow else 0)
    labels = max(data.labels.shape[1], grow.labels if grow else 0)
    data = replace(data, features=with_width(data.features, features), labels=with_width(data.labels, labels))
    return data, Schema(features, labels, declared=data.declared)


def read_labelled(source: Source, schema: Schema, options: ReadOptions | None = None) -> Dataset:
    data = read_xmc(source)
    labels = with_width(data.labels, max(schema.labels, data.labels.shape[1]))
    return replace(data, features=with_width(data.features, schema.features), labels=labels)


def stream_rows(source: Source, schema: Schema, options: ReadOptions | None = None) -> Iterator[Block]:
    with TextFile(source) as file:
        for features in XmcReader(file).stream():
            yield Block(with_width(features, schema.features), None, np.zeros(features.shape[0], bool))
