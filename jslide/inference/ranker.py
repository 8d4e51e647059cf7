"""Scores a shortlist with small networks fitted on held-out rows. A score is calibrated log-odds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jslide.inference.decisions import Curve
from jslide.inference.logs import sigmoid
from jslide.inference.ranking import padded_size, top_allowed
from jslide.inference.requests import Rows
from jslide.inference.shortlist import NETWORK_LABELS, Shortlist
from jslide.inference.signals import signals_of
from jslide.inference.signals.protocol import read_signals
from jslide.inference.tally import look_up
from jslide.io.parallel import map_blocks, ordered_map
from jslide.saved.parts import Part, Saved

# A model with neighbours has both, so that it can be loaded without them.
KINDS = {True: "ranker", False: "ranker_without_neighbours"}
_GAP = 0.01  # in log-odds, between the last label on the shortlist and the first off it
_CACHED_ROWS = 32  # whose hidden units fit the processor's cache
_DEVICE_BLOCKS = 8  # of a shortlist. Fewer do not repay compiling


def log_odds(xp: Any, weights: Mapping[str, Any], features: Any) -> Any:
    """[members, n] for standardised [n, features], or a set for each member. `xp` is NumPy, or JAX's."""
    hidden = xp.maximum(features @ weights["kernel_0"] + weights["bias_0"], 0)
    hidden = xp.maximum(hidden @ weights["kernel_1"] + weights["bias_1"], 0)
    return (hidden @ weights["kernel_2"] + features @ weights["direct"] + weights["bias_2"])[..., 0]


def mean_log_odds(xp: Any, weights: Mapping[str, Any], features: Any) -> Any:
    """The scores [rows, n] of a shortlist's features [rows, n, features]."""
    return log_odds(xp, weights, ((features - weights["means"]) * weights["factors"])[:, None]).mean(axis=1)


def ranker_part(signals: Sequence[str], weights: Mapping[str, np.ndarray], curve: Curve) -> Part:
    """`weights` are those of `log_odds`, and the "means" and "factors" that standardise features."""
    arrays = dict(weights) | {f"curve_{name}": array for name, array in curve._asdict().items()}
    return Part(KINDS["neighbours" in signals], {"signals": list(signals)}, arrays)


class Ranker:
    """Labels that are off the shortlist follow it, in the network's order."""

    def __init__(self, part: Part, signals: Mapping[str, Any]) -> None:
        self._signals = [signals[name] for name in part.config["signals"]]
        self._weights = {name: np.asarray(array) for name, array in part.arrays.items()}
        self.curve: Curve | None = Curve(*(self._weights[f"curve_{name}"] for name in Curve._fields))

    @classmethod
    def of(cls, saved: Saved) -> Ranker | None:
        if not any(map(saved.part, KINDS.values())):
            return None
        signals = signals_of(saved)
        return cls(saved.needed(KINDS["neighbours" in signals]), signals)

    def best(self, rows: Rows, backend: Any, k: int, fetch: int, search: str, probabilities: bool) -> Any:
        """The ids and scores of each row's best `k`. `fetch` of the network's best suffice to find them."""
        shortlist, scores = self._judge(rows, backend, search)
        ids, best = top_allowed(rows, shortlist.ids, scores, k)
        if rows.only or (fetch > NETWORK_LABELS and (ids.shape[1] < k or (ids < 0).any())):
            if rows.only:
                more, logits = rows.only.best(rows.inputs, backend, fetch)
            else:
                _, more, logits, *_ = backend.score(rows.inputs, fetch, search=search)
            following = _following(shortlist, scores, logits)
            unlisted = look_up(shortlist.ids, np.full_like(scores, -np.inf), more, following)
            ids, best = top_allowed(rows, np.hstack([ids, more]), np.hstack([best, unlisted]), k)
        return ids, sigmoid(best) if probabilities else best

    def probabilities(self, rows: Rows, backend: Any, ids: np.ndarray | None) -> np.ndarray:
        """Of `ids` [rows, n], with 0 for -1, or of all labels."""
        shortlist, scores = self._judge(rows, backend, "exact")
        if ids is None:
            found, listed = _following(shortlist, scores, backend.logits(rows.inputs)), shortlist.ids >= 0
            found[np.nonzero(listed)[0], shortlist.ids[listed]] = scores[listed]
            return sigmoid(found)
        padded = np.pad(ids, ((0, 0), (0, padded_size(count := ids.shape[1]) - count)), constant_values=-1)
        logits = backend.score(rows.inputs, wanted=padded).wanted_logits[:, :count]
        return sigmoid(look_up(shortlist.ids, scores, ids, _following(shortlist, scores, logits)))

    def _judge(self, rows: Rows, backend: Any, search: str) -> tuple[Shortlist, np.ndarray]:
        shortlist = Shortlist.of(rows, read_signals(self._signals, rows, backend), backend, search)
        blocks = shortlist.blocks()
        if hasattr(backend, "judge") and len(blocks) >= _DEVICE_BLOCKS:
            scores = backend.judge(self._weights, ordered_map(shortlist.features_by_place, blocks))
        else:
            scores = np.concatenate(
                map_blocks(lambda b: self._on_host(shortlist.features_by_place(b)), blocks)
            )
        return shortlist, np.where(shortlist.ids < 0, -np.inf, scores)

    def _on_host(self, features: np.ndarray) -> np.ndarray:
        # A product for each row is too small for BLAS to start threads, which would fight with ours.
        parts = (features[start : start + _CACHED_ROWS] for start in range(0, len(features), _CACHED_ROWS))
        return np.concatenate([mean_log_odds(np, self._weights, part) for part in parts])


def _following(shortlist: Shortlist, scores: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """The scores of labels with these logits, were they off the shortlist."""
    last = np.where(shortlist.ids < 0, 0, scores).min(axis=1, keepdims=True)
    return last - np.float32(_GAP) + np.minimum(logits - shortlist.cutoff, 0)
