"""From a data set and a config to a model. The train command and the estimator both come this way."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from scipy.sparse import csr_matrix

from jslide.config import Config
from jslide.data.batches import network_inputs
from jslide.data.dataset import Dataset
from jslide.data.schema import Schema
from jslide.errors import ConfigError
from jslide.inference.model import Model, from_saved
from jslide.io.matrices import column_counts, make_csr
from jslide.lsh.full import FullSampler
from jslide.nn.network import Network
from jslide.ops import processes
from jslide.ops.backend import runnable, use_backend
from jslide.saved.parts import Part, Saved, counts_part, scaling_part
from jslide.training import memory, resuming, retraining
from jslide.training.blueprint import Blueprint
from jslide.training.calibration import Calibration
from jslide.training.defaults import resolve
from jslide.training.engine import Engine
from jslide.training.feed import Examples
from jslide.training.loop import Loop, Task
from jslide.training.progress import Progress
from jslide.training.report import Report

logger = logging.getLogger("jslide")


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


def train(job: Job, report: Report | None = None) -> tuple[Model, Progress]:
    backend = runnable(job.config.backend)
    with use_backend(backend) if backend != "auto" else contextlib.nullcontext():
        return _train(job, report or Report())


def start_engine(
    config: Config, data: Dataset, row_weights: np.ndarray | None = None, schema: Schema | None = None
) -> tuple[Blueprint, Examples, Engine]:
    """Checks the memory, and starts to compile. `config` must be resolved."""
    blueprint = Blueprint.of(config, data)
    resident, examples = memory.check(blueprint, data, config), _examples(data, config, schema, row_weights)
    return blueprint, examples, Engine(blueprint.shapes(), blueprint.optimizer(), examples, config, resident)


def _train(job: Job, report: Report) -> tuple[Model, Progress]:
    began, config = time.perf_counter(), job.config
    if jax.process_count() > 1:
        _check_alike(job)
    if job.resume and job.out:
        config = resuming.resumed_config(config, job.out)
        resuming.check_sources(job.out, job.sources)
    rows = retraining.training_set(config, job.data, job.row_weights, job.earlier)
    config = resolve(rows.config, rows.data)
    blueprint, examples, engine = start_engine(config, rows.data, rows.row_weights, job.schema)
    if job.out:
        memory.check_disk(blueprint, rows.data, config, job.out)

    data, scaling = rows.data, scaling_part(config.value_power or 1.0, config.normalize)

    def new_network(trained_on: np.ndarray) -> Network:
        network = blueprint.build(config.seed)
        if data.label_features is not None:
            has_rows = column_counts(data.labels[trained_on]) > 0
            has_rows[np.flatnonzero(job.earlier.label_counts) if job.earlier else []] = True
            network.encoder.load_texts(network_inputs(data.label_features, **scaling.config), has_rows)
        if job.earlier:
            retraining.inherit(network, job.earlier)
        return network

    def facts() -> dict[str, object]:
        return {"sources": job.sources, "unset": resuming.unset_keys(job.config)}

    valid = _examples(job.valid, config, job.schema) if job.valid else None
    test = _examples(job.test, config, job.schema) if job.test and config.test_each_epoch else None
    with ThreadPoolExecutor(1, thread_name_prefix="jslide-index") as pool:
        calibration = Calibration(config, rows, examples, job.schema, job.earlier, pool)
        control = (
            job.out,
            job.resume,
            job.should_stop,
            calibration.folds,
            calibration.refits,
            calibration.study,
        )
        task = Task(config, new_network, examples, facts, valid, test, rows.fresh_rows, *control)
        loop = Loop(task, engine, report, began)
        logger.info(_describe(config, data, engine))
        parts = loop.run().to_parts()
    parts[1].arrays["label_table"] = parts[1].arrays["label_table"].astype(config.weights_dtype)
    if job.earlier and rows.earlier_share:
        parts = retraining.averaged(parts, job.earlier, rows.earlier_share, column_counts(data.labels))
    most_labels = np.diff(data.labels.indptr).max() if config.ranker else 0  # for want of a ranker
    parts += [scaling, counts_part(rows.label_counts(), rows.rows, most_labels)]
    parts += [Part("sources", job.sources, {})] if job.out else []  # for --resume, once the run has finished
    saved = Saved(parts, job.schema, dataclasses.replace(config, devices=None).settings())
    with loop.clock("ranker"):
        return from_saved(calibration.finish(saved, loop.studies, job.valid)), loop.progress


def _examples(
    data: Dataset, config: Config, schema: Schema | None, row_weights: np.ndarray | None = None
) -> Examples:
    labels: csr_matrix = data.labels
    if row_weights is not None:
        weights = np.repeat(row_weights / row_weights.mean(), np.diff(labels.indptr))
        labels = make_csr(weights, labels.indices, labels.indptr, labels.shape[1])
    own = schema.own_labels(data.row_ids) if schema else None
    inputs = network_inputs(data.features, config.value_power or 1.0, config.normalize)
    return Examples(inputs, labels, None if own is None else own[:, None])


def _check_alike(job: Job) -> None:
    """Processes that differ would wait for each other for ever, or train one model on two numberings."""
    free = resuming.FREE_KEYS - {"devices", "data_on_device"}
    facts = {key: value for key, value in job.config.settings().items() if key not in free}
    first, *others = processes.exchange(facts | job.sources | {"having a checkpoint": job.resume})
    if names := [name for name in first if any(other[name] != first[name] for other in others)]:
        raise ConfigError(
            f"the processes differ in {', '.join(names)}. Give each the same command and the same files, "
            "with an --out that they all share."
        )


def _describe(config: Config, data: Dataset, engine: Engine) -> str:
    device = jax.local_devices()[0].device_kind
    sampling = "all" if isinstance(engine.network.head.sampler, FullSampler) else f"{config.active_labels:,}"
    return (
        f"Training {data.labels.shape[1]:,} labels ({sampling} active) on {data.features.shape[1]:,} "
        f"features, hidden {list(config.hidden or ())}, batch {engine.trainer.layout.size}, on "
        f"{engine.shards.count} x {device} with the {engine.backend} back end."
    )
