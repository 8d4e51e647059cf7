"""Hard negatives: the labels nearest to each row that are not its own."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jslide.errors import ConfigError, DataError
from jslide.lsh.cross_polytope import CrossPolytope
from jslide.lsh.family import HashFamily
from jslide.lsh.tables import Tables, build_tables, query_codes
from jslide.ops import noise
from jslide.ops.backend import matmul_dtype
from jslide.ops.byte_dots import byte_dots, to_words
from jslide.ops.chunks import in_chunks
from jslide.ops.label_vectors import LabelVectors, directions
from jslide.ops.sparse import PAD
from jslide.ops.top_k import best_distinct, best_labels

_BUCKET_CAPACITY = 32
_PROBE_DEPTH = 6  # 14 buckets of each table: more probes need fewer tables, and so less hashing
_CENTRE_ROWS = 4096
_CROSSING = 50_000  # labels. With fewer, the tables save too little to be worth their misses


def mine_negatives(
    hidden: Any,
    label_vectors: Any,
    targets: Any,
    k: int = 16,
    *,
    method: str = "auto",
    key: jax.Array | None = None,
    family: HashFamily | None = None,
) -> jax.Array:
    """Finds the labels that have the highest cosine with each row, and are not true of it.

    It is jitted. Call it now and then, such as once an epoch, and pass some of a batch's to the head's `loss`
    as `negatives`. The nearest are the likeliest to be true but unlabelled, so draw from all `k`.

    Args:
        hidden: [rows, width].
        label_vectors: [labels, width].
        targets: The ids to leave out: [rows], or [rows, n] with -1 in empty slots.
        k: Negatives a row.
        method: "exact" scores every label. "tables" hashes the labels, and scores those in a row's buckets,
            rounded to 8 bits. "auto" takes "tables" from 50,000 labels, where they are clearly the faster.
        key: For the hash functions. Another key finds other labels.
        family: Replaces the default, cross-polytope hashing. A bucket holds 32 labels.

    Returns:
        [rows, k] int32, nearest first, with -1 where too few were found.

    Example:
        >>> mined = jslide.mine_negatives(hidden, head.table.weights[...], targets)
        >>> loss, update = head.loss(hidden, targets, negatives=mined[:, :2])
    """
    if method not in ("auto", "tables", "exact") or k < 1:
        raise ConfigError(f"method must be auto, tables or exact, and k at least 1; got {method!r} and {k}.")
    shapes = [np.shape(x) for x in (hidden, label_vectors, targets)]
    if len(shapes[0]) != 2 or shapes[0][1:] != shapes[1][1:] or shapes[0][:1] != shapes[2][:1]:
        raise DataError(f"the shapes must be [rows, width], [labels, width] and [rows, ...]; got {shapes}.")
    labels = len(label_vectors)
    if method == "auto":
        method = "tables" if labels >= _CROSSING else "exact"
    family = (family or default_family(labels)) if method == "tables" else None
    targets = jnp.asarray(targets, jnp.int32).reshape(len(hidden), math.prod(shapes[2][1:]))
    return _mine(hidden, label_vectors, targets, jax.random.key(0) if key is None else key, k, family)


def rows_at_once() -> int:
    return 256 if jax.default_backend() == "cpu" else 4096


def default_family(labels: int) -> CrossPolytope:
    """Buckets are half full. More of them part more near vectors, so the tables grow to keep the recall."""
    tables = max(round(labels**0.46 / 50), 2)
    return CrossPolytope(tables, math.ceil(math.sqrt(2 * labels / _BUCKET_CAPACITY) / 2))


def hash_labels(family: HashFamily, key: jax.Array, table: jax.Array, hidden: jax.Array) -> Tables:
    functions = family.draw(noise.fold_in(key, 0), table.shape[1])
    sample = hidden[:: len(hidden) // _CENTRE_ROWS + 1]
    order = noise.fold_in(key, 1)
    return build_tables(family, functions, order, table, _BUCKET_CAPACITY, centred=True, queries=sample)


def bucket_union(family: HashFamily, tables: Tables, hidden: jax.Array) -> jax.Array:
    """[rows, n]: the labels in the buckets that each row reads, with repeats and `PAD`."""
    if isinstance(family, CrossPolytope):
        codes = family.probes(tables.functions, hidden, tables.query_centre, _PROBE_DEPTH)
    else:
        codes = query_codes(family, tables, hidden)[..., None]
    return tables.slots[jnp.arange(family.tables)[None, :, None], codes].reshape(len(hidden), -1)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _mine(
    hidden: jax.Array,
    vectors: jax.Array,
    targets: jax.Array,
    key: jax.Array,
    k: int,
    family: HashFamily | None,
) -> jax.Array:
    # Without the barrier, the compiler would also hold every label in float32.
    table = jax.lax.optimization_barrier(directions(vectors).astype(matmul_dtype()))
    tables = family and hash_labels(family, key, table, hidden)
    words = to_words(table)

    def search(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        queries, true = directions(chunk[0]), chunk[1]
        if family and tables:
            ids = bucket_union(family, tables, queries)
            scores = byte_dots(queries, words, ids)
        else:
            ids, scores = best_labels(queries, LabelVectors(table), k + true.shape[1], len(table))
        is_out = (ids == PAD) | (ids[:, :, None] == true[:, None, :]).any(axis=2)
        best, _ = best_distinct(ids, jnp.where(is_out, -jnp.inf, scores), k)
        return jnp.where(best == PAD, -1, best)

    if not len(hidden):
        return jnp.zeros((0, k), jnp.int32)
    return in_chunks(search, (hidden, targets), rows_at_once())
