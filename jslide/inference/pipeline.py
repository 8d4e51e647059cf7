"""Takes batches of rows through the encoder and a program, while the host prepares the next ones."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from scipy import sparse

from jslide.inference import programs
from jslide.inference.batching import Batch, batches
from jslide.inference.neighbours import Voters
from jslide.io.matrices import rows_between
from jslide.nn.architecture import Architecture
from jslide.ops.shards import can_queue
from jslide.ops.sparse import PAD

_CPU_BATCHES, _CARD_BATCHES = (1, 16, 64, 256), (16, 128, 1024)
_MOST_RESULTS = 1 << 22  # rows times columns of one batch
_IN_FLIGHT = 4  # batches queued on the device while the host prepares the next

# then(hidden vectors, their batch, its votes) gives arrays with a row for each vector.
Then = Callable[[jax.Array, Batch, programs.Votes | None], Any]


def run_batches(
    mesh: jax.sharding.Mesh | None,
    architecture: Architecture,
    encoder: dict[str, jax.Array],
    features: sparse.csr_matrix,
    then: Then,
    columns: int,
    voters: Voters | None,
) -> Iterator[tuple[slice, Any]]:
    """Gives each batch's rows, and their results on the host, which have about `columns` columns."""
    sizes = _CPU_BATCHES if jax.default_backend() == "cpu" else _CARD_BATCHES
    fitting = [size for size in sizes if size * columns <= _MOST_RESULTS] or [1]
    pending: deque[tuple[Batch, Any]] = deque()

    def collect() -> tuple[slice, Any]:
        batch, results = pending.popleft()
        real = jax.tree.map(lambda result: np.asarray(result)[: batch.stop - batch.start], results)
        return slice(batch.start, batch.stop), real

    depth = _IN_FLIGHT if can_queue(mesh) else 0
    stream = batches(features, fitting, architecture.value_power, architecture.normalize)
    for batch, votes in _with_votes(stream, features, voters):
        results = then(programs.encode(mesh, architecture, encoder, batch.rows), batch, votes)
        pending.append((batch, jax.copy_to_host_async(results)))
        if len(pending) > depth:
            yield collect()
    while pending:
        yield collect()


def _with_votes(
    stream: Iterator[Batch], features: sparse.csr_matrix, voters: Voters | None
) -> Iterator[tuple[Batch, programs.Votes | None]]:
    if voters is None:
        yield from ((batch, None) for batch in stream)
        return
    blocks, width = voters.bonuses(features), voters.rule.labels
    block, used = rows_between(features, 0, 0), 0
    for batch in stream:
        shape = batch.rows.row_count, width
        ids, bonuses, done = np.full(shape, PAD, np.int32), np.zeros(shape, np.float32), 0
        while missing := batch.stop - batch.start - done:
            if used == block.shape[0]:
                block, used = next(blocks), 0
            part = rows_between(block, used, min(used + missing, block.shape[0]))
            rows, filled = slice(done, done + part.shape[0]), np.arange(width) < np.diff(part.indptr)[:, None]
            ids[rows][filled], bonuses[rows][filled] = part.indices, part.data
            used, done = used + part.shape[0], rows.stop
        yield batch, programs.Votes(ids, bonuses)  # type: ignore[arg-type]
