"""The scorer's ops in JAX. Its programs hold no weights, so models of one shape share them."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jslide.errors import ConfigError
from jslide.nn.label_index import LabelIndex
from jslide.ops.backend import NO_TUNING, current_backend, runnable, use_backend
from jslide.ops.embedding import embed
from jslide.ops.label_vectors import LabelVectors
from jslide.ops.shards import WHOLE, Shards
from jslide.ops.sparse import PAD, SparseRows
from jslide.scoring.arrays import Array, LabelTable, Lists, Padded, Table
from jslide.scoring.batching import map_batches
from jslide.scoring.component import HostComponent
from jslide.scoring.hardware import note_jax_started
from jslide.scoring.ops import SUM_UNIT, HostInputs, Inputs, Outputs, Value
from jslide.storage.trees import Stored, fields_of, map_arrays, to_tree

_TERMS_AT_ONCE = 32  # of each label's list
# Programs with collectives deadlock if two threads start them in different orders on different devices.
_mesh_lock = threading.RLock()


@dataclass(frozen=True)
class JaxOps:
    shards: Shards
    backend: str

    xp = jnp

    @classmethod
    def on(cls, devices: int, backend: str) -> JaxOps:
        """On that many of this process's devices."""
        note_jax_started()
        if devices > len(local := jax.local_devices()):
            raise ConfigError(f"devices is {devices}, but JAX finds {len(local)}. Ask for fewer.")
        shards = Shards.along(Mesh(np.array(local[:devices]), "rows") if devices > 1 else None)
        return cls(shards, current_backend() if backend == "auto" else runnable(backend))

    def place(self, stored: Value) -> Value:
        sizes: list[int] = []
        map_arrays(lambda _, array: sizes.append(array.size * max(array.itemsize, 2)), to_tree(stored))
        stats = jax.local_devices()[0].memory_stats() or {}
        free = stats["bytes_limit"] - stats["bytes_in_use"] if stats.get("bytes_limit") else np.inf
        if (needed := sum(sizes) // self.shards.count) > free:
            raise ConfigError(
                f"the model needs {needed / 1e9:.1f} GB on each device, which has {free / 1e9:.1f} GB free. "
                "Spread it over more devices, or set JAX_PLATFORMS=cpu to use it from the disk."
            )
        return self._placed(stored)

    def _placed(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self.shards.put(value)
        if isinstance(value, dict):
            return {key: self._placed(each) for key, each in value.items()}
        if not isinstance(value, Stored):
            return tuple(map(self._placed, value)) if isinstance(value, tuple) else value
        _register(kind := cast(Any, type(value)))
        fields = fields_of(value)
        fields |= dict.fromkeys(fields if isinstance(value, HostComponent) else value.host_only)
        if isinstance(value, Lists):  # lengths that are rounded up let models of like sizes share programs
            fields |= {name: _rounded_up(fields[name]) for name in ("offsets", "ids", "values")}
        split = {Table: ("codes",), LabelTable: ("factors", "bias")}.get(type(value), ())
        for name in (name for name in split if fields[name] is not None):
            fields[name] = _readable(self.shards.put(fields[name], self.shards.split))
        return kind(**{name: self._placed(each) for name, each in fields.items()})

    def map_batches(
        self, function: Callable[[Inputs], Outputs], inputs: HostInputs, columns: int = 0
    ) -> Outputs:
        _register(Lists)
        with self.running():
            return map_batches(function, inputs, self.shards, columns)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.nullcontext() if self.shards.mesh is None else _mesh_lock, use_backend(self.backend):
            yield

    def call(self, function: Callable[..., Outputs], *arguments: Any, **static: Any) -> Outputs:
        return _compiled(self, function, tuple(static.items()), *arguments)

    def by_pieces(self, function: Callable[[Inputs], Outputs], inputs: Inputs) -> Outputs:
        return function(inputs)

    def where_listed(self, function: Callable[[Array], Array], columns: Array, is_listed: Array) -> Array:
        return function(columns)

    def top_k(self, values: Any, k: int) -> Any:
        best, indices = jax.lax.top_k(values, min(k, values.shape[1]))
        return indices, best

    def embed(self, table: Table, rows: Padded) -> Any:
        slots = rows.ids if table.slots is None else jnp.where(rows.ids < 0, -1, table.slots.take(rows.ids))
        weights = rows.values if table.scales is None else rows.values * table.scales.take(slots)
        shards = self.shards

        def sums(codes: jax.Array, rows: SparseRows) -> jax.Array:
            return shards.sum(embed(codes, rows._replace(ids=shards.local_ids(rows.ids, len(codes)))))

        flat = SparseRows.from_padded(jnp.asarray(slots), jnp.asarray(weights))
        return shards.map(sums, (shards.split, WHOLE), WHOLE)(table.codes, flat)

    def vectors(self, table: Table, ids: Array) -> Any:
        alone = ids.reshape(-1, 1)
        return self.embed(table, Padded(alone, (alone >= 0).astype(np.float32))).reshape(*ids.shape, -1)

    def best_labels(self, queries: Array, labels: LabelTable, k: int, *search: Any) -> Any:
        ids, logits = self.index(labels).top_k(queries, k, *search)
        return jnp.where(ids == PAD, -1, ids), logits

    def logits(self, queries: Any, labels: LabelTable, ids: Array | None = None) -> Any:
        return self.index(labels).logits(queries, None if ids is None else jnp.where(ids < 0, PAD, ids))

    def products(self, vectors: Array, labels: LabelTable, ids: Array) -> Any:
        rows, count, width = vectors.shape
        logits = self.logits(
            vectors.reshape(-1, width), replace(labels, bias=None), ids.repeat(count, axis=0)
        )
        return logits.reshape(rows, count, -1)

    def list_logits(self, queries: Array, labels: LabelTable, members: Array, lists: Array) -> Any:
        return self.logits(queries, labels, members[lists].reshape(len(lists), -1))

    def log_partition(self, queries: Any, labels: LabelTable) -> Any:
        return self.index(labels).log_partition(queries)

    def index(self, labels: Any) -> LabelIndex:
        vectors = LabelVectors(labels.vectors.codes, labels.factors, labels.bias)
        return LabelIndex(vectors, len(labels), self.shards, is_cosine=False)  # the queries are ready

    def find(self, known: Array, ids: Array) -> Any:
        is_match = (ids[:, :, None] == known[:, None, :]) & (ids[:, :, None] >= 0)
        return jnp.where(is_match, jnp.arange(known.shape[1], dtype=jnp.int32), -1).max(axis=2)

    def list_sums(self, rows: Padded, groups: Array | None, count: int, lists: Lists, labels: Array) -> Any:
        ids, values = lists.read(jnp, rows.ids)
        slots = self.find(labels, ids.reshape(len(ids), -1)).reshape(ids.shape)
        group = 0 if groups is None else groups[..., None]
        cells = group, jnp.arange(len(ids))[:, None, None], jnp.where(slots < 0, PAD, slots)
        zeros = jnp.zeros((count, *labels.shape), jnp.float32)
        terms = (values**8, values * rows.values[..., None])
        return jnp.stack([zeros.at[cells].add(each, mode="drop") for each in terms])

    def overlaps(
        self, ids: Array, weights: Sequence[Array], powers: Sequence[int], lists: Lists, labels: Array
    ) -> Any:
        def add(sums: jax.Array, first: Any) -> tuple[jax.Array, None]:
            terms, values = lists.read(jnp, labels, first, _TERMS_AT_ONCE)
            slots = self.find(ids, terms.reshape(len(ids), -1))
            found = (jnp.where(slots < 0, 0, jnp.take_along_axis(each, slots, axis=1)) for each in weights)
            products = (w.reshape(terms.shape) * values**p for w, p in zip(found, powers, strict=True))
            return sums + jnp.stack([each.sum(axis=2) for each in products]), None

        zeros, firsts = jnp.zeros((len(weights), *labels.shape)), np.arange(0, lists.capacity, _TERMS_AT_ONCE)
        return jax.lax.scan(add, zeros, firsts.astype(np.int32))[0] if len(firsts) > 1 else add(zeros, 0)[0]

    def best_sums(self, rows: Padded, lists: Lists, k: int) -> Any:
        ids: Any
        ids, values = lists.read(jnp, rows.ids)
        products = jnp.clip(values * (rows.values * SUM_UNIT)[..., None], 0, SUM_UNIT).astype(jnp.int32)
        flat = [
            jnp.pad(x.reshape(len(ids), -1), ((0, 0), (0, max(k - x[0].size, 0)))) for x in (ids, products)
        ]
        ids, products = jax.lax.sort(flat, num_keys=1, is_stable=False)
        is_last = jnp.pad(ids[:, 1:] != ids[:, :-1], ((0, 0), (0, 1)), constant_values=True)
        totals = jnp.cumsum(products, axis=1)
        before = jnp.pad(jax.lax.cummax(jnp.where(is_last, totals, 0), axis=1)[:, :-1], ((0, 0), (1, 0)))
        indices, sums = self.top_k(jnp.where(is_last, totals - before, 0).astype(jnp.float32), k)
        return jnp.where(sums > 0, jnp.take_along_axis(ids, indices, axis=1), -1)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), compiler_options=NO_TUNING)
def _compiled(ops: JaxOps, function: Callable[..., Outputs], static: Any, *arguments: Any) -> Outputs:
    with (
        jax.default_matmul_precision("highest"),  # so that a GPU and a CPU agree
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        return function(ops, *arguments, **dict(static))


def _rounded_up(array: Array | None) -> Array | None:
    if array is None or not len(array):
        return array
    return np.pad(array, (0, (1 << len(array).bit_length()) - len(array)), "edge")


def _readable(array: jax.Array) -> jax.Array:
    """The kernels read bfloat16, which holds every int8."""
    return array.astype(jnp.bfloat16) if array.dtype == jnp.int8 else array


@functools.cache
def _register(kind: Any) -> None:
    """As a pytree whose numbers and text are static."""

    def is_static(value: Any) -> bool:
        return isinstance(value, str | int | float) or (
            isinstance(value, tuple) and all(map(is_static, value))
        )

    def flatten(value: Stored) -> tuple[list[Any], tuple[Any, ...]]:
        fields = fields_of(value)
        static = {name: each for name, each in fields.items() if is_static(each)}
        names = tuple(name for name in fields if name not in static)
        return [fields[name] for name in names], (names, tuple(static.items()))

    def unflatten(facts: tuple[Any, ...], arrays: Any) -> Stored:
        return kind(**dict(facts[1]), **dict(zip(facts[0], arrays, strict=True)))

    with _mesh_lock, contextlib.suppress(ValueError):  # another thread was first
        jax.tree_util.register_pytree_node(kind, flatten, unflatten)
