"""A limit on the labels that may be predicted. It changes no label's score."""

from __future__ import annotations

from typing import Any

import numpy as np

from jslide.inference.host.backend import label_table_of, scan
from jslide.saved.parts import Part


class Only:
    """`ids` are sorted and distinct, and `head` is on the host."""

    def __init__(self, ids: np.ndarray, head: Part) -> None:
        self.ids, self._table = ids, label_table_of(head, ids)

    def holds(self, ids: np.ndarray) -> np.ndarray:
        return self.ids.take(self.ids.searchsorted(ids), mode="clip") == ids

    def best(self, inputs: Any, backend: Any, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids and logits of the network's best `k` of these labels."""
        places, logits, _ = scan(self._table, self._table.queries(backend.encode(inputs)), k, total=False)
        return self.ids[places], logits
