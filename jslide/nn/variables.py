"""The kinds of Flax variable that the modules hold, and where they lie."""

from __future__ import annotations

from typing import Any

import jax
from flax import nnx
from jax.sharding import PartitionSpec

from jslide.ops.shards import WHOLE, Shards


class TrainingState(nnx.Variable):
    """What only training needs, such as an optimizer's moments."""


class SamplerState(TrainingState):
    """What `SampledHead.rebuild` makes."""


def split_over(shards: Shards) -> dict[str, Any]:
    """The metadata of a variable whose arrays are split by their first axis."""
    return {} if shards.mesh is None else {"split_over": shards.axis}


def partition_specs(tree: Any) -> Any:
    """How the arrays of heads and tables are split, for the specs of `jax.shard_map`.

    Args:
        tree: A module, its state, or any pytree of those. Each array in it becomes a `PartitionSpec`, which
            is empty unless the array is split by label or row.
    """

    def specs(node: Any) -> Any:
        axis = node.get_metadata().get("split_over") if isinstance(node, nnx.Variable) else None
        return jax.tree.map(lambda array: PartitionSpec(axis) if axis and array.ndim else WHOLE, node)

    return jax.tree.map(specs, tree, is_leaf=lambda node: isinstance(node, nnx.Variable))
