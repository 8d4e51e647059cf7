"""Reads labelled text for the examples, as `python -m jslide.data.wordnet` writes it."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Row(NamedTuple):
    labels: list[str]
    words: list[str]


def read_splits(folder: Path) -> dict[str, list[Row]]:
    """A twentieth of the training file is held out, to choose settings on."""
    train = _read(folder / "train.ft.txt")
    held = len(train) // 20
    return {"train": train[held:], "held out": train[:held], "test": _read(folder / "test.ft.txt")}


def number(lists: Iterable[Iterable[str]], least: int = 1) -> dict[str, int]:
    """An id for each name that occurs at least `least` times, commonest first."""
    counts = Counter(name for names in lists for name in names)
    return {name: i for i, (name, count) in enumerate(counts.most_common()) if count >= least}


def pad(lists: Sequence[Sequence[int]], slots: int) -> np.ndarray:
    """The first `slots` ids of each list, then -1."""
    padded = np.full((len(lists), slots), -1, np.int32)
    for row, ids in zip(padded, lists, strict=True):
        row[: len(ids)] = ids[:slots]
    return padded


def batches(rows: np.ndarray, size: int) -> np.ndarray:
    """[batches, size, slots]. Rows of -1 fill the last batch."""
    filled = np.pad(rows, ((0, -len(rows) % size), (0, 0)), constant_values=-1)
    return filled.reshape(-1, size, rows.shape[1])


def _read(path: Path) -> list[Row]:
    label = re.compile(r"__label__(\S+)")
    lines = path.read_text(encoding="utf-8").splitlines()
    return [Row(label.findall(line), re.findall(r"\w+", label.sub("", line).lower())) for line in lines]
