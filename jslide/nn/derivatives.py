"""Gradients that are known ahead of JAX's backward pass, and errors in place of those that are not."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import take_current_trace

from jslide.errors import ConfigError


@jax.custom_jvp
def with_gradient(value: jax.Array, inputs: Any, gradients: Any) -> jax.Array:
    """`value`, as a function of `inputs` too, whose gradients are already known."""
    return value


@with_gradient.defjvp
def _derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    why = "the head's loss has no second derivative. jslide.linear_cross_entropy has one."
    value, _, gradients = without_derivative(why, primals)
    terms = jax.tree.map(lambda gradient, change: jnp.sum(gradient * change), gradients, tangents[1])
    return value, sum(jax.tree.leaves(terms), tangents[0])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def without_derivative(why: str, tree: Any) -> Any:
    """`tree`. Differentiating it raises, where `stop_gradient` would give zeros."""
    return tree


@without_derivative.defjvp
def _refuse(why: str, primals: Any, tangents: Any) -> NoReturn:
    raise ConfigError(why)


def is_differentiating() -> bool:
    """Whether the caller runs within `jax.grad` or the like. Compiled code cannot tell."""
    with take_current_trace() as trace:
        while trace is not None and type(trace).__name__ not in ("JVPTrace", "LinearizeTrace"):
            trace = getattr(trace, "parent_trace", None)
    return trace is not None
