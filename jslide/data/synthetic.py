"""A small synthetic task, for the demo and the tests. Accuracy on it says nothing about real data.

python -m jslide.data.synthetic OUT_DIR
"""

from __future__ import annotations

import argparse
import itertools
import os
from pathlib import Path

import numpy as np

from jslide.data.dataset import Dataset
from jslide.io.atomic import replacing
from jslide.io.matrices import as_indicator, make_csr, offsets_of

GROUP_SIZE = 5  # the labels of a row all come from one group
OWNED = 6  # features that each label, and each group, owns
# Draws a row: from each of its labels' features, from its group's, and from all features.
LABEL_DRAWS, GROUP_DRAWS, NOISE_DRAWS = 5, 4, 4


def make_synthetic(rows: int, features: int, labels: int, seed: int = 0) -> Dataset:
    """Rows of one to three labels, with features that those labels own, and some noise.

    The sizes alone fix the task. `seed` picks the rows, so two seeds give a training and a test set.
    """
    if rows < 0 or features < 1 or labels < 1:
        raise ValueError(f"cannot make {rows} rows of {features} features and {labels} labels")
    task = np.random.default_rng([features, labels, 1])
    label_owns = task.integers(features, size=(labels, OWNED))
    group_owns = task.integers(features, size=(labels // GROUP_SIZE + 1, OWNED))

    rng = np.random.default_rng(seed)
    first = (rng.random(rows) ** 1.5 * labels).astype(np.int64)  # skewed, as real labels are
    group = first // GROUP_SIZE
    others = np.minimum(group[:, None] * GROUP_SIZE + rng.integers(GROUP_SIZE, size=(rows, 2)), labels - 1)
    present = np.arange(3) < rng.integers(1, 4, size=(rows, 1))
    chosen = np.column_stack([first, others])  # [rows, 3]
    y = as_indicator(make_csr(None, chosen[present], offsets_of(present.sum(axis=1)), labels))

    from_labels = label_owns[chosen[:, :, None], rng.integers(OWNED, size=(rows, 3, LABEL_DRAWS))]
    drawn = np.hstack(
        [
            from_labels.reshape(rows, 3 * LABEL_DRAWS),
            group_owns[group[:, None], rng.integers(OWNED, size=(rows, GROUP_DRAWS))],
            rng.integers(features, size=(rows, NOISE_DRAWS)),
        ]
    )
    used = np.hstack([present.repeat(LABEL_DRAWS, axis=1), np.ones((rows, GROUP_DRAWS + NOISE_DRAWS), bool)])
    x = make_csr(None, drawn[used], offsets_of(used.sum(axis=1)), features)
    x.sum_duplicates()
    row = np.repeat(np.arange(rows), np.diff(x.indptr))
    x.data[:] = np.round(x.data / np.sqrt(np.bincount(row, x.data**2))[row], 4)
    return Dataset(x, y, declared=True)


def write_xmc(dataset: Dataset, path: str | os.PathLike[str]) -> None:
    """Write `dataset` with a header, so that `read_xmc` gives it back exactly."""
    x, y = dataset.features, dataset.labels
    spans = zip(itertools.pairwise(x.indptr.tolist()), itertools.pairwise(y.indptr.tolist()), strict=True)
    with replacing(Path(path)) as partial, open(partial, "w", encoding="ascii", newline="\n") as file:
        file.write(f"{x.shape[0]} {x.shape[1]} {y.shape[1]}\n")
        for (start, end), (first, last) in spans:
            # The str of a float32 is the shortest text that reads back as the same number.
            pairs = map("{}:{!s}".format, x.indices[start:end].tolist(), x.data[start:end])
            file.write(f"{','.join(map(str, y.indices[first:last].tolist()))} {' '.join(pairs)}\n")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m jslide.data.synthetic", description="Write a synthetic train.txt and test.txt."
    )
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    out = parser.parse_args(arguments).out
    try:
        out.mkdir(parents=True, exist_ok=True)
        for seed, (name, rows) in enumerate([("train.txt", 20_000), ("test.txt", 2_000)]):
            write_xmc(make_synthetic(rows, features=5_000, labels=5_000, seed=seed), out / name)
    except OSError as error:
        parser.exit(2, f"error: cannot write to {out} ({error.strerror}). Choose another folder.\n")
    print(f"Wrote synthetic data to {out / 'train.txt'} and {out / 'test.txt'}")


if __name__ == "__main__":
    main()
