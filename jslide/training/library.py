"""The command's training loop, for an encoder of your own."""

from __future__ import annotations

import contextlib
import os
import time
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from scipy.sparse import issparse

from jslide.config import Config
from jslide.errors import ConfigError, DataError
from jslide.io.arrays import as_features, as_label_matrix
from jslide.io.atomic import claimed
from jslide.loop import memory, resuming
from jslide.loop.engine import Engine, Schedule
from jslide.loop.feed import Examples
from jslide.loop.loop import Loop, Resumable
from jslide.loop.pauses import stop_requests
from jslide.loop.report import Report
from jslide.nn.head import SampledHead
from jslide.nn.network import Network
from jslide.ops.shards import make_mesh
from jslide.storage import run_folder


def train_model(
    encoder: nnx.Module,
    head: SampledHead,
    data: tuple[Any, Any],
    optimizer: optax.GradientTransformation,
    *,
    epochs: int = 10,
    batch_size: int = 256,
    schedule: str = "linear",
    valid: tuple[Any, Any] | None = None,
    patience: int = 3,
    rebuild_steps: int = 25,
    devices: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    checkpoint_seconds: float = 600.0,
) -> list[dict[str, Any]]:
    """Trains an encoder and its head in place, with progress, validation and checkpoints.

    Args:
        encoder: An NNX module from a batch of inputs to [rows, width]. Its `RowTable`s get row updates. It
            is scored after `eval()`. A short batch is filled up with rows that have no label.
        head: It brings its own sampler and row optimizer. If its `label_vectors` need a label encoder, that
            is the encoder's method `encode_labels`.
        data: Inputs and labels. The inputs are any pytree of arrays with a row for each example, and of
            SciPy sparse matrices, which reach the encoder as `SparseRows`. The labels are ids, [rows] or
            [rows, n] with -1 in empty slots, or a sparse [rows, labels] matrix.
        optimizer: An Optax chain, for the `nnx.Param`s.
        epochs: Passes over the data.
        batch_size: Rows a step.
        schedule: "linear" takes every learning rate down to 0. "constant" leaves them to their optimizers.
        valid: Rows like `data`. The weights that score best on them are kept.
        patience: Epochs without a better score on `valid` before training stops; 0 never stops it.
        rebuild_steps: Between rebuilds of the sampler's tables.
        devices: Splits the head and the `RowTable`s over this many. They stay split.
        seed: Of the order of the rows.
        out: A folder for metrics.jsonl and a checkpoint, which Ctrl-C and SIGTERM also save.
        resume: Go on from the checkpoint in `out`, if it has one.
        checkpoint_seconds: Between checkpoints; 0 saves one only on a signal.

    Returns:
        For each epoch its loss, precision and seconds, as in metrics.jsonl.

    Example:
        >>> encoder = nnx.Linear(inputs.shape[1], 64, rngs=nnx.Rngs(0))
        >>> head = jslide.SampledHead(100, 64, jslide.RowAdam(3e-3), rngs=nnx.Rngs(1))
        >>> history = jslide.train_model(encoder, head, (inputs, targets), optax.adamw(1e-3), epochs=2)
    """
    began, network, out = time.perf_counter(), Network(encoder, head), None if out is None else Path(out)
    examples, held = _examples(data, head.labels), _examples(valid, head.labels) if valid else None
    settings = {"epochs": epochs, "batch_size": batch_size, "schedule": schedule, "patience": patience}
    settings |= dict.fromkeys(("rebuild_rows", "reshuffle_rows"), rebuild_steps * batch_size)
    settings |= {"seed": seed, "devices": devices, "checkpoint_seconds": checkpoint_seconds}
    config = Config.from_settings(settings | {"learning_rate": 1})
    shapes = [x.shape for x in jax.tree.leaves(nnx.state(network, nnx.Param))]
    shapes += [
        (head.labels, head.width),
        *((table.rows, table.weights.shape[1]) for table in network.tables()),
    ]
    sources = {"training data": examples, "validation data": held, "network": np.hstack(shapes)}
    facts: dict[str, Any] = {
        "sources": {name: _describe(each) for name, each in sources.items()},
        "unset": [],
        "settings": config.settings(),
    }
    if resume and not out:
        raise ConfigError("resume needs out, the folder of the run.")
    if out and (has_checkpoint := bool(run_folder.checkpoint_numbers(out))) and not resume:
        raise ConfigError(f"{out} has an unfinished run. Pass resume=True, or choose another out.")
    if out and (resume := has_checkpoint):
        resuming.resumed_config(config, out)
        resuming.check_sources(out, facts["sources"])
    elif out:
        run_folder.check_folder(out, overwrite=False, resume=False)

    if devices:
        network.shard(make_mesh(devices))
    wanted = 4 * sum(8 * x.nnz if issparse(x) else x.nbytes for x in jax.tree.leaves(examples))
    periods = (rebuild_steps * batch_size,) * 2
    steps = Schedule(
        config.epochs or epochs,
        config.batch_size or batch_size,
        1.0,
        schedule,
        config.seed,
        patience,
        *periods,
    )
    engine = Engine(network, optimizer, examples, steps, wanted < memory.free_bytes(head.shards, wanted))
    try:
        with contextlib.ExitStack() as stack:
            should_stop = stack.enter_context(stop_requests()) if out else lambda: False
            if out and jax.process_index() == 0:
                stack.enter_context(claimed(out))
            resumable = Resumable(out, resume, checkpoint_seconds, should_stop, facts.copy)
            report = Report(config, out, "pass resume=True")
            loop = Loop(engine, lambda _: network, report, resumable, began, valid=held)
            nnx.update(network, nnx.state(loop.run()))
    finally:
        if engine.leaves:  # it was stopped, and the steps have taken the modules' own arrays
            nnx.update(network, nnx.state(engine.network))
    if out and jax.process_index() == 0:
        run_folder.remove_checkpoints(out)
    return loop.progress.history


def _examples(data: tuple[Any, Any], labels: int) -> Examples:
    inputs, targets = data
    inputs = jax.tree.map(
        lambda column: as_features(column) if issparse(column) else np.asarray(column), inputs
    )
    targets = as_label_matrix(targets)
    if not targets.nnz or targets.indices.max() >= labels:
        raise DataError(f"some row must have a label, and the head's ids run from 0 to {labels - 1}.")
    if len(counts := {column.shape[:1] for column in jax.tree.leaves((inputs, targets))}) > 1:
        raise DataError(f"the inputs and the labels must have the same number of rows; got {sorted(counts)}.")
    return Examples(inputs, targets)


def _describe(tree: Any) -> str:
    checksum = 0
    for column in jax.tree.leaves(tree):
        for array in (column.indptr, column.indices, column.data) if issparse(column) else [column]:
            checksum = zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data, checksum)
    return "absent" if tree is None else f"of checksum {checksum:08x}"
