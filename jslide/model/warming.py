"""Made-up rows, with which a model does at once what its first calls would have to."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from jslide.data.dataset import Featurized
from jslide.data.schema import Schema
from jslide.io.matrices import make_csr

_LENGTHS = (1, 16, 32, 64, 128, 256, 512)  # of a row, in features and in words: each shape that JAX pads to


def sample_rows(schema: Schema, most_rows: int, is_compiled: bool) -> Iterator[Featurized]:
    """If `is_compiled`, a batch of each shape that calls of up to `most_rows` rows are padded to."""
    if schema.featurizer:
        for text in ("a", "\xe9"):  # ASCII takes a way of its own
            schema.featurizer.transform([text])
    counts = {min(size, most_rows) for size in (1, 4, 16, 64, 128, 256, 2048)} if is_compiled else {1}
    for count in sorted(counts):
        for length in _LENGTHS if is_compiled else _LENGTHS[:1]:
            ids = np.arange(min(length, schema.features))
            features = make_csr(None, np.tile(ids, count), np.arange(count + 1) * len(ids), schema.features)
            yield Featurized(features, None, ["a " * length] * count, features)
