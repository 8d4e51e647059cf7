"""What sparse gradients have in place of `jax.tree.map`: sums, multiples and norms."""

from __future__ import annotations

import abc
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp

from jslide.nn.sealed import move


class Gradient(abc.ABC):
    """A pytree that holds ids beside its numbers. It takes `+`, `sum`, and `*` and `/` by a number."""

    __array_ufunc__ = None  # so that a NumPy number times it comes here

    @abc.abstractmethod
    def __add__(self, other: Any) -> Self: ...

    @abc.abstractmethod
    def __mul__(self, factor: Any) -> Self: ...

    @abc.abstractmethod
    def sum(self) -> Self:
        """Adds up the gradients that `scan` or `vmap` stacked."""

    @abc.abstractmethod
    def squared_norm(self) -> jax.Array:
        """That of the same gradient as a dense array."""

    @abc.abstractmethod
    def is_finite(self) -> jax.Array:
        """False if any number is inf or NaN, in which case an update skips it."""

    def __radd__(self, other: Any) -> Self:
        return self if isinstance(other, int) and other == 0 else self + other  # `sum` starts from 0

    def __rmul__(self, factor: Any) -> Self:
        return self * factor

    def __truediv__(self, divisor: Any) -> Self:
        return self * (1 / divisor)

    def psum(self, axis_name: Any) -> Self:
        """The sum over the devices of a mapped axis, as `jax.lax.psum` gives of an array."""
        gather = functools.partial(jax.lax.all_gather, axis_name=axis_name, to="invarying")
        return jax.tree.map(functools.partial(move, gather), self).sum()

    def pmean(self, axis_name: Any) -> Self:
        """The mean over the devices of a mapped axis."""
        return self.psum(axis_name) / jax.lax.axis_size(axis_name)


def global_norm(gradients: Any) -> jax.Array:
    """The length of all the gradients together, as if each were dense.

    Args:
        gradients: Any pytree of arrays, `RowGrad`s and a head's updates. First add those of the same table.
    """
    squares = (
        leaf.squared_norm() if _is_gradient(leaf) else jnp.square(jnp.asarray(leaf, jnp.float32)).sum()
        for leaf in jax.tree.leaves(gradients, _is_gradient)
    )
    return jnp.sqrt(sum(squares, jnp.float32(0)))


def clip_by_global_norm(gradients: Any, max_norm: Any) -> Any:
    """Scales all the gradients down alike, if their `global_norm` is too large.

    Args:
        gradients: As for `global_norm`.
        max_norm: The most that it may be.

    Example:
        >>> gradients = jax.grad(head.loss, has_aux=True)(hidden, targets)
        >>> hidden_grad, update = jslide.clip_by_global_norm(gradients, 1.0)
    """
    factor = max_norm / jnp.maximum(global_norm(gradients), max_norm)
    return jax.tree.map(
        lambda leaf: leaf * (factor if _is_gradient(leaf) else factor.astype(leaf.dtype)),
        gradients,
        is_leaf=_is_gradient,
    )


def is_finite(gradients: Any) -> jax.Array:
    """Of any pytree that `global_norm` takes."""
    each = (
        leaf.is_finite() if _is_gradient(leaf) else jnp.isfinite(leaf).all()
        for leaf in jax.tree.leaves(gradients, _is_gradient)
    )
    return functools.reduce(jnp.logical_and, each, jnp.bool_(True))


def _is_gradient(node: Any) -> bool:
    return isinstance(node, Gradient)
