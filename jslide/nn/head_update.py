"""The head's gradient, on its way from the loss to the optimizer."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jslide.errors import DataError
from jslide.nn.arithmetic import Gradient, global_norm, is_finite
from jslide.nn.row_grad import RowGrad, by_row
from jslide.nn.sealed import seal, unseal


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeadUpdate(Gradient):
    """What `SampledHead.loss` leaves for `SampledHead.update`. A `RowGrad` of a tied table adds to it.

    Attributes:
        table: The gradient. It is a dense array if each row has an active set of its own.
        bias: The same for the bias.
        notes: Sealed, since they are no gradients: some hidden vectors, to centre the hash tables on; the
            summed weights of the examples; and the negatives that were drawn but found no room.
    """

    table: Any
    bias: Any
    notes: tuple[jax.Array, jax.Array, jax.Array]

    @classmethod
    def of(cls, table: Any, bias: Any, queries: jax.Array, rows: jax.Array, trimmed: jax.Array) -> HeadUpdate:
        return cls(table, bias, (seal(queries), seal(rows), seal(trimmed)))

    @property
    def queries(self) -> jax.Array:
        return unseal(self.notes[0], jnp.float32)

    @property
    def rows(self) -> jax.Array:
        return unseal(self.notes[1], jnp.float32)

    @property
    def trimmed(self) -> jax.Array:
        return unseal(self.notes[2], jnp.int32)

    def __add__(self, other: Any) -> HeadUpdate:
        if isinstance(other, RowGrad):
            return self._replace(table=_plus(self.table, other))
        if not isinstance(other, HeadUpdate):
            return NotImplemented
        first, last = self.sum(), other.sum()
        parts = _plus(first.table, last.table), _plus(first.bias, last.bias)
        return HeadUpdate.of(*parts, last.queries, first.rows + last.rows, first.trimmed + last.trimmed)

    def __mul__(self, factor: Any) -> HeadUpdate:
        table, bias = (None if part is None else part * factor for part in (self.table, self.bias))
        return self._replace(table=table, bias=bias)

    def sum(self) -> HeadUpdate:
        if not (stacked := tuple(range(self.notes[1].ndim))):
            return self
        table, bias = (
            part.sum() if isinstance(part, RowGrad) else None if part is None else part.sum(stacked)
            for part in (self.table, self.bias)
        )
        return HeadUpdate.of(
            table, bias, self.queries[(-1,) * len(stacked)], self.rows.sum(), self.trimmed.sum()
        )

    def squared_norm(self) -> jax.Array:
        total = self.sum()
        return jnp.square(global_norm((total.table, total.bias)))

    def is_finite(self) -> jax.Array:
        return is_finite((self.table, self.bias))

    def _replace(self, **changes: Any) -> HeadUpdate:
        return dataclasses.replace(self, **changes)


def _plus(first: Any, second: Any) -> Any:
    if (first is None) != (second is None):
        raise DataError("these gradients are not of the same head, and so do not add up.")
    if origin := getattr(first, "origin", None) or getattr(second, "origin", None):
        first, second = (x if isinstance(x, RowGrad) else by_row(x, origin, True) for x in (first, second))
    return None if first is None else first + second
