"""Hash tables of labels, with buckets of a fixed capacity."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jslide.lsh.family import HashFamily
from jslide.ops.buckets import fill_buckets
from jslide.ops.label_vectors import directions

_CENTRE_ROWS = 4096  # enough to place the mean, without another pass over the table


class Tables(NamedTuple):
    functions: Any  # the family's
    query_centre: jax.Array | None  # [width]
    slots: jax.Array  # [tables, buckets, capacity] int32: a bucket's labels, then `PAD`
    fill: jax.Array  # [tables, buckets] int32: the labels stored in a bucket
    bucket_of: jax.Array  # [labels, tables] int32: `PAD` where a label was evicted


def build_tables(
    family: HashFamily,
    functions: Any,
    key: jax.Array,
    table: jax.Array,
    capacity: int,
    *,
    centred: bool,
    queries: jax.Array | None = None,
) -> Tables:
    """Hash every row of `table`. `key` picks which labels a full bucket keeps.

    If `centred`, labels and queries are each hashed by their direction less their own mean direction, which
    fills the buckets evenly. The queries' mean is that of `queries`, or zero without them.
    """
    label_centre = query_centre = None
    if centred:
        label_centre = _mean_direction(table[:: max(1, table.shape[0] // _CENTRE_ROWS)])
        query_centre = jnp.zeros_like(label_centre) if queries is None else _mean_direction(queries)
    codes = family.codes(functions, table, label_centre)
    return Tables(functions, query_centre, *fill_buckets(key, codes, family.buckets, capacity))


def query_codes(family: HashFamily, tables: Tables, hidden: jax.Array) -> jax.Array:
    """[rows, tables]: the bucket that each row reads in each table."""
    return family.codes(tables.functions, hidden, tables.query_centre)


def _mean_direction(vectors: jax.Array) -> jax.Array:
    """Zero vectors stand for padding, and do not count."""
    units = directions(vectors.reshape(-1, vectors.shape[-1]))
    return units.sum(axis=0) / jnp.maximum(jnp.square(units).sum(), 1)
