"""From a data set and a config to a model. The train command and the estimator both come this way."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy.sparse import csr_matrix

from jslide.config import Config
from jslide.data.batches import network_inputs
from jslide.data.dataset import Dataset, take_rows
from jslide.data.schema import Schema
from jslide.errors import ConfigError
from jslide.inference.model import Model, from_saved
from jslide.io.matrices import column_counts, make_csr
from jslide.lsh.full import FullSampler
from jslide.nn.network import Network
from jslide.ops import processes
from jslide.ops.backend import runnable, use_backend
from jslide.saved.parts import Part, Saved, counts_part, scaling_part
from jslide.saved.transformer import encoder_alone
from jslide.training import memory, resuming, retraining
from jslide.training.blueprint import Blueprint
from jslide.training.calibration import Calibration
from jslide.training.checkpoints import read_carried
from jslide.training.defaults import resolve
from jslide.training.encoder_plan import EncoderPlan
from jslide.training.engine import Engine
from jslide.training.feed import Examples
from jslide.training.finetuning import Finetuning, Tuned
from jslide.training.folds import LEAST_ROWS, Fold, folds_of
from jslide.training.loop import Loop, Task
from jslide.training.progress import Progress
from jslide.training.report import ENCODER_MARK, Report

logger = logging.getLogger("jslide")

_VALID_ROWS = 1000  # of those held out for the ranker, on which a pretrained encoder is validated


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
    # This command may spell out what the first left unset.
    recorded = (
        resuming.read_facts(job.out) if job.resume and job.out else {"unset": resuming.unset_keys(config)}
    )
    if job.resume and job.out:
        config = resuming.resumed_config(config, job.out)
        resuming.check_sources(job.out, job.sources)
    rows = retraining.training_set(config, job.data, job.row_weights, job.earlier)
    folds, refits = (
        folds_of(resolve(rows.config, rows.data), rows, bool(job.earlier)) if rows.rows else ([], False)
    )
    plan = _plan_encoder(config, job, folds) if config.encoder else None
    if plan and not folds:
        tuned = _tune(plan, plan.config, job, recorded, report, folds)[0]
        parts = [*tuned.parts, counts_part(rows.label_counts(), rows.rows, _most_labels(job.data, config))]
        return from_saved(encoder_alone(_saved(parts, job, plan.config))), tuned.progress

    config = resolve(plan.config if plan else rows.config, rows.data)
    blueprint, examples, engine = start_engine(config, rows.data, rows.row_weights, job.schema)
    if job.out:
        memory.check_disk(blueprint, rows.data, config, job.out, plan.model_bytes if plan else 0)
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

    valid = _examples(job.valid, config, job.schema) if job.valid else None
    test = _examples(job.test, config, job.schema) if job.test and config.test_each_epoch else None
    with ThreadPoolExecutor(1, thread_name_prefix="jslide-index") as pool:
        calibration = Calibration(config, rows, examples, job.schema, job.earlier, folds, pool)
        facts, control = dict[str, Any](unset=recorded["unset"]), _control(job)
        if plan:
            calibration.tuned, carried = _tune(plan, config, job, recorded, report, folds)
            facts["encoder"], began = dataclasses.asdict(calibration.tuned.progress), time.perf_counter()
            control |= {"resume": bool(recorded.get("encoder")), "carried": carried}
            report.earlier = [ENCODER_MARK | line for line in calibration.tuned.progress.history]
        control |= {"folds": folds, "refits": refits, "study": calibration.study}
        task = Task(
            config,
            new_network,
            examples,
            lambda: facts | {"sources": job.sources},
            valid,
            test,
            rows.fresh_rows,
            **control,
        )
        loop = Loop(task, engine, report, began)
        logger.info(_describe(config, data, engine))
        parts = loop.run().to_parts()
    parts[1].arrays["label_table"] = parts[1].arrays["label_table"].astype(config.weights_dtype)
    if job.earlier and rows.earlier_share:
        parts = retraining.averaged(parts, job.earlier, rows.earlier_share, column_counts(data.labels))
    parts += [scaling, counts_part(rows.label_counts(), rows.rows, _most_labels(data, config))]
    if tuned_encoder := calibration.tuned:
        loop.progress.seconds["encoder"] = sum(tuned_encoder.progress.seconds.values())
    with loop.clock("ranker"):
        return from_saved(
            calibration.finish(_saved(parts, job, config), loop.studies, job.valid)
        ), loop.progress


def _plan_encoder(config: Config, job: Job, folds: Sequence[Fold]) -> EncoderPlan:
    if job.data.texts is None:
        raise ConfigError(
            "a pretrained encoder reads text, but the rows are numbered features. Leave encoder unset."
        )
    if not folds and job.schema.options.fields:
        raise ConfigError(
            f"with no ranker the encoder is all that predicts, and it cannot read "
            f"{list(job.schema.options.fields)}. Leave those columns out, or train with a ranker, which "
            f"takes {LEAST_ROWS} labelled rows."
        )
    return EncoderPlan.of(config, job.data, folds[0].rows if folds else np.arange(len(job.data.texts)))


def _tune(
    plan: EncoderPlan,
    config: Config,
    job: Job,
    recorded: dict[str, Any],
    report: Report,
    folds: Sequence[Fold],
) -> tuple[Tuned, dict[str, np.ndarray]]:
    """Also gives what a later checkpoint must keep of it."""
    began, stage, report = time.perf_counter(), Finetuning(plan), report.for_encoder(config)
    if job.out and recorded.get("encoder"):
        arrays, progress = read_carried(job.out), Progress(**recorded["encoder"])
    elif config.finetune:
        held = job.valid or (take_rows(job.data, folds[0].held[:_VALID_ROWS]) if folds else None)
        valid = stage.examples_of(held, _examples(held, config, job.schema)) if held else None
        facts = {"settings": config.settings(), "unset": recorded["unset"], "encoder": None}
        examples = _examples(job.data, config, job.schema, job.row_weights)
        arrays, progress = stage.train(
            examples, valid, report, began, facts=lambda: facts | {"sources": job.sources}, **_control(job)
        )
    else:
        with report.training(config, progress := Progress(0, 0)):
            arrays = stage.frozen()
        progress.seconds["train"] = time.perf_counter() - began
    return stage.finish(arrays, progress, embeds_rows=bool(folds)), arrays


def _control(job: Job) -> dict[str, Any]:
    return {"out": job.out, "resume": job.resume, "should_stop": job.should_stop}


def _most_labels(data: Dataset, config: Config) -> int:
    """That a row has, by which a model that wanted a ranker and has none gives its probabilities."""
    return np.diff(data.labels.indptr).max(initial=0) if config.ranker else 0


def _saved(parts: list[Part], job: Job, config: Config) -> Saved:
    parts += [Part("sources", job.sources, {})] if job.out else []  # for --resume, once the run has finished
    return Saved(parts, job.schema, dataclasses.replace(config, devices=None).settings())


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
