import dataclasses
import math

import numpy as np
import pytest
from scipy import sparse

from jslide.data.dataset import Dataset
from jslide.errors import ConfigError
from jslide.metrics import RankingTotals, inverse_propensities
from jslide.model import evaluation
from jslide.model.evaluation import evaluate


def indicator(rows, width):
    return sparse.csr_matrix(np.array([[label in row for label in range(width)] for row in rows], np.float32))


def test_hand_worked_values():
    # With A = B = 1 and log(rows) = 2, a label's weight is 1 + 2 / (count + 1): 2, 1.5, 3, 1.25, and 3.
    totals = RankingTotals((1, 3), np.array([1, 3, 0, 7]), math.e**2, a=1, b=1)
    totals.add(np.array([[1, 3, 0], [0, 3, -1]]), indicator([{0, 1}, {2, 3, 4}], 5))
    totals.add(np.array([[0, 1, 2]]), indicator([set()], 5))
    second = 1 / math.log2(3)
    two, three = 1 + second, 1.5 + second  # the best DCG with that many labels
    best_ndcg = (2 + 1.5 * second) / two + (3 + 3 * second + 1.25 / 2) / three
    expected = {
        "p@1": 1 / 3,
        "p@3": (2 / 3 + 1 / 3) / 3,
        "ndcg@1": 1 / 3,
        "ndcg@3": (1.5 / two + second / three) / 3,
        "recall@1": 0.5 / 3,
        "recall@3": (1 + 1 / 3) / 3,
        "psp@1": 1.5 / (2 + 3),
        "psp@3": (3.5 + 1.25) / (3.5 + 7.25),
        "psndcg@1": 1.5 / (2 + 3),
        "psndcg@3": ((1.5 + 2 / 2) / two + 1.25 * second / three) / best_ndcg,
        "unseen_labels": 2 / 5,
    }
    assert totals.result() == pytest.approx({name: 100 * x for name, x in expected.items()} | {"rows": 3})


def test_k_above_the_labels_still_divides_by_k():
    totals = RankingTotals([5], np.array([1]), 1)
    totals.add(np.array([[0]]), indicator([{0}], 1))
    full = {"ndcg@5": 100, "recall@5": 100, "psp@5": 100, "psndcg@5": 100}
    assert totals.result() == pytest.approx({"p@5": 20, **full, "unseen_labels": 0, "rows": 1})


def test_no_true_labels_score_zero():
    totals = RankingTotals([1], np.array([1]), 1)
    totals.add(np.array([[0]]), indicator([set()], 1))
    assert {name for name, value in totals.result().items() if value} == {"rows"}


def test_propensities_follow_the_published_formula():
    c = (math.log(1000) - 1) * 3.6**0.6
    assert inverse_propensities(np.array([10]), 1000, 0.6, 2.6)[0] == pytest.approx(1 + c * 12.6**-0.6)


def test_evaluate_in_blocks_with_exclusions_and_the_runs_propensities(model, X, dense_logits, monkeypatch):
    order = np.argsort(-dense_logits(model, X), axis=1)
    data = Dataset(X, indicator([{second, 305} for second in order[:, 1]], 306))
    whole = evaluate(model, data)
    assert (whole["p@1"], whole["p@5"], whole["recall@3"], whole["rows"]) == (0, 20, 50, 13)
    monkeypatch.setattr(evaluation, "_BLOCK_LABELS", 115)
    assert evaluate(model, data) == whole
    assert evaluate(model, data, exclude=order[:, :1])["p@1"] == 100

    settings = {"propensity_a": 0.6, "propensity_b": 2.6}
    other = dataclasses.replace(model, settings=settings)
    assert evaluate(other, data) == evaluate(model, data, **settings) != whole
    with pytest.raises(ConfigError, match="propensity_b"):
        evaluate(model, data, propensity_b=0)
