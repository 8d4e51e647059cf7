"""The back end that predicts in NumPy. It has no locks or threads of its own, so it is safe to fork."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from jslide.inference.host import buckets
from jslide.inference.host.buckets import LabelBuckets
from jslide.inference.host.encoder import HostEncoder
from jslide.inference.host.labels import LabelTable, slices
from jslide.inference.ranking import Scores
from jslide.saved.parts import Part, Saved

_BLOCK_ROWS = 256


class HostBackend:
    """What `DeviceBackend` does for a sparse network. `on_host` gives a part with its arrays on the host."""

    def __init__(self, saved: Saved, on_host: Callable[[Part], Part]) -> None:
        encoder, head = map(on_host, saved.parts[:2])
        self.encoder, self.table = HostEncoder(encoder.config, encoder.arrays), label_table_of(head)
        self.labels, index = len(self.table), saved.part(buckets.KIND)
        self.buckets = LabelBuckets.from_part(index, self.labels) if index else None

    def encode(self, inputs: csr_matrix, directions: np.ndarray | None = None) -> np.ndarray:
        """The hidden vectors, or their products with `directions` [width, n]."""
        with np.errstate(all="ignore"):
            return self.encoder(inputs) if directions is None else self.encoder(inputs) @ directions

    def logits(self, inputs: csr_matrix) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.table.logits(self.table.queries(self.encoder(inputs)))

    def score(
        self,
        inputs: csr_matrix,
        k: int = 0,
        wanted: np.ndarray | None = None,
        *,
        search: str = "exact",
        total: bool = False,
    ) -> Scores:
        """At most `k` best labels, the logits of the ids `wanted` [rows, n], and if `total` logsumexp."""
        with np.errstate(all="ignore"):  # the caller refuses a row that overflows, by its number
            hidden = self.encoder(inputs)
            queries, finite = self.table.queries(hidden), np.isfinite(np.vecdot(hidden, hidden))
            ids, logits, totals = scan(self.table, queries, k if search == "exact" else 0, total)
            if k and search == "tables":
                # Threads that come here together each build the same index, and one of them is kept.
                self.buckets = self.buckets or LabelBuckets.build(self.table)
                ids, logits = self.buckets.search(self.table, queries, k)
            at_wanted = None if wanted is None else self.table.logits_at(queries, wanted)
        return Scores(finite, ids, logits, at_wanted, totals)


def label_table_of(head: Part, ids: np.ndarray | None = None) -> LabelTable:
    """Of all its labels, or of `ids`."""
    table, bias = (head.arrays.get(name) for name in ("label_table", "label_bias"))
    if ids is not None:
        table, bias = head.arrays["label_table"][ids], None if bias is None else bias[ids]
    return LabelTable(table, bias, head.config["scale"])


def scan(table: LabelTable, queries: np.ndarray, k: int, total: bool) -> tuple[Any, ...]:
    """`table.scan`, in blocks of rows."""
    if not (k or total):
        return None, None, None
    if len(queries) <= _BLOCK_ROWS:
        return table.scan(queries, k, total)
    blocks = [table.scan(queries[some], k, total) for some in slices(len(queries), _BLOCK_ROWS)]
    return tuple(None if parts[0] is None else np.concatenate(parts) for parts in zip(*blocks, strict=True))
