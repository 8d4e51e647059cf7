"""The back end that predicts in JAX. Its programs hold no weights, so models of one shape share them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy.sparse import csr_matrix

from jslide.errors import ConfigError
from jslide.inference.device import memory
from jslide.inference.device.batching import batches
from jslide.inference.device.embedding import embed
from jslide.inference.device.row_search import SCRATCH_BYTES, DeviceIndex
from jslide.inference.device.shortlists import Shortlister, choose_shortlister
from jslide.inference.ranker import mean_log_odds
from jslide.inference.ranking import Scores
from jslide.inference.row_index import RowIndex
from jslide.io.parallel import ordered_map
from jslide.nn.label_index import LabelIndex
from jslide.nn.network import Network, Unchanged, module_of
from jslide.ops import processes
from jslide.ops.backend import NO_TUNING, current_backend, use_backend
from jslide.ops.shards import make_mesh
from jslide.ops.sparse import PAD
from jslide.saved.folder import ProcessGroup
from jslide.saved.packed import expanded
from jslide.saved.parts import Part

_UNCHANGED = Part("unchanged", {}, {})
_CPU_BATCHES, _CARD_BATCHES = (1, 16, 64, 256), (16, 128, 1024)
_MOST_RESULTS = 1 << 22  # rows times columns of one batch
_IN_FLIGHT = 4  # batches queued on the device while the host prepares the next
_OVERLAPPED = 3  # blocks of rows, or signals
# Programs with collectives deadlock if two threads start them in different orders on different devices.
_mesh_lock = threading.RLock()


class DeviceBackend:
    """All that a `Model` asks of JAX. The network's weights must not change while it is in use.

    `inputs` are what the encoder takes, with CSR matrices for its sparse rows. `settings` are the run's.
    """

    def __init__(self, network: Network, settings: Mapping[str, Any]) -> None:
        head, self._settings = network.head, settings
        self._shards, self._lock = head.shards, threading.RLock()
        self._turn = contextlib.nullcontext() if self._shards.mesh is None else _mesh_lock
        self._tables: tuple[Shortlister, Any] | None = None
        self.labels, self._made = head.labels, dict[str, Any]()
        network = network.for_scoring()
        self._encoder = nnx.split(network.encoder)
        with self._turn:
            self.index = _with_rounded_copy(head.index(network.compiled_label_encoder()))

    @classmethod
    def from_parts(cls, parts: Sequence[Part], settings: Mapping[str, Any], devices: int) -> DeviceBackend:
        """Weights that are on devices stay there. Others are spread over `devices` devices."""
        parts = list(map(expanded, parts))
        arrays: list[Any] = [array for part in parts for array in part.arrays.values()]
        spread = [
            a.sharding.mesh for a in arrays if hasattr(a, "sharding") and len(a.sharding.device_set) > 1
        ]
        needed = sum(array.nbytes for array in arrays if not isinstance(array, jax.Array)) // devices
        if (free := memory.free_bytes()) is not None and needed > free:
            raise ConfigError(
                f"the model needs {needed / 1e9:.1f} GB on each device, which has {free / 1e9:.1f} GB free. "
                "Spread it over more devices, or set JAX_PLATFORMS=cpu to use it from the disk."
            )
        mesh = spread[0] if spread else make_mesh(devices) if devices > 1 else None
        encoder = _UNCHANGED if parts[0].kind == "transformer" else parts[0]  # `embed` runs that
        return cls(Network(module_of(encoder, mesh), module_of(parts[1], mesh)), settings)

    @classmethod
    def over(cls, head: Part, mesh: Any) -> DeviceBackend:
        """Its inputs are hidden vectors."""
        return cls(Network(Unchanged(), module_of(head, mesh)), {})

    def searcher(self, head: Part) -> DeviceBackend:
        """`over` another of the model's heads, on the same devices."""
        return self._once(head, self.over)

    def embed(self, transformer: Part, tokens: csr_matrix) -> np.ndarray:
        """The directions of the texts' vectors."""
        with self._turn:
            return embed(self._once(transformer, module_of), tokens)

    @property
    def group(self) -> ProcessGroup:
        return ProcessGroup() if self.index.vectors.table.is_fully_addressable else _JaxProcesses()

    def encode(self, inputs: Any, directions: np.ndarray | None = None) -> np.ndarray:
        """The hidden vectors, or their products with `directions` [width, n]."""
        if directions is None:
            return self._run(lambda hidden, _: hidden, inputs, self.index.vectors.table.shape[1])
        on_device = self._shards.put(directions)
        return self._run(lambda hidden, _: _project(hidden, on_device), inputs, directions.shape[1])

    def logits(self, inputs: Any) -> np.ndarray:
        return self._run(lambda hidden, _: _all_logits(self.index, hidden), inputs, self.index.labels)

    def score(
        self,
        inputs: Any,
        k: int = 0,
        wanted: np.ndarray | None = None,
        *,
        search: str = "exact",
        total: bool = False,
    ) -> Scores:
        """At most `k` best labels, the logits of the ids `wanted` [rows, n], and if `total` logsumexp."""
        shortlister, tables = self.hash_tables() if search == "tables" else (None, None)

        def score(hidden: jax.Array, wanted: np.ndarray | None) -> Scores:
            return _score(self.index, hidden, wanted, tables, shortlister, k, total)

        return self._run(score, inputs, k + (0 if wanted is None else wanted.shape[1]), wanted)

    def judge(self, ranker: Mapping[str, np.ndarray], blocks: Iterable[np.ndarray]) -> np.ndarray:
        """The ranker's `mean_log_odds` for blocks of rows, of which only the last may be shorter."""
        weights, scores, size, rows = jax.device_put(ranker), [], 0, 0
        for block in blocks:
            size, rows = size or len(block), rows + len(block)
            block = block if len(block) == size else np.pad(block, ((0, size - len(block)), (0, 0), (0, 0)))
            scores.append(_judge(weights, block))
        return np.concatenate(jax.device_get(scores))[:rows]

    def overlap(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """`map`, a few items at once, so that the host's work on one fills its waits for another."""
        if self._shards.mesh is not None:  # processes must start their programs in the same order
            return map(function, items)
        chosen = current_backend()

        def with_chosen(item: Any) -> Any:
            with use_backend(chosen):  # which holds only in its thread
                return function(item)

        return ordered_map(with_chosen, items, _OVERLAPPED)

    def row_search(self, index: RowIndex, rows: csr_matrix, *sizes: int) -> DeviceIndex | None:
        """Something quicker than `row_index.nearest_rows` for many queries, if there is room for it."""
        needed = 8 * (len(index.places) + rows.nnz) + SCRATCH_BYTES
        return (
            memory.if_room(2 * needed, lambda: DeviceIndex(index, rows, *sizes))
            if len(index.places)
            else None
        )

    def to_host(self, array: Any) -> np.ndarray:
        return processes.to_host(array)

    def hash_tables(self) -> tuple[Shortlister, Any]:
        with self._turn, self._lock:
            if self._tables is None:
                shortlister = choose_shortlister(self._settings, self.index.labels)
                self._tables = shortlister, _build_tables(self.index, shortlister)
            return self._tables

    def _once(self, part: Part, make: Callable[[Part, Any], Any]) -> Any:
        with self._turn, self._lock:
            if part.kind not in self._made:
                self._made[part.kind] = make(expanded(part), self._shards.mesh)
            return self._made[part.kind]

    def _run(self, then: Callable[[jax.Array, Any], Any], inputs: Any, columns: int, more: Any = None) -> Any:
        """`then(hidden vectors, their rows of more)`, which gives about `columns` columns, for all rows."""
        sizes = _CPU_BATCHES if jax.default_backend() == "cpu" else _CARD_BATCHES
        pending: deque[tuple[int, Any]] = deque()
        done = []

        def collect(keep: int) -> None:
            while len(pending) > keep:
                rows, results = pending.popleft()
                done.append(jax.tree.map(lambda result, rows=rows: np.asarray(result)[:rows], results))

        with self._turn:
            for batch in batches((inputs, more), [n for n in sizes if n * columns <= _MOST_RESULTS] or [1]):
                results = then(_encode(*self._encoder, batch.inputs[0]), batch.inputs[1])
                pending.append((batch.stop - batch.start, jax.copy_to_host_async(results)))
                collect(_IN_FLIGHT if self._shards.can_queue else 0)
            collect(0)
        return jax.tree.map(lambda *parts: np.concatenate(parts), *done)


class _JaxProcesses(ProcessGroup):
    def __init__(self) -> None:
        self.leads = jax.process_index() == 0

    def exchange(self, value: Any) -> list[Any]:
        with _mesh_lock:
            return processes.exchange(value)


def _with_rounded_copy(index: LabelIndex) -> LabelIndex:
    """The kernel reads a bfloat16 table faster."""
    table = index.vectors.table
    if current_backend() == "xla" or table.dtype == jnp.bfloat16:
        return index
    rounded = memory.if_room(8 * table.size // index.shards.count, lambda: table.astype(jnp.bfloat16))
    return dataclasses.replace(index, vectors=index.vectors._replace(rounded=rounded))


def _program(*static: int) -> Callable[[Callable[..., Any]], Any]:
    return functools.partial(jax.jit, static_argnums=static, compiler_options=NO_TUNING)


@_program(0)
def _encode(graph: Any, state: Any, inputs: Any) -> jax.Array:
    with jax.default_matmul_precision("highest"):  # so that a card and a CPU agree
        return nnx.merge(graph, state)(inputs).astype(jnp.float32)


@_program()
def _judge(weights: Any, features: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        return mean_log_odds(jnp, weights, features)


_all_logits = _program()(LabelIndex.logits)
_project = _program()(lambda hidden, directions: jnp.dot(hidden, directions, precision="highest"))


@_program(4, 5, 6)
def _score(
    index: LabelIndex,
    hidden: jax.Array,
    wanted: Any,
    tables: Any,
    shortlister: Shortlister | None,
    k: int,
    total: bool,
) -> Scores:
    ids = logits = None
    if k:
        ids, logits = (
            index.top_k(hidden, k) if shortlister is None else index.top_k(hidden, k, shortlister, tables)
        )
        ids = jnp.where(ids == PAD, -1, ids)
    wanted = None if wanted is None else index.logits(hidden, jnp.where(wanted < 0, PAD, wanted))
    finite = jnp.isfinite(jnp.square(hidden).sum(axis=1))
    return Scores(finite, ids, logits, wanted, index.log_partition(hidden) if total else None)


@_program(1)
def _build_tables(index: LabelIndex, shortlister: Shortlister) -> Any:
    shards = index.shards
    build = shards.map(
        lambda own: shards.stack(shortlister.build(own, index.real_rows())), shards.split, shards.split
    )
    return build(index.vectors)
