"""What the scorer needs beyond the array API. `NumpyOps` and `JaxOps` each supply it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, Protocol, TypeAlias, TypeVar

from scipy.sparse import csr_matrix

from jslide.scoring.arrays import Array, LabelTable, Lists, Padded, Table

Value = TypeVar("Value")
# Each has a row for each example. A CSR matrix reaches the scorer as `Lists`.
HostInputs: TypeAlias = Mapping[str, Array | csr_matrix]
Inputs: TypeAlias = Mapping[str, Any]
Outputs: TypeAlias = dict[str, Array]

SUM_UNIT = 4096  # `best_sums` adds whole multiples of 1 over this, so that every device breaks ties alike


class Ops(Protocol):
    """Logits are float32, and -inf for the id -1."""

    @property
    def xp(self) -> ModuleType:
        """NumPy, or JAX's."""

    def place(self, stored: Value) -> Value:
        """A tree of components, where these ops can read it."""

    def map_batches(
        self, function: Callable[[Inputs], Outputs], inputs: HostInputs, columns: int = 0
    ) -> Outputs:
        """`function` for all rows, a batch at a time. `columns` is its result's width, if that is large."""

    def call(self, function: Callable[..., Outputs], *arguments: Any, **static: Any) -> Outputs:
        """`function(self, *arguments, **static)`, compiled if these ops compile."""

    def by_pieces(self, function: Callable[[Inputs], Outputs], inputs: Inputs) -> Outputs:
        """`function(inputs)`. A CPU takes as many rows at a time as fit its cache."""

    def where_listed(self, function: Callable[[Array], Array], columns: Array, is_listed: Array) -> Array:
        """`function(columns)`, from [m, n] to [n]. It may skip those that `is_listed` [n] does not mark."""

    def top_k(self, values: Array, k: int) -> tuple[Array, Array]:
        """The indices and values of each row's largest `k`, largest first."""

    def embed(self, table: Table, rows: Padded) -> Array:
        """[rows, width]: the weighted sums of the table's vectors."""

    def vectors(self, table: Table, ids: Array) -> Array:
        """[..., width]: those of `ids`, and any for -1."""

    def best_labels(self, queries: Array, labels: LabelTable, k: int) -> tuple[Array, Array]:
        """The ids and logits of each query's best `k` of all labels, best first."""

    def logits(self, queries: Array, labels: LabelTable, ids: Array | None = None) -> Array:
        """Those of `ids` [rows, n], or of all labels."""

    def products(self, vectors: Array, labels: LabelTable, ids: Array) -> Array:
        """[rows, m, n]: the logits of `ids` [rows, n] for `vectors` [rows, m, width], with no bias."""

    def list_logits(self, queries: Array, labels: LabelTable, members: Array, lists: Array) -> Array:
        """`logits` of `members[lists]`, as [rows, lists * members]."""

    def log_partition(self, queries: Array, labels: LabelTable) -> Array:
        """[rows]: the logsumexp of all logits."""

    def find(self, known: Array, ids: Array) -> Array:
        """For each of `ids` [rows, n], its index among its row's `known`, which are distinct; or -1."""

    def list_sums(self, rows: Padded, groups: Array | None, count: int, lists: Lists, labels: Array) -> Array:
        """[2, count, rows, C]: for each of `labels`, two sums over the lists of its row's ids that have it.

        The first is of its values to the 8th power, and the second of their products with the row's.
        `groups` [rows, n] says which of `count` sums each of the row's ids goes to.
        """

    def overlaps(
        self, ids: Array, weights: Sequence[Array], powers: Sequence[int], lists: Lists, labels: Array
    ) -> Array:
        """[weights, rows, C]: weight * value ** power, summed over the `ids` in each label's list."""

    def best_sums(self, rows: Padded, lists: Lists, k: int) -> Array:
        """[rows, k]: the ids with the largest positive sums, where a row weighs the lists of its ids."""
