"""Whether the reranker helps when the training file is sorted by label, or has repeated rows.

python experiments/skewed.py DATA_DIR [--seeds 3] [--set key=value ...]

A resampled file has as many rows as the original, drawn with replacement. The test file stays as it is.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np
from folders import read_folder

from jslide.config.files import parse_assignments
from jslide.config.keys import Config
from jslide.model.evaluation import evaluate
from jslide.model.model import without_reranker
from jslide.training.run import Run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA_DIR", help="holds train.txt and test.txt, or .xz")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    data, schema, test = read_folder(arguments.data)
    count, first_labels = data.labels.shape[0], data.labels.indices[data.labels.indptr[:-1]]
    for seed in range(arguments.seeds):
        drawn = np.random.default_rng(seed).integers(count, size=count)
        files = {
            "as it is": np.arange(count),
            "sorted": first_labels.argsort(kind="stable"),
            "resampled": drawn,
            "resampled and sorted": drawn[first_labels[drawn].argsort(kind="stable")],
        }
        for name, rows in files.items():
            config = Config.from_settings(parse_assignments(arguments.set) | {"seed": seed})
            model = Run(config, data.take(rows), schema).train().model
            scores = [evaluate(each, test) for each in (model, without_reranker(model))]
            line = {key: [round(each[key], 2) for each in scores] for key in ("p@1", "p@5")}
            print(json.dumps({"file": name, "seed": seed, "with and without the reranker": line}), flush=True)


if __name__ == "__main__":
    main()
