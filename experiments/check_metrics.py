"""Compare jslide's metrics with napkinXC's on the same predictions. Needs `pip install napkinxc`.

python experiments/check_metrics.py TRAIN_FILE TEST_FILE

The predictions are seeded mixtures of each test row's true labels and random ones, so no model is needed.
Prints the largest difference of each metric, in points, and fails if one is more than rounding.
"""

from __future__ import annotations

import argparse
import json

import numpy as np
from napkinxc import metrics as theirs

from jslide import read_xmc
from jslide.io.matrices import with_width
from jslide.metrics import RankingTotals

K = 10
PROPENSITIES = ((0.55, 1.5), (0.6, 2.6), (0.5, 0.4))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", metavar="TRAIN_FILE")
    parser.add_argument("test", metavar="TEST_FILE")
    arguments = parser.parse_args()
    train, test = read_xmc(arguments.train).labels, read_xmc(arguments.test).labels
    labels, rng = max(train.shape[1], test.shape[1]), np.random.default_rng(0)
    train, true = with_width(train, labels), test.tolil().rows.tolist()
    pools = (np.union1d(row, rng.choice(labels, K, replace=False)).astype(int) for row in true)
    ids = np.array([rng.permutation(pool)[:K] for pool in pools])
    predicted, counts, gaps = ids.tolist(), train.getnnz(axis=0), {}
    for a, b in PROPENSITIES:
        scorer = RankingTotals(range(1, K + 1), counts, train.shape[0], a, b)
        scorer.add(ids, test)
        ours, weights = scorer.result(), theirs.Jain_et_al_inverse_propensity(train, a, b)
        for name, values in {
            "p": theirs.precision_at_k(true, predicted, K),
            "ndcg": theirs.ndcg_at_k(true, predicted, K),
            "recall": theirs.recall_at_k(true, predicted, K),
            "psp": theirs.psprecision_at_k(true, predicted, weights, K),
            "psndcg": theirs.psndcg_at_k(true, predicted, weights, K),
        }.items():
            gap = max(abs(ours[f"{name}@{k}"] - 100 * value) for k, value in enumerate(values, 1))
            gaps[name] = max(gaps.get(name, 0.0), float(gap))
    print(json.dumps(gaps))
    if not all(gap < 1e-4 for gap in gaps.values()):
        raise SystemExit("The metrics differ.")


if __name__ == "__main__":
    main()
