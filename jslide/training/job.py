"""What a run is asked to do."""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from jslide.config import Config
from jslide.data.batches import network_inputs
from jslide.data.dataset import Dataset
from jslide.data.schema import Schema
from jslide.io.matrices import make_csr
from jslide.saved.parts import Part, Saved, counts_part
from jslide.training import resuming
from jslide.training.feed import Examples
from jslide.training.retraining import TrainingSet


@dataclass(frozen=True)
class Job:
    """What to train on, and what to do along the way."""

    config: Config
    data: Dataset
    schema: Schema
    valid: Dataset | None = None
    test: Dataset | None = None  # scored after each epoch if the config asks. It never picks weights
    row_weights: np.ndarray | None = None
    earlier: Saved | None = None  # its features and labels are the first of this job's
    out: Path | None = None  # for checkpoints
    resume: bool = False
    # If so, a checkpoint is saved and KeyboardInterrupt raised.
    should_stop: Callable[[], bool] = lambda: False

    @functools.cached_property
    def sources(self) -> dict[str, str]:
        """What tells this run's inputs from any others. It is part of the checkpoints' format."""
        start, is_text = "absent", self.schema.featurizer is not None
        if self.earlier:
            first = np.ascontiguousarray(self.earlier.parts[0].arrays["bias_0"], "<f4")
            start = f"a model of {self.earlier.training_rows} rows (checksum {zlib.crc32(first.data):08x})"
        return {
            "training data": resuming.describe_data(self.data, is_text),
            "validation data": resuming.describe_data(self.valid, is_text),
            "label text": resuming.describe_label_text(self.data.label_features, is_text),
            "naming": resuming.describe_names(self.schema),
            "init_from": start,
        }

    @functools.cached_property
    def recorded(self) -> dict[str, Any]:
        """The facts of the checkpoint that it resumes. A later command may set what it left unset."""
        if self.resume and self.out:
            return resuming.read_facts(self.out)
        return {"unset": resuming.unset_keys(self.config)}

    def task_options(self, **facts: Any) -> dict[str, Any]:
        """The arguments of a `Task` by which it stops and resumes. Its checkpoints also keep `facts`."""
        facts |= {"unset": self.recorded["unset"]}
        control = {"out": self.out, "resume": self.resume, "should_stop": self.should_stop}
        return control | {"facts": lambda: facts | {"sources": self.sources}}

    def saved(self, parts: list[Part], rows: TrainingSet, config: Config) -> Saved:
        """The model that has these parts, and was trained on `rows`."""
        most_labels = np.diff(rows.data.labels.indptr).max(initial=0) * config.ranker  # for want of a ranker
        parts = [*parts, counts_part(rows.label_counts(), rows.rows, most_labels)]
        parts += [Part("sources", self.sources, {})] if self.out else []  # for --resume, once it has finished
        return Saved(parts, self.schema, dataclasses.replace(config, devices=None).settings())


def examples_of(
    data: Dataset, config: Config, schema: Schema | None, row_weights: np.ndarray | None = None
) -> Examples:
    labels: csr_matrix = data.labels
    if row_weights is not None:
        weights = np.repeat(row_weights / row_weights.mean(), np.diff(labels.indptr))
        labels = make_csr(weights, labels.indices, labels.indptr, labels.shape[1])
    own = schema.own_labels(data.row_ids) if schema else None
    inputs = network_inputs(data.features, config.value_power or 1.0, config.normalize)
    return Examples(inputs, labels, None if own is None else own[:, None])
