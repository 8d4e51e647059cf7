"""The labels' parents as a graph. A label may have several parents, but is never its own ancestor."""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_matrix

from jslide.errors import DataError
from jslide.io.matrices import as_indicator, make_csr, merge_columns, offsets_of, row_sizes, with_width

MOST_LEVELS, MOST_ANCESTORS = 100, 1000  # of one label


def targets_first(links: Mapping[str, Sequence[str]], noun: str) -> list[str]:
    """All names in `links`, each after those that it links to. `noun` is what a link is called."""
    try:
        return list(graphlib.TopologicalSorter(links).static_order())
    except graphlib.CycleError as error:
        cycle = [repr(name) for name in reversed(error.args[1])]
        shown = " -> ".join(cycle if len(cycle) < 12 else [*cycle[:10], "...", cycle[-1]])
        raise DataError(f"the labels' {noun}s form a cycle: {shown}. Remove one of those links.") from None


def check_depth(name: str, level: int) -> None:
    if level > MOST_LEVELS:
        raise DataError(
            f"the label {name[:80]!r} is {level:,} levels deep, and the limit is {MOST_LEVELS}. Flatten the "
            "hierarchy."
        )


@dataclass(frozen=True, eq=False)
class Hierarchy:
    levels: np.ndarray  # [labels]: 1 for a root, and else one more than that of its deepest parent
    lineage: csr_matrix  # [labels, labels]: each one itself, and all its ancestors
    is_parent: np.ndarray  # [labels]

    @classmethod
    def of(cls, parents: Mapping[str, Sequence[str]], ids: Mapping[str, int]) -> Hierarchy:
        """Refuses a cycle, and a hierarchy that is past the limits."""
        levels, lineages, is_parent = [1] * len(ids), [[i] for i in range(len(ids))], np.zeros(len(ids), bool)
        for name in filter(parents.get, targets_first(parents, "parent")):
            label, above = ids[name], [ids[parent] for parent in parents[name]]
            levels[label] = 1 + max(levels[parent] for parent in above)
            lineages[label] = sorted({label}.union(*(lineages[parent] for parent in above)))
            check_depth(name, levels[label])
            if len(lineages[label]) > MOST_ANCESTORS + 1:
                raise DataError(f"the label {name!r} has over {MOST_ANCESTORS:,} ancestors. Give it fewer.")
        is_parent[[ids[parent] for above in parents.values() for parent in above]] = True
        offsets = offsets_of(np.array(list(map(len, lineages))))
        members = np.fromiter(itertools.chain.from_iterable(lineages), np.int32)
        return cls(np.array(levels), make_csr(None, members, offsets, len(ids)), is_parent)

    def with_ancestors(self, labels: csr_matrix) -> csr_matrix:
        """For 0/1 rows of labels. Those that the model lacks are left out."""
        return as_indicator(with_width(labels, len(self.levels)) @ self.lineage)

    def rolled_up(self, ids: np.ndarray, probabilities: np.ndarray, is_single: bool) -> csr_matrix:
        """[rows, labels], from `ids` [rows, n]: the probability of each label or any of its descendants.

        With one label a row that is their sum. With several it is their largest, which is a lower bound.
        """
        is_filled, labels = ids >= 0, len(self.levels)
        own = make_csr(probabilities[is_filled], ids[is_filled], offsets_of(is_filled.sum(axis=1)), labels)
        if is_single:
            return (own @ self.lineage).minimum(1)  # which rounding may pass
        above = self.lineage[own.indices]
        spread = make_csr(own.data.repeat(row_sizes(above)), above.indices, above.indptr[own.indptr], labels)
        return merge_columns(spread, np.arange(labels), labels)
