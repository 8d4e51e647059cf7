"""A model as a list of parts, each of which saves and loads itself."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jslide.data.schema import Schema


@dataclass(frozen=True)
class Part:
    kind: str  # says which code reads it
    config: dict[str, Any]  # anything that JSON holds
    arrays: dict[str, Any]  # on the host, or on devices
    # The real rows of each array that is split over devices, and so may end in padding.
    rows: dict[str, int] = field(default_factory=dict)

    def shape(self, name: str) -> tuple[int, ...]:
        """Without any padding."""
        shape = self.arrays[name].shape
        return (self.rows.get(name, shape[0]), *shape[1:])


class Saved(NamedTuple):
    """All that a model is. The first two parts are its encoder and its head."""

    parts: list[Part]
    schema: Schema
    settings: dict[str, Any]  # of the run that trained it

    def part(self, kind: str) -> Part | None:
        return next((part for part in self.parts if part.kind == kind), None)

    def needed(self, kind: str) -> Part:
        if (part := self.part(kind)) is None:
            raise ValueError(f"it has no {kind}")
        return part

    @property
    def label_counts(self) -> np.ndarray:
        return self.needed("label_counts").arrays["label_counts"]

    @property
    def training_rows(self) -> int:
        return int(self.needed("label_counts").config["training_rows"])


def counts_part(label_counts: np.ndarray, training_rows: int, most_labels: int = 0) -> Part:
    """How many of the training rows had each label; and, if it is known, the most labels that one had."""
    arrays = {"label_counts": np.asarray(label_counts, np.int64)}
    return Part(
        "label_counts", {"training_rows": int(training_rows), "most_labels": int(most_labels)}, arrays
    )


def scaling_part(value_power: float, normalize: bool) -> Part:
    """The arguments of `network_inputs`, which the host applies to rows before the encoder gets them."""
    return Part("input_scaling", {"power": value_power, "normalize": normalize}, {})
