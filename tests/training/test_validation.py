import functools
import json

import numpy as np
import pytest
from scipy import sparse

from jslide.data.dataset import Dataset
from jslide.loop import validation
from jslide.loop.loop import Loop
from jslide.training import folds
from tests import stored
from tests.training.conftest import train


def hold_out(labels, wanted, seed):
    every = np.arange(labels.shape[0])
    return folds.hold_out(labels, every, every, wanted, seed)


@pytest.fixture
def scripted(monkeypatch):
    """Gives validation these scores, epoch by epoch. Collects the label table that each one was of."""

    def script(*scores):
        tables, left = [], iter([0, *scores])  # the first call only compiles

        def scoring(network, data, score=validation.score):
            tables.append(np.array(network.head.table.weights[...]))
            return score(network, data) | {validation.METRIC: next(left, 0)}

        monkeypatch.setattr("jslide.training.run.Loop", functools.partial(Loop, score=scoring))
        return tables

    return script


@pytest.mark.parametrize("wanted", [1, 40, 10_000])
def test_every_label_keeps_a_row_in_training(data, wanted):
    held = hold_out(data.labels, wanted, seed=0)
    assert min(wanted, 40) <= len(set(held)) == len(held) <= min(wanted, data.labels.shape[0] // 2)
    rest = np.delete(np.arange(data.labels.shape[0]), held)
    assert set(data.labels[rest].indices) == set(data.labels.indices)


def test_the_split_is_drawn_from_the_whole_file():
    labels = sparse.csr_matrix(np.ones((1000, 1)))
    first, second = (hold_out(labels, 100, seed) for seed in (0, 1))
    assert 400 < first.mean() < 600 and set(first) != set(second)


def test_a_later_score_within_the_noise_counts_as_the_best():
    assert validation.is_best([50.0, 49.0], rows=100)
    assert not validation.is_best([50.0, 49.0], rows=10_000)


def test_with_nothing_to_hold_out_training_goes_on(make_run, monkeypatch, caplog):
    assert not len(hold_out(sparse.identity(50, format="csr"), 10, seed=0))
    monkeypatch.setattr(folds, "hold_out", lambda *_: np.zeros(0, int))
    _, progress = train(make_run(valid_rows=20))
    assert "Too few rows" in caplog.text and (progress.epoch, progress.scores) == (3, [])


@pytest.mark.parametrize(
    ("schedule", "scores", "best", "last"),
    [
        ("constant", [20, 60, 40, 30], 2, 4),
        ("linear", [20, 60, 40, 30, 30], 2, 5),
        ("linear", [20, 60, 40, 30, 70], 5, 5),  # the last epoch, whose rate falls to zero, wins
    ],
)
def test_training_stops_early_with_the_best_weights(
    make_run, other_data, scripted, schedule, scores, best, last
):
    tables = scripted(*scores)
    model, progress = train(make_run(valid=other_data, epochs=20, patience=2, schedule=schedule))
    assert (progress.best_epoch, progress.epoch, progress.refitting) == (best, last, False)
    assert [np.array_equal(stored.weights_of(model)["label_table"], table) for table in tables].index(
        True
    ) == best


def test_the_best_weights_may_wait_on_the_device(make_run, other_data, scripted, monkeypatch):
    monkeypatch.setattr("jslide.loop.memory.shares_host_memory", lambda: False)
    monkeypatch.setattr(validation, "copy_to_host", pytest.fail)
    tables = scripted(60, 40, 30)
    model, _ = train(make_run(valid=other_data))
    np.testing.assert_array_equal(stored.weights_of(model)["label_table"], tables[1])


def test_patience_zero_runs_every_epoch(make_run, other_data, scripted):
    scripted(60, 40, 30, 20, 10, 5)
    _, progress = train(make_run(valid=other_data, epochs=6, patience=0))
    assert (progress.best_epoch, progress.epoch) == (1, 6)


def test_the_refit_is_a_plain_run_on_all_rows_for_the_best_number_of_epochs(make_run, scripted, weights_of):
    plain, _ = train(make_run(epochs=2))
    scripted(20, 90, 40, 30, 30)
    model, progress = train(make_run(valid_rows=40, epochs=20, patience=2))
    assert [line["refit"] for line in progress.history] == [False] * 5 + [True] * 2
    np.testing.assert_equal(weights_of(model), weights_of(plain))


def test_held_out_rows_are_not_trained_on_and_a_small_share_is_not_refitted(make_run, data, weights_of):
    held = hold_out(data.labels, 4, seed=0)
    changed = data.features.copy()
    for row in held:
        changed.data[changed.indptr[row] : changed.indptr[row + 1]] *= -1
    jobs = (make_run(each, valid_rows=4, epochs=1) for each in (data, Dataset(changed, data.labels)))
    (first, progress), (second, _) = map(train, jobs)
    assert not progress.refitting
    np.testing.assert_equal(weights_of(first), weights_of(second))


def test_the_test_set_never_picks_weights(make_run, other_data, weights_of):
    wrong = Dataset(other_data.features, other_data.labels[::-1])
    settings = {"valid_rows": 40, "epochs": 8, "patience": 1, "test_each_epoch": True}
    runs = [train(make_run(test=test, **settings)) for test in (None, other_data, wrong)]
    assert runs[1][1].history[-1]["test_p@1"] > 2 * runs[2][1].history[-1]["test_p@1"]
    for model, _ in runs[1:]:
        np.testing.assert_equal(weights_of(model), weights_of(runs[0][0]))


def test_only_the_final_model_has_neighbours(make_run, data):
    (_, plain), (model, progress) = (train(make_run(valid_rows=40, neighbours=count)) for count in (0, 3))
    assert progress.scores == plain.scores
    assert (model.components["neighbours"].dataset(model.schema).features != data.features).nnz == 0


def test_the_records_keep_the_kinds_of_time_apart(make_run, other_data, tmp_path, monkeypatch):
    clock = [0.0]

    def slow(*arguments, score=validation.score):
        clock[0] += 100
        return score(*arguments)

    monkeypatch.setattr("jslide.loop.loop.time.perf_counter", lambda: clock[0])
    monkeypatch.setattr("jslide.training.run.Loop", functools.partial(Loop, score=slow))
    train(make_run(valid=other_data, out=tmp_path))
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    seconds = [[line[f"{part}_seconds"] for part in ("compile", "train", "eval")] for line in lines]
    assert seconds == [[100, 0, 100], [100, 0, 200], [100, 0, 300]]
    assert all({"epoch", "loss", "valid_p@1", "valid_ndcg@5"} <= line.keys() for line in lines)
