"""Where a model's scorer runs: in NumPy, or on JAX's devices."""

from __future__ import annotations

import importlib
import os
import threading
from collections.abc import Mapping
from typing import Any

from jslide.components.reranker.reranker import Reranker
from jslide.scoring.component import Encoder
from jslide.scoring.hardware import has_accelerator, note_jax_started
from jslide.scoring.index import Index
from jslide.scoring.numpy_ops import NumpyOps
from jslide.scoring.ops import Ops
from jslide.scoring.scorer import Components, Scorer, Search

_placing = threading.Lock()


def scores_in_jax(devices: int, backend: str) -> bool:
    """Naming one of JAX's back ends asks for it."""
    return (
        devices > 1
        or backend != "auto"
        or os.environ.get("JSLIDE_BACKEND", "") not in ("", "auto")
        or has_accelerator()
    )


def make_ops(devices: int, backend: str, in_jax: bool) -> Ops:
    if not in_jax:
        return NumpyOps()
    note_jax_started()
    return importlib.import_module("jslide.scoring.jax_ops").JaxOps.on(devices, backend)


class Runtime:
    """Makes a scorer, and any index, at their first use."""

    def __init__(
        self,
        components: Components,
        reranker: Reranker | None,
        settings: Mapping[str, Any],
        devices: int,
        backend: str,
    ) -> None:
        self._parts, self._settings, self._where = (components, reranker), settings, (devices, backend)
        encoder = next(iter(components.values()))
        assert isinstance(encoder, Encoder)
        self._encoder, self.index = encoder, encoder.index
        self._scorers: dict[bool, Scorer] = {}
        self._searches: dict[str, tuple[bool, Scorer, Search | None]] = {}

    def in_jax(self, search: str) -> bool:
        return self._hashes(search) or scores_in_jax(*self._where)

    def get(self, search: str) -> tuple[Scorer, Search | None]:
        """NumPy's way takes no lock, which a fork could leave held. Two threads at worst both do the work."""
        if search not in self._searches:
            if self.in_jax(search):
                note_jax_started()
                with _placing:
                    self._searches[search] = self._searches.get(search) or self._start(search, True)
            else:
                self._searches[search] = self._start(search, False)
        in_jax, scorer, index = self._searches[search]
        if in_jax:
            note_jax_started()
        return scorer, index

    def _hashes(self, search: str) -> bool:
        return search == "tables" and self._settings.get("sampler") == "per_row"

    def _start(self, search: str, in_jax: bool) -> tuple[bool, Scorer, Search | None]:
        if in_jax not in self._scorers:
            self._scorers[in_jax] = Scorer(make_ops(*self._where, in_jax), *self._parts)
        scorer = self._scorers[in_jax]
        if self._hashes(search):
            own_hash = importlib.import_module("jslide.model.own_hash").OwnHash
            return in_jax, scorer, own_hash.build(scorer.ops, scorer.encoder.labels, self._settings)
        if search == "tables" or (search == "auto" and self._encoder.prefers_index and not in_jax):
            self.index = self.index or Index.fit(self._encoder.labels)
            return in_jax, scorer, scorer.ops.place(self.index.widened())
        return in_jax, scorer, None
