import re

import jax
import numpy as np
import pytest

import jslide
from jslide.components.network import budget
from jslide.components.network.architecture import Architecture
from jslide.data.dataset import Dataset
from jslide.data.synthetic import make_synthetic
from jslide.errors import ConfigError
from jslide.io.matrices import with_width
from jslide.model.evaluation import evaluate
from jslide.training.defaults import resolve
from tests import stored
from tests.training.conftest import train

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 simulated devices")

# A large eps keeps Adam from blowing up the rounding in a gradient that is nearly zero.
EXACT = {"sampler": "full", "eps": 1e-3, "learning_rate": 0.01, "epochs": 2, "input_dropout": 0.1}
EVERY_LABEL = {"sampler": "per_row", "min_active_labels": 1000, "active_labels": 1000, "hash": "wta"}
DEEP_NET = {"hidden": [8, 6], "activation": "relu", "head": "dot", "output_bias": True, "loss": "decoupled"}
COLLECTIVE = re.compile(r"= (.*?) (all-\w+|reduce-scatter|collective-\w+|ragged-all-to-all)[\w-]*\(")


@pytest.fixture
def assert_same_as_one_device(make_run, weights_of):
    def check(counts, **settings):
        expected, history = train(make_run(**settings))
        for devices in counts:
            model, progress = train(make_run(**settings, devices=devices))
            assert model.devices == devices
            for key in ("loss", "train_p@1"):
                found, wanted = ([line[key] for line in run.history] for run in (progress, history))
                np.testing.assert_allclose(found, wanted, rtol=1e-4)
            for name, weight in weights_of(model).items():
                np.testing.assert_allclose(weight, stored.weights_of(expected)[name], atol=5e-5, err_msg=name)
        assert history.history[-1]["loss"] < history.history[0]["loss"]

    return check


def widened(data, times):
    return Dataset(*(with_width(m, m.shape[1] * times) for m in (data.features, data.labels)))


@pytest.mark.slow
def test_with_every_label_active_the_devices_make_no_difference(assert_same_as_one_device):
    assert_same_as_one_device([2, 3, 8], **EXACT)


@pytest.mark.slow
def test_nor_with_a_set_for_each_row(assert_same_as_one_device):
    assert_same_as_one_device([3], **EXACT | EVERY_LABEL | DEEP_NET, init_scale=0.3, bias_init_scale=0.1)


@pytest.mark.slow
def test_nor_with_fewer_rows_features_and_labels_than_devices(assert_same_as_one_device):
    assert_same_as_one_device([8], data=make_synthetic(5, 7, 3), **EXACT | {"dropout": 0.0, "epochs": 5})


def test_initial_weights_do_not_depend_on_the_devices(make_run, data):
    architectures = (
        Architecture.of(resolve(make_run(devices=devices).config, data), data) for devices in (1, 3)
    )
    networks = (architecture.build(0) for architecture in architectures)
    one, three = ([each.table.weights[...] for each in (net.encoder, net.head)] for net in networks)
    for weight, split in zip(one, three, strict=True):
        assert len(split.sharding.device_set) == 3
        np.testing.assert_array_equal(np.asarray(split)[: len(weight)], weight)
        assert not np.asarray(split)[len(weight) :].any()


@pytest.mark.slow
def test_sampled_training_learns_as_well_and_its_model_loads_on_other_devices(make_run, data, tmp_path):
    one, three = (train(make_run(devices=devices, epochs=30))[0] for devices in (1, 3))
    assert evaluate(three, data)["p@1"] > evaluate(one, data)["p@1"] - 8 > 20
    three.save(tmp_path)
    ids, scores = three.predict(data.features)
    for devices in (1, 2):
        found = jslide.load(tmp_path, devices=devices).predict(data.features)
        assert (found[0] == ids).mean() > 0.99
        np.testing.assert_allclose(found[1], scores, atol=1e-4)


def test_too_many_devices_are_refused(make_run):
    with pytest.raises(ConfigError, match="devices is 9, but JAX finds 8"):
        train(make_run(devices=9))


@pytest.mark.slow
@pytest.mark.parametrize(("hard", "room"), [(0, 1.5), (4, 2)])  # mining needs hash tables of its own
def test_state_falls_with_the_devices_and_traffic_does_not_grow_with_the_labels(
    make_run, data, started, hard, room
):
    jobs = [make_run(widened(data, 1000), devices=devices, hard_negatives=hard) for devices in (1, 3)]
    one, large = map(started, jobs)

    def state_bytes(engine):
        return sum(leaf.addressable_shards[0].data.nbytes for leaf in engine.leaves + engine.tables)

    assert 0.3 < state_bytes(large) / state_bytes(one) < 0.37
    for run, engine in zip(jobs, (one, large), strict=True):
        config = resolve(run.config, run.data)
        needed = budget.needed_bytes(Architecture.of(config, run.data), run.data, config)
        assert state_bytes(engine) < needed < room * state_bytes(engine)

    def collectives(program):
        return sorted(COLLECTIVE.findall(program.result().as_text()))

    small = started(make_run(devices=3, hard_negatives=hard))
    assert collectives(large.launches[1]) == collectives(small.launches[1]) != []
    assert collectives(large.rebuilds[False]) == []
