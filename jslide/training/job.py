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
from jslide.inference.device.backend import DeviceBackend
from jslide.inference.model import Model, from_saved
from jslide.inference.neighbours import keep_rows
from jslide.inference.ranker import KINDS
from jslide.inference.requests import Rows
from jslide.inference.signals import signals_of
from jslide.inference.signals.label_text import label_text_part
from jslide.io.matrices import make_csr
from jslide.lsh.full import FullSampler
from jslide.nn.network import Network
from jslide.ops import processes
from jslide.ops.backend import runnable, use_backend
from jslide.saved.parts import Part, Saved, counts_part, scaling_part
from jslide.training import memory, ranker, resuming, retraining
from jslide.training.blueprint import Blueprint
from jslide.training.defaults import resolve
from jslide.training.engine import Engine
from jslide.training.feed import Examples
from jslide.training.folds import LEAST_ROWS, Fold, plan_folds
from jslide.training.loop import Loop, Task
from jslide.training.progress import Progress
from jslide.training.report import Report
from jslide.training.retraining import TrainingSet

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
            has_rows = _label_counts(data.labels[trained_on]) > 0
            has_rows[np.flatnonzero(job.earlier.label_counts) if job.earlier else []] = True
            network.encoder.load_texts(network_inputs(data.label_features, **scaling.config), has_rows)
        if job.earlier:
            retraining.inherit(network, job.earlier)
        return network

    def facts() -> dict[str, object]:
        return {"sources": job.sources, "unset": resuming.unset_keys(job.config)}

    def fold_model(fold: Fold) -> Saved:
        """All but the network. To it, the held rows are as new rows will be."""
        weights = np.zeros(data.labels.shape[0], bool)
        weights[fold.rows] = True
        counts = counts_part(_label_counts(data.labels[fold.rows]), len(fold.rows))
        return Saved([counts, *keep_rows(data, config.neighbours, weights), *texts], job.schema, {})

    def study(network: Network, fold: Fold) -> ranker.Study:
        saved, held = first.result() if fold is folds[0] else fold_model(fold), examples.take(fold.held)
        own = np.full(len(fold.held), -1) if held.exclude is None else held.exclude[:, 0]
        asked = Rows(data.features[fold.held], held.inputs, own, None, fold.held)
        return ranker.study(saved, DeviceBackend(network, {}), asked, data.labels[fold.held])

    texts = [] if data.label_features is None else [label_text_part(data.label_features)]
    folds, refits = _folds(config, rows, job.earlier)
    valid = _examples(job.valid, config, job.schema) if job.valid else None
    test = _examples(job.test, config, job.schema) if job.test and config.test_each_epoch else None
    control = job.out, job.resume, job.should_stop
    task = Task(
        config, new_network, examples, facts, valid, test, rows.fresh_rows, *control, folds, refits, study
    )
    loop = Loop(task, engine, report, began)
    logger.info(_describe(config, data, engine))
    with ThreadPoolExecutor(1, thread_name_prefix="jslide-vote") as pool:  # the vote needs no weights
        first = pool.submit(lambda: fold_model(folds[0]) if folds and not loop.studies else None)
        vote = pool.submit(keep_rows, data, config.neighbours, rows.row_weights)
        parts = loop.run().to_parts()
    parts[1].arrays["label_table"] = parts[1].arrays["label_table"].astype(config.weights_dtype)
    if job.earlier and rows.earlier_share:
        parts = retraining.averaged(parts, job.earlier, rows.earlier_share, _label_counts(data.labels))
    parts += [scaling, counts_part(rows.label_counts(), rows.rows), *vote.result(), *texts]
    parts += [Part("sources", job.sources, {})] if job.out else []  # for --resume, once the run has finished
    saved = Saved(parts, job.schema, dataclasses.replace(config, devices=None).settings())
    saved = _with_ranker(saved, loop, job.earlier)
    return from_saved(ranker.with_curve_of(saved, job.valid) if job.valid else saved), loop.progress


def _folds(config: Config, rows: TrainingSet, earlier: Saved | None) -> tuple[list[Fold], bool]:
    """Rows that an earlier model has seen cannot be held out, and a few new ones are no sample of all."""
    labels, fresh = rows.data.labels, rows.fresh_rows
    if not config.ranker or (earlier and (fresh is None or 2 * len(fresh) < labels.shape[0])):
        return [], False
    among = np.arange(labels.shape[0]) if fresh is None else fresh
    return plan_folds(
        labels, config, among, hides_labels=rows.data.label_features is not None and not earlier
    )


def _with_ranker(saved: Saved, loop: Loop, earlier: Saved | None) -> Saved:
    """With the ranker that the folds give; or else an earlier model's, if that has the same signals."""
    began, rankers = time.perf_counter(), []
    if loop.studies:
        rankers = ranker.fit_rankers(loop.studies, loop.config.seed)
        loop.progress.seconds["ranker"] += time.perf_counter() - began
    elif loop.config.ranker:
        names = list(signals_of(saved))
        rankers = [part for part in (earlier.parts if earlier else ()) if part.kind in KINDS.values()]
        if not any(part.config["signals"] == names for part in rankers):
            rankers, kind = [], "new rows, and most of all rows new" if earlier else "labelled rows"
            logger.info(f"The model's probabilities are not calibrated: a ranker takes {LEAST_ROWS} {kind}.")
    return saved._replace(parts=saved.parts + rankers)


def _label_counts(labels: csr_matrix) -> np.ndarray:
    return np.bincount(labels.indices, minlength=labels.shape[1])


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
