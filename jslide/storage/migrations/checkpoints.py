"""Checkpoints of formats 1 and 2, and the settings of earlier runs."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from jslide.storage.migrations.format_2 import signal_names

Arrays = dict[str, np.ndarray]

# Each key that is younger than release 0.1, with the value that trains as the release before it did.
BEFORE_KEY_EXISTED: dict[str, Any] = {
    "category_columns": [],
    "numeric_columns": [],
    "vector_columns": [],
    "header": True,
    "multi_hot": False,
    "keep_brackets": True,
    "word_rule": 1,
    "subwords": False,
    "label_text": "none",
    "weigh_draws": True,
    "ranker": False,
    "ranker_rows": 4000,
    "append": False,
    "defaults_for": "gpu",
    "mixed_precision": False,
    "finetune": True,
    "mining": "auto",
    **dict.fromkeys(
        ("encoder", "max_tokens", "encoder_epochs", "encoder_batch_size", "encoder_learning_rate")
    ),
    **dict.fromkeys(("query_prefix", "label_prefix", "decimal")),
    "min_word_rows": 1,
    "full_precision": True,
    "split_rule": 1,
    "single_label": False,
    "languages": [],
    "path_separator": None,
    "lead_weight": 1.0,
    "hard_negatives": 0,
}
# From the name of an array in a later checkpoint, to its name in one of format 1.
_NAMES = (
    (r"\bencoder\.table\b", "input_table"),
    (r"\bhead\.table\b", "label_table"),
    (r"\bhead\.bias\b", "label_bias"),
    (r"\bencoder\.biases\.(\d+)", r"bias_\1"),
    (r"\bencoder\.kernels\.(\d+)", lambda found: f"kernel_{int(found[1]) + 1}"),
    (r".*\.count$", "state.step"),
    (r"^state\.network\.(\w+)\.state\.moments", r"state.moments.\1"),
    (r"^state\.optimizer\.0\.nu\.(\w+)", r"state.moments.\1.0"),
    (r"^state\.optimizer\.0\.mu\.(\w+)", r"state.moments.\1.1"),
    (r"\.weights$", ""),
    (r"^state\.network", "state.weights"),
    (r"^totals", "state"),
)


def completed_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a stored run, with a value for each key that it did not know."""
    had_no_prefixes = re.search(r"(?i)e5[-_](small|base|large)", settings.get("encoder") or "")
    prefixes = {"query_prefix": "", "label_prefix": ""} if had_no_prefixes else {}
    return {**BEFORE_KEY_EXISTED, **prefixes, **settings, "neighbours": settings.get("neighbours") or 0}


def name_in_format_1(name: str) -> str:
    for pattern, replacement in _NAMES:
        name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
    return name


def folds_of_format_2(facts: Mapping[str, Any], read: Callable[[str], Arrays]) -> list[Arrays]:
    """Each finished fold had a set of signals with the neighbours', and one without."""
    folds = []
    for arrays in (read(f"study-{number}.npz") for number in range(facts.get("studies", 0))):
        sets = sorted({name.partition("/")[0] for name in arrays}, key=len, reverse=True)
        folds.append(
            {f"{n}/{name}": x for n, each in enumerate(sets) for name, x in _shortlists(arrays, each).items()}
        )
    return folds


def _shortlists(arrays: Arrays, groups: str) -> Arrays:
    """They were stored for each (row, label) pair, without the label's id."""
    features, hits, rows = (arrays[f"{groups}/{name}"] for name in ("features", "hits", "rows"))
    names = signal_names(groups.split("+"), has_subwords=False)
    if features.shape[1] > 2 * len(names) + 2:
        names = signal_names(groups.split("+"), has_subwords=True)
    is_listed = np.arange(np.bincount(rows).max()) < np.bincount(rows)[:, None]

    def padded(column: np.ndarray) -> np.ndarray:
        result = np.zeros(is_listed.shape, column.dtype)
        result[is_listed] = column
        return result

    signals = {name: padded(column) for name, column in zip(names, features.T, strict=False)}
    return signals | {"listed": is_listed, "hits": padded(hits)}


def order_of_split_rule_1(
    among: np.ndarray, labels: csr_matrix, size: int, rng: np.random.Generator
) -> np.ndarray:
    """The order in which release 0.2 held rows out. A pass that it began must leave out the same ones."""

    def unseen_share(order: np.ndarray) -> float:
        held = labels[order[:size]].indices
        return float((np.bincount(held)[held] == np.bincount(labels.indices)[held]).mean())

    runs = np.arange(len(among)) // max(1, min(80, size // 50))
    together = among[np.argsort(rng.permutation(runs[-1] + 1)[runs], kind="stable")]
    apart = rng.permutation(among)
    return together if unseen_share(together) < unseen_share(apart) + 0.05 else apart
