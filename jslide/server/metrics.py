"""What the server counts, for Prometheus."""

from __future__ import annotations

import os

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024)


class Metrics:
    """With $PROMETHEUS_MULTIPROC_DIR, each worker reports the totals of all."""

    def __init__(self) -> None:
        own = self._registry = CollectorRegistry()
        self.requests = Counter("jslide_requests", "Answered requests.", ("route", "status"), registry=own)
        self.seconds = Histogram(
            "jslide_request_seconds", "A request's duration.", ("route",), buckets=_SECONDS, registry=own
        )
        self.batch_rows = Histogram("jslide_batch_rows", "The rows of a batch.", buckets=_ROWS, registry=own)
        self.swaps = Counter("jslide_model_swaps", "New models, counted by each worker.", registry=own)
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            self._registry = CollectorRegistry()
            MultiProcessCollector(self._registry)

    def text(self) -> bytes:
        return generate_latest(self._registry)
