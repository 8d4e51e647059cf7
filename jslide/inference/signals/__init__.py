"""The ranker's evidence beside the network. A new source of it is a file here, and a line in `SIGNALS`."""

from __future__ import annotations

from collections.abc import Callable

from jslide.inference.signals.counts import LabelCounts
from jslide.inference.signals.label_text import TextMatches
from jslide.inference.signals.neighbours import NeighbourVotes
from jslide.inference.signals.pretrained import TextCosines, TextNeighbours
from jslide.inference.signals.protocol import Signal
from jslide.saved.parts import Saved

# Each makes its signal from a model, or gives None if the model lacks its parts. A saved ranker knows its
# signals by these names, so a signal that changes its numbers needs a new one.
SIGNALS: dict[str, Callable[[Saved], Signal | None]] = {
    "label_counts": LabelCounts,
    "neighbours": NeighbourVotes.of,
    "label_text": TextMatches.of,
    "encoder": TextCosines.of,
    "encoder_neighbours": TextNeighbours.of,
}
NEED_NEIGHBOURS = ("neighbours", "encoder_neighbours")  # a model can be loaded without these


def signals_of(saved: Saved) -> dict[str, Signal]:
    return {name: signal for name, make in SIGNALS.items() if (signal := make(saved))}
