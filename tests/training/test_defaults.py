import dataclasses

import numpy as np
import pytest
from scipy import sparse

from jslide.components.network.architecture import Architecture
from jslide.config.keys import Config
from jslide.data.dataset import Dataset
from jslide.data.schema import Schema
from jslide.data.synthetic import make_synthetic
from jslide.errors import ConfigError
from jslide.lsh.full import FullSampler
from jslide.ops.backend import supports_pallas
from jslide.training.defaults import resolve
from jslide.training.folds import split
from jslide.training.run import Run
from tests import stored
from tests.training.conftest import train


def shaped(rows, features, labels, per_row=3):
    def matrix(width):
        count = min(per_row, width)
        ids = np.arange(rows * count) % width
        return sparse.csr_matrix(
            (np.ones(len(ids), np.float32), ids, np.arange(rows + 1) * count), (rows, width)
        )

    return Dataset(matrix(features), matrix(labels))


GPU = Config(defaults_for="gpu")


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (4880, 1836, 159), (90_000, 9000, 670_091), (3000, 50, 90_000, 400)]
)
def test_any_shape_gets_a_plan_and_resolving_again_changes_nothing(shape, device):
    data = shaped(*shape)
    config = resolve(Config(defaults_for=device), data)
    assert resolve(config, data) == config
    assert isinstance(Architecture.of(config, data).head["sampler"], FullSampler) == (
        shape[2] <= config.active_labels
    )
    assert config.epochs * -(-shape[0] // min(config.batch_size, shape[0])) >= 200


@pytest.mark.parametrize(("platform", "width"), [("cpu", 320), ("gpu", 1024)])
def test_large_data_gets_a_lean_network_on_a_cpu_and_the_choice_is_recorded(platform, width, monkeypatch):
    data = shaped(30_000, 100, 20_000)
    monkeypatch.setattr("jax.default_backend", lambda: platform)
    config = resolve(Config(), data)
    assert (config.defaults_for, config.hidden) == (platform, (width,))
    assert resolve(GPU, data).hidden == (1024,)


def test_only_large_data_on_a_gpu_trains_in_mixed_precision():
    large, small = shaped(30_000, 100, 10_000), shaped(3000, 100, 10_000)
    others = (
        (GPU, small),
        (Config(defaults_for="cpu"), large),
        (dataclasses.replace(GPU, sampler="per_row"), large),
    )
    assert resolve(GPU, large).mixed_precision and resolve(GPU, large).second_moment == "row"
    assert not any(resolve(*each).mixed_precision for each in others)


def test_mixed_precision_trains_in_bfloat16_and_saves_in_float32():
    config = Config(hidden=(16,), mixed_precision=True, full_precision=True)
    model, progress = train(Run(config, make_synthetic(400, 200, 20), Schema(200, 20)))
    assert progress.history[-1]["train_p@1"] > 85
    for table in (np.asarray(stored.weights_of(model)[name]) for name in ("input_table", "label_table")):
        assert table.dtype == np.float32 and (table == table.astype("bfloat16").astype(np.float32)).all()


def test_a_lean_run_holds_out_so_few_rows_that_it_needs_no_refit():
    data = shaped(30_000, 100, 9000)
    every = np.arange(30_000)
    for device, held, count in (("cpu", 600, 1), ("gpu", 6000, 3)):
        passes, folds, _ = split(
            data.labels, every, every, resolve(Config(defaults_for=device), data), True, False
        )
        assert (len(folds[0].held), len(passes)) == (held, count)


@pytest.mark.parametrize("shape", [(7999, 100, 20_000), (30_000, 100, 8192)])
def test_data_that_a_cpu_is_quick_with_gets_a_gpu_s_settings(shape):
    on_cpu = resolve(Config(defaults_for="cpu"), shaped(*shape))
    assert dataclasses.replace(on_cpu, defaults_for="gpu") == resolve(GPU, shaped(*shape))


def test_given_settings_are_kept_even_if_zero():
    given = {"dropout": 0.0, "b1": 0.0, "tables": 0, "neighbours": 0, "valid_rows": 0, "patience": 0}
    assert given.items() <= dataclasses.asdict(resolve(Config(**given), shaped(5000, 100, 100))).items()


def test_giving_the_epochs_turns_the_split_off():
    data = shaped(5000, 100, 100)
    assert (resolve(Config(), data).valid_rows, resolve(Config(epochs=3), data).valid_rows) == (500, 0)


def test_labels_that_are_seldom_touched_get_no_momentum():
    assert [resolve(GPU, shaped(30_000, 100, labels)).b1 for labels in (300_000, 700_000)] == [0.8, 0.0]


def test_small_data_gets_the_decoupled_loss_and_no_momentum():
    shapes = (5000, 100, 1000), (5000, 100, 9000), (30_000, 100, 1000)
    configs = [resolve(Config(), shaped(*shape)) for shape in shapes]
    assert [(c.loss, c.b1) for c in configs] == [("decoupled", 0.0), ("softmax", 0.8), ("softmax", 0.8)]


def test_one_scarce_label_a_row_gets_no_momentum():
    assert [resolve(GPU, shaped(30_000, 100, labels, 1)).b1 for labels in (20_000, 1000)] == [0.0, 0.8]


def test_common_labels_in_small_data_get_a_sharper_and_slower_fit():
    common, other = (resolve(Config(), shaped(rows, 1000, 400)) for rows in (4000, 3999))
    assert (common.scale, common.dropout, common.learning_rate) == (13.4, 0.2, 0.0006)
    assert (other.scale, other.dropout, other.learning_rate) == (10.7, 0.3, 0.001)


def test_roots_are_taken_of_sparse_values_only():
    powers = [resolve(Config(), shaped(100, features, 5)).value_power for features in (1000, 3)]
    assert powers == [0.5, 1.0]
    assert resolve(Config(normalize=False), shaped(100, 1000, 5)).value_power == 1.0


def test_rebuilds_grow_rarer_with_the_labels():
    small, large = (resolve(GPU, shaped(30_000, 100, labels)) for labels in (10**6, 10**7))
    assert (small.rebuild_rows, large.rebuild_rows) == (248 * 1024, 2448 * 1024)  # in whole launches


def test_an_active_set_too_small_for_the_true_labels_is_refused():
    data = shaped(5000, 100, 50_000)
    with pytest.raises(ConfigError, match="active_labels is 100, but a batch's true labels alone"):
        Architecture.of(resolve(Config(active_labels=100), data), data)


@pytest.mark.parametrize("head", ["cosine", "dot"])
def test_either_head_learns_at_its_default_rate(head):
    data = make_synthetic(400, 200, 20)
    progress = train(Run(Config(head=head, hidden=(16,), neighbours=0), data, Schema(200, 20)))[1]
    assert progress.history[-1]["train_p@1"] > 85


@pytest.mark.skipif(supports_pallas(), reason="this GPU runs the kernels")
def test_the_kernels_are_refused_without_a_gpu():
    with pytest.raises(ConfigError, match="needs an NVIDIA GPU"):
        train(Run(Config(backend="pallas"), shaped(1, 1, 1), Schema(1, 1)))
