"""A model as storage sees it: trees of dicts and lists, whose leaves are arrays and what JSON holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from jslide.data.schema import Schema

FORMAT = 3
TYPE = "$type"  # the key under which a dict names the `Stored` class that it stands for

Tree: TypeAlias = Any


class Saved(NamedTuple):
    """All that a model is. A pickle of a model holds one."""

    model: dict[str, Tree]  # the fields of `Model`, but for the next two
    schema: Schema
    settings: dict[str, Any]  # of the run that trained it
    format: int = FORMAT


class Stored:
    """A dataclass of arrays that is saved field by field. Its name and its fields' are part of the format."""

    types: ClassVar[dict[str, type[Stored]]] = {}
    host_only: ClassVar[tuple[str, ...]] = ()  # the fields that are not copied to a GPU
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        Stored.types[cls.__name__] = cls

    def check(self) -> None:
        """Raises `ValueError` if the arrays do not fit each other."""


def fields_of(value: Stored) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def to_tree(value: Any) -> Tree:
    if isinstance(value, Stored):
        return {TYPE: type(value).__name__, **to_tree(fields_of(value))}
    if isinstance(value, dict):
        return {key: to_tree(each) for key, each in value.items()}
    return list(map(to_tree, value)) if isinstance(value, list | tuple) else value


def from_tree(tree: Tree) -> Any:
    """Lists become tuples."""
    if not isinstance(tree, dict):
        return tuple(map(from_tree, tree)) if isinstance(tree, list) else tree
    fields = {key: from_tree(each) for key, each in tree.items() if key != TYPE}
    if TYPE not in tree:
        return fields
    value = Stored.types[tree[TYPE]](**fields)
    value.check()
    return value


def node(type_name: str, **fields: Tree) -> dict[str, Tree]:
    """For code below the classes themselves."""
    return {TYPE: type_name, **fields}


def map_arrays(function: Callable[[str, np.ndarray], Any], tree: Tree, path: str = "") -> Tree:
    """`function` gets each array with its path, such as "components_cues_pairs"."""
    if isinstance(tree, dict):
        return {key: map_arrays(function, each, f"{path}_{key}") for key, each in tree.items()}
    if isinstance(tree, list):
        return [map_arrays(function, each, f"{path}_{position}") for position, each in enumerate(tree)]
    return function(path[1:], tree) if isinstance(tree, np.ndarray) else tree
