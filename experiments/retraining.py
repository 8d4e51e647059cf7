"""What a model keeps and learns under --init-from.

python experiments/retraining.py DATA_DIR [--share 0.2] [--seeds 3] [--set key=value ...]

Random labels are called new until their rows make that share of the training file. A first model is
trained on the others, and then retrained on these. "New" test rows have a new label, and "old" ones none.
All other settings are the defaults.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from folders import split_file

from jslide import read_xmc
from jslide.config.files import parse_assignments
from jslide.config.keys import Config
from jslide.data.dataset import Dataset
from jslide.data.schema import Schema
from jslide.io.matrices import with_width
from jslide.model.evaluation import evaluate
from jslide.model.model import Model
from jslide.training.run import Run


def renumbered(data: Dataset, test: Dataset, seed: int, share: float) -> tuple[Dataset, Dataset, int]:
    """Both sets with the new labels last, and the number of old labels."""
    order = np.random.default_rng(seed).permutation(data.labels.shape[1])
    data, test = (Dataset(d.features, d.labels[:, order].sorted_indices()) for d in (data, test))
    last_labels = data.labels.indices[data.labels.indptr[1:] - 1]
    return data, test, int(np.quantile(last_labels, 1 - share))


def parts(data: Dataset, old_labels: int) -> tuple[Dataset, Dataset]:
    is_new = np.diff(data.labels[:, old_labels:].indptr) > 0
    return data.take(np.flatnonzero(~is_new)), data.take(np.flatnonzero(is_new))


def fit(config: Config, data: Dataset, base: Model | None = None) -> Model:
    return Run(config, data, Schema(data.features.shape[1], data.labels.shape[1]), base=base).train().model


def scores(model: Model, test: Dataset, old_labels: int) -> dict[str, float]:
    old, new = parts(test, old_labels)
    new_only = new.labels.multiply(np.arange(new.labels.shape[1]) >= old_labels).tocsr()
    new_only.eliminate_zeros()
    return {
        "old rows p@1": evaluate(model, old)["p@1"],
        "new rows p@1": evaluate(model, new)["p@1"],
        "new labels recall@5": evaluate(model, Dataset(new.features, new_only))["recall@5"],
    }


def models(config: Config, data: Dataset, old_labels: int) -> Iterator[tuple[str, Model]]:
    old, new = parts(data, old_labels)
    old = Dataset(old.features, with_width(old.labels, old_labels))
    yield "first model", (first := fit(config, old))
    yield "rehearse=false", fit(dataclasses.replace(config, rehearse=False), new, first)
    yield "averaged weights", fit(config, new, first)
    yield "kept rows", fit(config, new, fit(dataclasses.replace(config, neighbours=50), old))
    yield "from scratch on all rows", fit(config, data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA_DIR", help="holds train.txt and test.txt, or .xz")
    parser.add_argument("--share", type=float, default=0.2, help="of the rows that are new")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    files = [read_xmc(split_file(arguments.data, name)) for name in ("train", "test")]
    results = defaultdict(list)
    for seed in range(arguments.seeds):
        config = Config.from_settings(parse_assignments(arguments.set) | {"seed": seed})
        data, test, old_labels = renumbered(*files, seed, arguments.share)
        for name, model in models(config, data, old_labels):
            results[name].append(scores(model, test, old_labels))
    for name, runs in results.items():
        means = {key: round(float(np.mean([run[key] for run in runs])), 1) for key in runs[0]}
        print(json.dumps({"data": arguments.data.name, "model": name, "seeds": len(runs)} | means))


if __name__ == "__main__":
    main()
