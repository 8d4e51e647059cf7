import jax
import numpy as np
import pytest
from scipy import sparse

from jslide.config.keys import Config
from jslide.data.dataset import Dataset
from jslide.training.defaults import resolve
from tests.training.test_defaults import shaped

LABELS, FAMILY = 2000, 8


def near_duplicates(rows, seed):
    """A row has the four words of its label's family, one for the label, and two of noise."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(LABELS, size=rows)
    family = 40 + 4 * (labels // FAMILY)[:, None] + np.arange(4)
    ids = np.hstack([(labels % FAMILY)[:, None], 8 + rng.integers(16, size=(rows, 2)) + [0, 16], family])
    features = sparse.csr_matrix((np.ones(ids.size, np.float32), ids.ravel(), 7 * np.arange(rows + 1)))
    features.resize(rows, 40 + 4 * LABELS // FAMILY)
    return Dataset(features, sparse.eye(LABELS, dtype=np.float32, format="csr")[labels])


def test_mined_negatives_tell_near_duplicates_apart(make_run):
    data, test = near_duplicates(8000, 0), near_duplicates(500, 1)
    settings = {"hidden": [32], "batch_size": 8, "active_labels": 96, "tables": 0, "learning_rate": 0.01}

    def precision(hard_negatives):
        model, _ = make_run(data, **settings, ranker=False, hard_negatives=hard_negatives).train()
        return (model.predict(test.features, 1)[0][:, 0] == test.labels.indices).mean()

    assert precision(2) > precision(0) + 0.05


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("labels", "settings", "wanted"),
    [
        (670_091, {}, 0),
        (1_000_000, {}, 4),
        (500_000, {"active_labels": 4096}, 4),
        (1_000_000, {"epochs": 1}, 0),
        (1_000_000, {"sampler": "per_row"}, 0),
    ],
)
def test_they_are_the_default_where_draws_are_few(device, labels, settings, wanted):
    config = Config(defaults_for=device, **settings)
    assert resolve(config, shaped(300_000, 900, labels, 1)).hard_negatives == wanted


@pytest.mark.skipif(jax.device_count() < 3, reason="needs simulated devices")
@pytest.mark.slow
def test_a_run_with_them_resumes_on_other_devices(make_run, after, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        make_run(hard_negatives=2, out=tmp_path, devices=3, should_stop=after(15)).train()
    _, progress = make_run(hard_negatives=2, out=tmp_path, resume=True).train()
    assert progress.history[-1]["loss"] < progress.history[0]["loss"]
